"""Reads each slide's annotations, checks that they fit it, and names the structures in them."""

import itertools
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from scanshard.formats.label_pictures import red_as_value
from scanshard.formats.polygons import Outline
from scanshard.formats.runs import Runs
from scanshard.formats.slides.painting import Layer
from scanshard.sources import hubmap_annotations
from scanshard.sources.base import Probe, Reject
from scanshard.sources.masks.classes import Structure
from scanshard.sources.masks.pictures import value_names
from scanshard.sources.masks.unpaired import warn_of_orphans
from scanshard.sources.slides.finding import FoundSlide, FoundSlides
from scanshard.sources.slides.probing import OUTLINES_SUFFIX, probe_mask_picture, probe_outlines
from scanshard.support.errors import some_of
from scanshard.support.messages import counted, log
from scanshard.support.spool import Spool, Spooled
from scanshard.support.storage.files import Files

Shapes = list[tuple[Structure, Outline | Layer]]
Names = dict[str, dict[str, Structure]]  # for each file, by what it calls them

UNCLASSIFIED = "unclassified"

_OUTSIDE_SHARE = 0.1  # of a file's outlines. If more lie beyond the slide, they were drawn on another picture.
_SAME_SHAPE = 0.02
_FILES_A_TASK = 4
_MAY_BE_THE_LABEL = re.compile(r"[ ._-]label\.(png|bmp|tiff?)$", re.IGNORECASE)


@dataclass
class Annotation:
    """One file of annotations. Its shapes wait in a spool, so that only one slide's are in memory."""

    path: str
    content: Spooled
    names: dict[str, Structure]  # by what the file calls them

    def shapes(self, slide: FoundSlide) -> Shapes:
        own = json.loads(str(self.content))
        if "codes" in own:
            layers = zip(own["codes"], own["runs"], strict=True)
            return [(self.names[str(code)], Layer(Runs.parse(text), *own["size"])) for code, text in layers]
        return [(self.names[each.name], each) for each in outlines_on(slide, own) if each.rings]


@dataclass
class Annotations:
    """The annotations of each slide, by its path. A slide that is not listed has none."""

    of: dict[str, list[Annotation]] = field(default_factory=dict)

    def structures(self, path: str) -> set[Structure]:
        return {each for own in self.of[path] for each in own.names.values()}

    def shapes(self, slide: FoundSlide) -> Shapes:
        return [shape for own in self.of.get(slide.path, ()) for shape in own.shapes(slide)]


def outlines_on(slide: FoundSlide, probed: Mapping[str, Any]) -> Iterator[Outline]:
    """Yields a file's outlines, measured from the corner of the scanned area.

    QuPath already measures from there, and the programs that write XML measure from the corner of the whole frame.
    """
    corner = np.array(slide.layout["offset"] if probed["is_xml"] else (0, 0), float)
    for name, rings, cuts in probed["outlines"]:
        yield Outline(name, [ring - corner for ring in rings], cuts=[ring - corner for ring in cuts])


def read_annotations(found: FoundSlides, files: Files, probe: Probe) -> Annotations:
    """Reads the annotations of every slide. A slide whose annotations cannot be used is rejected."""
    by_place = {slide.place: slide for slide in found.slides.values()}
    owner = {mask: by_place.get(images[0]) for images, masks in found.pairing.masks_of.items() for mask in masks}
    outlines = sorted(filter(OUTLINES_SUFFIX.search, found.pairing.masks))
    pictures = sorted(path for path, slide in owner.items() if slide and not OUTLINES_SUFFIX.search(path))
    spool, contents, summaries, flat = Spool(), dict[str, Spooled](), dict[str, Any](), dict[str, int]()
    unused = [path for path in found.pairing.masks if not owner.get(path) and not OUTLINES_SUFFIX.search(path)]
    for function, paths in ((probe_outlines, outlines), (probe_mask_picture, pictures)):
        for path, own in probe.each(function, files.only(paths), _FILES_A_TASK):
            slide = owner.get(path)
            if isinstance(own, Reject) and (own.status == "skipped" or not slide):
                found.rejects.append(Reject(path, "skipped", own.reason))
            elif not slide:
                unused.append(path)
            elif problem := own.reason if isinstance(own, Reject) else _misfit(slide, path, own):
                if _MAY_BE_THE_LABEL.search(path):
                    found.rejects.append(Reject(path, "skipped", f"it is taken for its slide's label, since {problem}"))
                else:
                    found.reject(slide.path, f"its annotations in {path} cannot be used: {problem}")
            else:
                assert isinstance(own, dict)
                contents[path], summaries[path] = spool.put(json.dumps(own)), _summary(own)
                flat[path] = sum(not rings for _, rings, _ in own.get("outlines", ()))
    found.rejects += warn_of_orphans([path for path in unused if path not in owner])
    found.rejects += [Reject(path, "skipped", "its slide is not converted") for path in unused if path in owner]
    if without_area := [path for path, count in flat.items() if count]:
        shapes = counted(sum(flat.values()), "shape")
        log.warning("A mask leaves out points and lines, which have no area: %s in %s.", shapes, some_of(without_area))

    masks_of: dict[str, list[str]] = {}
    for path in contents:
        if (slide := owner[path]) and slide.path in found.slides:
            masks_of.setdefault(slide.path, []).append(path)
    names = _names(found, masks_of, summaries)
    _reject_rivals(found, masks_of, names)
    masks_of = {path: own for path, own in masks_of.items() if path in found.slides}
    _warn_of_longer_names(found, masks_of, names)
    return Annotations(
        {slide: [Annotation(path, contents[path], names[path]) for path in own] for slide, own in masks_of.items()}
    )


def _reject_rivals(found: FoundSlides, masks_of: Mapping[str, Sequence[str]], names: Names) -> None:
    """Rejects a slide on which two files draw the same class.

    They are two versions or two people's work, so merging them would be wrong.
    """
    for slide, paths in masks_of.items():
        for first, second in itertools.combinations(paths, 2):
            if shared := set.intersection(*({each.name for each in names[own].values()} for own in (first, second))):
                reason = f"both {first} and {second} draw '{min(shared)}' on it"
                found.reject(slide, f"{reason}; keep one, or name the folder of the right ones with --masks")


def _warn_of_longer_names(found: FoundSlides, masks_of: Mapping[str, Sequence[str]], names: Names) -> None:
    """Warns of annotations whose name adds a word to their slide's, unless that word is one of their classes.

    `B12_tumor.geojson` may belong to `B12.tif`, but `B12_CD3.geojson` was probably drawn on another slide.
    """
    doubtful = [
        f"{path} on {slide}"
        for slide, paths in masks_of.items()
        for path in paths
        if (words := found.pairing.extra_words(path, found.slides[slide].place))
        and not any(words[-1].casefold() in each.name.casefold() for each in names[path].values())
    ]
    if doubtful:
        log.warning("These annotations are laid on a slide of a shorter name: %s. Check that.", some_of(doubtful, 3))


def _summary(probed: Mapping[str, Any]) -> dict[str, Any]:
    if "codes" in probed:
        return {"codes": probed["codes"], "blurred": probed["blurred"]}
    return {"names": {name for name, rings, _ in probed["outlines"] if rings}}


def _names(found: FoundSlides, masks_of: Mapping[str, Sequence[str]], summaries: Mapping[str, Any]) -> Names:
    """Names the structures in each file.

    If a slide has several files, a shape without a class takes its file's name.
    """
    pictures = {path: own for path, own in summaries.items() if "codes" in own}
    values = value_names(pictures)
    if in_red := red_as_value({code for own in pictures.values() for code in own["codes"]}):
        values = {path: {code: str(in_red[code]) for code in own} for path, own in values.items()}
    held = {path: set(values[path].values()) if path in values else {"1"} for path in summaries}
    titled = found.pairing.structures(masks_of, held)
    names = {}
    for path in titled:
        if path in values:
            names[path] = {str(code): titled[path][name] for code, name in values[path].items()}
        else:
            unnamed = Structure(UNCLASSIFIED) if titled[path]["1"].value else titled[path]["1"]
            names[path] = {name: Structure(name) if name else unnamed for name in summaries[path]["names"]}
    return names


def _misfit(slide: FoundSlide, path: str, probed: Mapping[str, Any]) -> str:
    """Why annotations cannot be laid over their slide. Returns nothing if they can."""
    width, height = slide.layout["width"], slide.layout["height"]
    if "codes" in probed:
        tall, wide = probed["size"]
        fits = abs(wide * height / width - tall) <= max(_SAME_SHAPE * tall, height / width + 1)
        return "" if fits else f"a mask of {wide} x {tall} has another shape than {width} x {height}; check the pair"
    if stated := probed["mpp"]:
        slide.layout["mpp"] = slide.layout["mpp"] or (stated, stated)
        if abs(stated / slide.layout["mpp"][0] - 1) > 0.1:
            return (
                f"they were drawn at {stated:.4g} microns a pixel, and the slide has {slide.layout['mpp'][0]:.4g}; "
                "use the slide that they were drawn on"
            )
    rings = [each.rings[0] for each in outlines_on(slide, probed) if each.rings]
    outside = sum((ring.min(axis=0) >= (width, height)).any() or (ring.max(axis=0) <= 0).any() for ring in rings)
    if outside > _OUTSIDE_SHARE * len(rings):
        return (
            f"{outside:,} of {counted(len(rings), 'outline')} lie beyond the slide's {width} x {height} pixels; "
            "export them in this slide's pixels"
        )
    if outside:
        log.warning("%s has %s beyond its slide, which no mask holds.", path, counted(outside, "outline"))
    return ""


def annotations_from_runs(found: FoundSlides, table: str) -> Annotations:
    """Reads the slides' masks from a table of run lengths, such as HuBMAP's `train.csv`."""
    masks, spool, annotations = hubmap_annotations.read_masks(table), Spool(), Annotations()
    for path, slide in found.slides.items():
        if (id := slide.name) in masks:
            size = slide.layout["height"], slide.layout["width"]
            runs = hubmap_annotations.fitting(masks[id], id, size, table)
            content = {"codes": [1] if len(runs) else [], "runs": [runs.text()] if len(runs) else [], "size": size}
            names = {"1": Structure("1", "1")} if len(runs) else {}
            annotations.of[path] = [Annotation(table, spool.put(json.dumps(content)), names)]
    if absent := sorted(masks.keys() - {slide.name for slide in found.slides.values()}):
        log.warning("%s has rows for slides that are not converted: %s.", table, some_of(absent))
    return annotations
