"""Finds the slides among a source's files, and the files of annotations that belong to each."""

import json
import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from scanshard.formats.slides.formats import PHOTO_SUFFIX
from scanshard.formats.slides.tiff_notes import NOT_TISSUE
from scanshard.formats.tables import TABLE_NAME
from scanshard.sources.base import Probe, Reject
from scanshard.sources.masks.pairing import Pairing, pair
from scanshard.sources.slides.probing import OUTLINES_SUFFIX, probe_dicom_level, probe_slide
from scanshard.support import storage
from scanshard.support.errors import some_of
from scanshard.support.messages import log
from scanshard.support.spool import Spool, Spooled
from scanshard.support.storage import FileInfo
from scanshard.support.storage.files import Files

_SLIDE_ENDINGS = "tiff?|svs|ndpi|btf|tf8|qptiff|mrxs|vms|vmu|scn|bif|svslide|czi"
SLIDE_NAME = re.compile(rf"(\.ome)?\.({_SLIDE_ENDINGS})$", re.IGNORECASE)
# The GDC adds a UUID to each name, and QuPath keeps the slide's own ending in front of that of its export.
SUFFIX = re.compile(
    rf"(\.[0-9a-f-]{{36}})?(\.ome)?(\.({_SLIDE_ENDINGS}))?(\.(png|jpe?g|bmp|webp|gif|dcm|xml|(geo)?json))?(?<=\w)$",
    re.IGNORECASE,
)
ANATOMY = "-anatomical-structure.json"

_KNOWN = re.compile(rf"\.({_SLIDE_ENDINGS}|png|jpe?g|bmp|webp|gif|xml|(geo)?json)$", re.IGNORECASE)
_UNREAD = re.compile(r"\.(isyntax|vsi|kfb|sdpc|tmap)$", re.IGNORECASE)
# Exported beside its slide. Unless it is a JPEG, a `label` may be a mask.
_SIDE_PICTURE = re.compile(
    r"(?P<slide>.+?)(\.[a-z]{3,4})?[ ._-]+((macro|overview|thumb|thumbnail|preview|barcode)\.[a-z.]+|label\.jpe?g)",
    re.IGNORECASE,
)
_SLIDES_A_TASK = 2


@dataclass
class FoundSlide:
    """One slide, as far as planning knows it."""

    files: Sequence[FileInfo]  # several for DICOM, with the largest level first
    layout: dict[str, Any]
    tissue: Spooled
    header: Mapping[str, Any]  # of DICOM, with pseudonyms for its ids
    place: str  # its file, or the folder that it has to itself
    name: str = ""

    @property
    def path(self) -> str:
        return self.files[0].path

    @property
    def stem(self) -> str:
        return stem_of(self.place)


@dataclass
class FoundSlides:
    """The slides of a source, by their paths."""

    slides: dict[str, FoundSlide]
    pairing: Pairing
    rejects: list[Reject] = field(default_factory=list)

    def reject(self, path: str, reason: str) -> None:
        if self.slides.pop(path, None):
            self.rejects.append(Reject(path, "rejected", reason))


def stem_of(path: str) -> str:
    """
    >>> stem_of("a/b.c.ome.tif"), stem_of("dicom/1.2.840")
    ('b.c', '1.2.840')
    """
    return re.sub(r"(?i)\.dcm$", "", SLIDE_NAME.sub("", PHOTO_SUFFIX.sub("", posixpath.basename(path))))


def pair_annotations(paths: Collection[str], root: str, masks: str | None, dicom: Collection[str] = ()) -> Pairing:
    """Pairs slides with their annotations. `dicom` has the folder or the file that stands for each DICOM slide."""
    named = [path for path in paths if _KNOWN.search(path) and not path.endswith(ANATOMY)]
    if masks:
        inside = f"{masks}/".removeprefix(f"{root}/")
        named = [path for path in named if path.startswith(inside) or not OUTLINES_SUFFIX.search(path)]
    outlines = list(filter(OUTLINES_SUFFIX.search, named))
    found = pair(named, root, masks, suffix=SUFFIX, series=dicom, drawn=outlines, has_channels=False)
    images = [path for path, name in found.names.items() if name.role != "mask"]
    # A photo beside slides is a preview, and must pair with nothing.
    if dicom or any(map(SLIDE_NAME.search, images)):
        previews = set(filter(PHOTO_SUFFIX.search, images))
        if previews and (dicom or len(previews) < 4 * (len(images) - len(previews))):
            kept = [path for path in named if path not in previews]
            return pair(kept, root, masks, suffix=SUFFIX, series=dicom, drawn=outlines, has_channels=False)
    return found


def find_slides(root: str, files: Files, probe: Probe, masks: str | None) -> FoundSlides:
    rejects = list(_never_read(files.paths))
    paths = sorted(set(files.paths) - {each.path for each in rejects})
    unknown = {path for path in paths if not _KNOWN.search(path) and not path.endswith(ANATOMY)}
    levels, unusable = probe(probe_dicom_level, files.only(unknown))
    series = _dicom_slides({path: level for path, level in levels.items() if level})
    places = _places(series)
    pairing = pair_annotations(paths, root, masks, places.values())
    plain = {path for path, name in pairing.names.items() if name.role != "mask" and _KNOWN.search(path)}
    plain = {path for path in plain if not (PHOTO_SUFFIX.search(path) and NOT_TISSUE.search(path))}
    plain |= {path for path, level in levels.items() if not level}  # a TIFF may have lost its ending
    accounted = {*plain, *pairing.masks, *unknown}
    rejects += [*unusable, *(Reject(path, "skipped", _reason_to_skip(path)) for path in set(paths) - accounted)]

    others = {
        storage.join(root, first): [posixpath.basename(path) for path in own[1:]] for first, own in series.items()
    }
    found, spool = FoundSlides({}, pairing, rejects), Spool()
    outcomes = [
        probe.each(probe_slide, files.only(plain), _SLIDES_A_TASK),
        probe.each(probe_slide, files.only(series), _SLIDES_A_TASK, others=others),
    ]
    for path, layout in (each for own in outcomes for each in own):
        members = series.get(path, [path])
        rejects += [Reject(own, "skipped", f"it is another level or part of a slide ({path})") for own in members[1:]]
        if isinstance(layout, Reject):
            rejects.append(layout)
        else:
            own, tissue = [files[files.row_of(each)] for each in members], spool.put(json.dumps(layout.pop("tissue")))
            found.slides[path] = FoundSlide(own, layout, tissue, levels.get(path, {}), places.get(path, path))
    _require_largest_level(found, unusable)
    _name(found.slides.values())
    for guess in {slide.layout["guess"] for slide in found.slides.values()} - {""}:
        log.warning("In %s, %s.", some_of([path for path, own in found.slides.items() if own.layout["guess"]]), guess)
    return found


def _never_read(paths: Sequence[str]) -> Iterator[Reject]:
    folders = tuple(f"{path[:-5]}/" for path in paths if path.lower().endswith(".mrxs"))
    stems = {stem_of(path) for path in paths if SLIDE_NAME.search(path)}
    for path in paths:
        if TABLE_NAME.search(path):
            yield Reject(path, "skipped", "a table, not a slide")
        elif path.startswith(folders):
            yield Reject(path, "skipped", "it is a part of the .mrxs slide beside its folder")
        elif _UNREAD.search(path):
            yield Reject(path, "rejected", "its format is not read; export it as OME-TIFF or DICOM")
        elif (match := _SIDE_PICTURE.fullmatch(posixpath.basename(path))) and match["slide"] in stems:
            yield Reject(path, "skipped", "a slide's label or overview, which is never stored")


def _reason_to_skip(path: str) -> str:
    if path.endswith(ANATOMY):
        return "it outlines the regions that --region chooses from"
    if OUTLINES_SUFFIX.search(path):
        return "it is not in the folder of --masks"
    return "a photo that may be a slide's label or preview, which is never stored"


def _dicom_slides(levels: Mapping[str, Mapping[str, Any]]) -> dict[str, list[str]]:
    """The files of each slide, under the path of its largest. They share a folder and a series."""
    members = defaultdict(list)
    for path, level in levels.items():
        members[posixpath.dirname(path), level.get("series"), level["container"]].append(path)
    ordered = (sorted(own, key=lambda path: (-levels[path]["pixels"], path)) for own in members.values())
    return {own[0]: own for own in ordered}


def _places(series: Collection[str]) -> dict[str, str]:
    """Returns the path by which each DICOM slide is known.

    That is its folder if it is alone there, since the names of DICOM files seldom mean anything.
    """
    counts = Counter(map(posixpath.dirname, series))
    return {path: folder if counts[folder := posixpath.dirname(path)] == 1 and folder else path for path in series}


def _require_largest_level(found: FoundSlides, unusable: Sequence[Reject]) -> None:
    """Rejects a DICOM slide that has an unreadable file.

    That file may be the largest level, and annotations are measured in the pixels of that level.
    """
    broken = {posixpath.dirname(each.path): each.path for each in unusable if each.status == "rejected"}
    for path, slide in list(found.slides.items()):
        if slide.header and slide.place in broken:
            found.reject(path, f"{broken[slide.place]} may be one of its levels, and cannot be read; repair that")


def _name(slides: Collection[FoundSlide]) -> None:
    """A slide is named by its stem, or by its path where two stems are the same."""
    stems = Counter(slide.stem.casefold() for slide in slides)
    longer = {slide.path: posixpath.join(posixpath.dirname(slide.place), slide.stem) for slide in slides}
    repeats = Counter(longer.values())
    for slide in slides:
        own = longer[slide.path]
        slide.name = slide.stem if stems[slide.stem.casefold()] == 1 else own if repeats[own] == 1 else slide.path
