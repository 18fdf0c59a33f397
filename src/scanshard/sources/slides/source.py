"""The kind `slides`: a record for each tile, at one physical scale."""

import dataclasses
from collections.abc import Iterator, Sequence

from scanshard.fields.image import Image
from scanshard.fields.schema import Schema
from scanshard.formats.dicom_codecs import require_decoders
from scanshard.formats.slides.painting import Drawing
from scanshard.sources.base import Catalog, Item, Probe, Record, Reject, Starter
from scanshard.sources.labelling.suggestions import Suggestion
from scanshard.sources.labelling.table import require_table
from scanshard.sources.slides import drawings
from scanshard.sources.slides.blocks import block_items
from scanshard.sources.slides.finding import find_slides
from scanshard.sources.slides.labels import label_slides, patients_of, warn_of_patient_folders
from scanshard.sources.slides.scales import choose_slide_form, require_one_scale
from scanshard.sources.slides.suggestions import suggest_slides
from scanshard.sources.slides.tiles import tile_records
from scanshard.support.config.options import ConvertOptions
from scanshard.support.errors import RejectedInput
from scanshard.support.spool import Spool
from scanshard.support.storage import FileInfo
from scanshard.support.storage.files import Files

_NO_TILES = "it has no tile with tissue, or none of the kind asked for; `convert --tiles all` keeps every tile"
_NOTHING_DRAWN = "nothing is drawn on it, so --unannotated ignore leaves it all out; outline some of its background"


class SlidesSource:
    """Whole slides, and fields that were cut from them."""

    starter = Starter()

    def __init__(self, root: str, options: ConvertOptions) -> None:
        require_decoders()
        self._root, self._options = root, options

    @staticmethod
    def suggest(root: str, files: Sequence[FileInfo]) -> Suggestion:
        return suggest_slides(root, files)

    def catalog(self, files: Sequence[FileInfo], probe: Probe) -> Catalog:
        root, options, listed = self._root, self._options, Files.of(files)
        require_table(options)
        require_one_scale(options)
        found = find_slides(root, listed, probe, options.masks)
        labelled = label_slides(found, listed, probe, options, root)
        labels, classes = labelled.labels, labelled.classes
        split_of = labels.split_keeper(options)
        form, scale = choose_slide_form(found, [path for path in found.slides if split_of(path) != "test"], options)
        (patients, how), spool, items = patients_of(found), Spool(), list[Item]()
        if not options.hints:
            warn_of_patient_folders(found, [path for path, (_, person) in patients.items() if person], labels)
        hidden: dict[tuple[str, str], str] = {}
        for path, slide in found.slides.items():
            own = dict[str, Drawing]()
            if classes and path in labels.label:
                shapes = labelled.annotations.shapes(slide)
                own["mask"] = drawings.mask_drawing(slide, shapes, classes, options)
                hidden = dict.fromkeys(drawings.left_out_inside(shapes, classes), path) | hidden
            try:
                if options.region:
                    own["region"] = drawings.region_drawing(found, slide, listed, root, options.region)
            except RejectedInput as error:
                found.rejects.append(Reject.of(path, error))
                continue
            (patient, known_as), origin = patients[path], slide.layout["origin"]
            named, label = labels.group.get(path) or labels.folder.get(path), labels.label.get(path)
            links = [patient] if named and not options.group_column else []
            links += [origin] if label is not None else []  # copies of one slide stay together
            columns = {"patient": named or patient, "person": labels.person.get(path) or known_as, "origin": origin}
            details = {"columns": columns, "classes": classes.target.names if classes else []}
            whole = Item(path, named or patient, label, split_of(path), links=tuple(links), details=details)
            blocks = list(block_items(slide, whole, form, own, options, spool))
            items += blocks
            is_bare = options.unannotated == "ignore" and "mask" in own and not own["mask"].shapes
            found.rejects += [] if blocks else [Reject(path, "skipped", _NOTHING_DRAWN if is_bare else _NO_TILES)]
        drawings.warn_of_hidden(hidden)
        schema = Schema(
            input=Image(flips="any", tiled=True, slide=form),
            target=labels.target,
            label_unit="slide" if labels.label and not classes else "record",
            units={"slide": "slide", "patient": "patient"},
        )
        return Catalog(
            items,
            labels.with_rejects(found.rejects),
            facts={**labels.facts, "tiles": options.tiles},
            schema=schema,
            reading={"Scale": scale, "Groups": how} | labels.reading,
            predicts_all=True,
            why_empty=_NO_TILES,
        )

    def trial_of(self, item: Item) -> Item:
        """The fullest row of the item's block."""
        marks, (column, row) = item.details["marks"], item.details["block"]
        at = max(range(len(marks)), key=lambda own: marks[own].count("1"))
        records = max(marks[at].count("1"), 1)
        details = {**item.details, "block": [column, row + at], "marks": [marks[at]]}
        return dataclasses.replace(item, weight=item.weight * records / item.records, records=records, details=details)

    def read(self, item: Item) -> Iterator[Record]:
        return tile_records(self._root, item, self._options)
