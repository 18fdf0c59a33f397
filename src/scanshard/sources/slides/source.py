"""The kind `slides`: a record for each tile, at one physical scale."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence

from scanshard.fields.cells import number_in
from scanshard.fields.image import Image
from scanshard.fields.schema import AnyTarget, Schema
from scanshard.formats.dicom_codecs import require_decoders
from scanshard.formats.slides.painting import Drawing
from scanshard.sources.base import Catalog, Item, Probe, Record, Reject, Starter
from scanshard.sources.masks.classes import Classes, choose_classes
from scanshard.sources.rows import Case, Cases, Probed
from scanshard.sources.slides import drawings
from scanshard.sources.slides.annotations import (
    UNCLASSIFIED,
    Annotation,
    AnnotationFiles,
    annotations_of,
    structures_of,
)
from scanshard.sources.slides.blocks import block_items
from scanshard.sources.slides.scales import choose_slide_form, require_one_scale
from scanshard.sources.slides.slides import KNOWN_ENDING, FoundSlides
from scanshard.sources.slides.tiles import tile_records
from scanshard.support.config.options import ConvertOptions
from scanshard.support.errors import RejectedInput, ScanshardError, some_of
from scanshard.support.messages import counted, log
from scanshard.support.spool import Spool
from scanshard.support.storage.files import Files

_NO_TILES = "it has no tile with tissue, or none of the kind asked for; `convert --tiles all` keeps every tile"
_NOTHING_DRAWN = "nothing is drawn on it, so --unannotated ignore leaves it all out; outline some of its background"


class SlidesSource:
    """Whole slides, and fields that were cut from them."""

    starter = Starter()

    def __init__(self, root: str, options: ConvertOptions) -> None:
        require_decoders()
        require_one_scale(options)
        self._root, self._options = root, options
        self.found, self.annotations = FoundSlides(), AnnotationFiles()

    def probe(self, files: Files, probe: Probe) -> Probed:
        self.found.probe_levels(files, probe)
        return self.found.probe_slides(self._root, list(filter(KNOWN_ENDING.search, files.paths)), files, probe)

    def catalog(self, cases: Cases, target: AnyTarget, files: Files, probe: Probe) -> Catalog:
        options, found = self._options, self.found
        found.slides = {path: found.slides[path] for path in cases.paths}
        for path, case in cases:
            if "mpp" in case.cells:
                found.slides[path].layout["mpp"] = found.slides[path].layout["mpp"] or (_mpp_of(case),) * 2
        masks = (mask.source for case in cases.values for mask in case.masks or () if not mask.is_runs)
        self.annotations.read(masks, files, probe)
        drawn = annotations_of(found, cases, self.annotations)
        catalog = Catalog(rejects=found.rejects, facts={"tiles": options.tiles}, predicts_all=True, why_empty=_NO_TILES)
        classes = self._label(cases, drawn, catalog) if drawn else None
        learnt = cases.where(lambda case: case.label is not None and (options.test or case.split != "test")).paths
        form, catalog.reading["Scale"] = choose_slide_form(
            found, [path for path in learnt if path in found.slides], options
        )
        spool, hidden = Spool(), dict[tuple[str, str], str]()
        for path, case in (pair for pair in cases if pair[0] in found.slides):
            slide, own = found.slides[path], dict[str, Drawing]()
            if classes and path in drawn:
                shapes = [shape for annotation in drawn[path] for shape in annotation.shapes(slide)]
                own["mask"] = drawings.mask_drawing(slide, shapes, classes, options)
                hidden = dict.fromkeys(drawings.left_out_inside(shapes, classes), path) | hidden
            try:
                if options.region:
                    own["region"] = drawings.region_drawing(slide, case, files, self._root, options.region)
            except RejectedInput as error:
                found.rejects.append(Reject.of(path, error))
                continue
            columns = {"person": None, "origin": slide.layout["origin"]}
            whole = case.item(path, details={"columns": columns, "classes": classes.target.names if classes else []})
            catalog.items += (blocks := list(block_items(slide, whole, form, own, options, spool)))
            is_bare = options.unannotated == "ignore" and "mask" in own and not own["mask"].shapes
            found.rejects += [] if blocks else [Reject(path, "skipped", _NOTHING_DRAWN if is_bare else _NO_TILES)]
        drawings.warn_of_hidden(hidden)
        catalog.schema = Schema(
            input=Image(flips="any", tiled=True, slide=form),
            target=classes.target if classes else target,
            label_unit="slide" if target.names else "record",
            units={"slide": "slide", "patient": "patient"},
        )
        return catalog

    def _label(self, cases: Cases, drawn: Mapping[str, Sequence[Annotation]], catalog: Catalog) -> Classes:
        """Labels each slide by the classes that are drawn on it."""
        options = self._options
        structures = {path: structures_of(own, options.region) for path, own in drawn.items()}
        classes = choose_classes(list(structures.values()), options, self._root)
        names, paths = classes.target.names, sorted({own.path for each in drawn.values() for own in each})
        for path, case in cases:
            case.label = classes.label_of(structures[path]) if path in structures else None
        catalog.facts |= classes.facts
        catalog.reading["Masks"] = f"{counted(len(paths), 'file')}, such as {some_of(paths[:1])}{classes.describe()}"
        if options.unannotated == "ignore":
            catalog.reading["Masks"] += "; what is not annotated is left out of the loss"
        if healthy := [path for path, own in drawn.items() if not own]:
            catalog.reading["Masks"] += f"; empty for {counted(len(healthy), 'slide')} such as {healthy[0]}"
        if UNCLASSIFIED in names and names[2:] and not (options.classes or options.hints):
            log.warning(
                "Shapes without a class become the class '%s'. To leave them out, give --classes.", UNCLASSIFIED
            )
        has_background = any(classes.index_of.get(each, 0) == 0 for own in structures.values() for each in own)
        if options.unannotated == "ignore" and not (options.hints or has_background or names[2:]):
            raise ScanshardError(
                f"Only {names[1]} is annotated, so with --unannotated ignore a model would see nothing "
                "else and mark everything. Outline some background too, or leave the option out."
            )
        return classes

    def trial_of(self, item: Item) -> Item:
        """The fullest row of the item's block."""
        marks, (column, row) = item.details["marks"], item.details["block"]
        at = max(range(len(marks)), key=lambda own: marks[own].count("1"))
        records = max(marks[at].count("1"), 1)
        details = {**item.details, "block": [column, row + at], "marks": [marks[at]]}
        return dataclasses.replace(item, weight=item.weight * records / item.records, records=records, details=details)

    def read(self, item: Item) -> Iterator[Record]:
        return tile_records(self._root, item, self._options)


def _mpp_of(case: Case) -> float:
    mpp = number_in(case.cells["mpp"])
    if mpp is None or not 0 < mpp <= 1000:
        raise ScanshardError(f"{case.place}: '{case.cells['mpp']}' is no scale. Give microns a pixel, such as 0.25.")
    return mpp
