"""Gives 2-D images their masks, from pictures beside them or from a table of runs."""

import dataclasses
import itertools
import json
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from scanshard.fields.label_map import LabelMap
from scanshard.formats.label_pictures import are_near, name_of, read_label_picture, shades_of
from scanshard.formats.resize import resize_labels
from scanshard.formats.runs import Runs
from scanshard.formats.tables import cleaned_rows
from scanshard.sources.base import COMPANIONS, Item, Probe, Record, Reject
from scanshard.sources.labelling.files import group_files
from scanshard.sources.labelling.labelling import Labelling
from scanshard.sources.labelling.table import LabelTable, file_finders
from scanshard.sources.masks import rle
from scanshard.sources.masks.classes import Classes, Structure, choose_classes, structures_named
from scanshard.sources.masks.pairing import PICTURE_SUFFIX, Pairing, may_be_a_mask, pair
from scanshard.sources.masks.unpaired import warn_of_orphans, warn_of_unmasked
from scanshard.sources.masks.wanted import wants_masks
from scanshard.support import storage
from scanshard.support.config.options import ConvertOptions
from scanshard.support.errors import MissingFileError, RejectedInput, ScanshardError, some_of
from scanshard.support.messages import log
from scanshard.support.spool import Spool
from scanshard.support.storage import FileInfo
from scanshard.support.storage.files import Files

_PAIRED_AT_LEAST = 10  # masks are assumed only if more than one file in this many has one
_MASKS_TRIED = 5
_MOSTLY_ON = 0.9
_DETAIL = "mask"


def probe_mask(path: str) -> dict[str, Any]:
    picture = read_label_picture(storage.read_bytes(path), path)
    mask = picture.painted(dict.fromkeys(picture.classes, 1))
    rim = np.concatenate([mask[0], mask[-1], mask[:, 0], mask[:, -1]])
    return {"codes": picture.classes, "blurred": picture.is_blurred, "rim": float(rim.mean())}


@dataclass
class MaskedImages:
    """The labels of some images, and what `add_mask` needs for each."""

    labels: Labelling
    details: dict[str, dict[str, Any]] = field(default_factory=dict)
    rejects: list[Reject] = field(default_factory=list)  # of masks, and of the images whose masks are unusable

    @cached_property
    def unusable(self) -> set[str]:
        return {each.path for each in self.rejects}

    def with_details(self, items: Iterable[Item]) -> Iterator[Item]:
        """Leaves out the items whose masks are unusable."""
        for item in (item for item in items if item.path not in self.unusable):
            if item.records > 1 and item.path in self.details:
                raise ScanshardError(f"{item.path} has several frames and one mask. Use `convert volumes` for a scan.")
            own = self.details.get(item.path)
            files = json.dumps([each[:3] for each in (own or {}).get("pictures", ())])
            yield dataclasses.replace(item, details={**item.details, _DETAIL: own, COMPANIONS: files})


def mask_pictures(paths: Collection[str], options: ConvertOptions, root: str) -> Pairing | None:
    """Pairs a source's images with their masks. Returns None if masks are not what is to be learnt."""
    wanted = wants_masks(options)
    if wanted is False or (wanted is None and options.label_column):
        return None
    if not wanted and not any(map(may_be_a_mask, paths)):  # reading every name as words takes time
        return None
    found = pair(paths, root, options.masks, suffix=PICTURE_SUFFIX, has_channels=False)
    is_usual = len(found.masks_of) * _PAIRED_AT_LEAST > len(paths) and not options.labels
    # Photos of faces with masks may lie in a folder of that name.
    tried = [masks[0] for masks in itertools.islice(found.masks_of.values(), _MASKS_TRIED)]
    return found if found.masks and (wanted or (is_usual and any(_is_drawn(root, path) for path in tried))) else None


def _is_drawn(root: str, path: str) -> bool:
    with suppress(RejectedInput, MissingFileError):
        return read_label_picture(storage.read_bytes(storage.join(root, path)), path).is_drawn
    return False


def without_masks(files: Sequence[FileInfo], pairing: Pairing | None) -> Sequence[FileInfo]:
    listed = Files.of(files)
    return listed.without(listed.rows_of(pairing.masks)) if pairing else files


def label_by_masks(
    options: ConvertOptions,
    root: str,
    headers: Mapping[str, Mapping[str, Any]],
    wanted: Collection[str],
    pairing: Pairing | None,
    files: Sequence[FileInfo],
    probe: Probe,
    *,
    has_patients: bool = False,
) -> MaskedImages | None:
    """Labels images by their masks, or returns None if the labels are not masks.

    `headers` has the count of each image's `pixels`.
    """
    is_wanted = wants_masks(options)
    rle_table = rle.open_rle_table(options.labels, options) if options.labels and is_wanted is not False else None
    joined = None
    if rle_table and not options.masks:
        table, first = rle_table
        rows = cleaned_rows(table)
        runs_at = rle.run_columns(table, rows, first, options)
        joined = LabelTable(options, root, headers, file_finders(root, headers), opened=(table, rows), others=runs_at)
        found = _from_runs(joined, runs_at, headers, wanted, options, root)
    elif pairing:
        joined = LabelTable(options, root, headers, file_finders(root, headers), others=[]) if options.labels else None
        found = _from_pictures(pairing, wanted, Files.of(files), probe, options, root)
    elif is_wanted and not options.hints:
        raise ScanshardError(
            f"No masks were found for {root}. Name their folder with --masks, or a table of runs with --labels."
        )
    else:
        return MaskedImages(Labelling()) if is_wanted else None
    group_files(found.labels, joined, wanted, options, has_patients=has_patients)
    warn_of_unmasked(
        [path for path in wanted if path not in found.details and path not in found.unusable], found.labels
    )
    return found


def _labelled(classes: Classes, structures: Mapping[str, Collection[Structure]], origin: str) -> Labelling:
    labels = Labelling(classes.target, {path: classes.label_of(own) for path, own in structures.items()})
    labels.reading["Masks"] = origin + classes.describe()
    labels.facts |= classes.facts
    return labels


def _from_runs(
    table: LabelTable,
    runs_at: Sequence[int],
    headers: Mapping[str, Mapping[str, Any]],
    wanted: Collection[str],
    options: ConvertOptions,
    root: str,
) -> MaskedImages:
    inputs, titles, is_wide = table.inputs(wanted), table.table.columns, len(runs_at) > 1
    class_at = None if is_wide else rle.class_column(table.table, [*runs_at, *table.join.columns])

    def class_of(number: int, row: Sequence[str], at: int) -> str:
        if table.join.findings:
            return table.join.findings[number]
        if is_wide:
            return titles[at]
        return "1" if class_at is None else row[class_at]

    cells: dict[str, list[tuple[Structure, rle.RleCell]]] = {path: [] for own in inputs.values() for path in own}
    for (number, (line, row)), at in itertools.product(enumerate(table.rows), runs_at):
        key, name = table.join.keys[number], class_of(number, row, at)
        place = f"{table.table.path}, line {line}"
        if inputs[key][1:] or not (name or rle.is_empty(row[at])):
            raise ScanshardError(f"{place}: a row of runs must name one image and its class. Check --id-column.")
        for path in () if rle.is_empty(row[at]) else inputs[key]:
            cells[path].append((Structure(name), rle.RleCell(place, row[at], headers[path]["pixels"])))
    form = rle.choose_form([cell for own in cells.values() for _, cell in own], options.rle, table.table.path)
    structures = {path: [structure for structure, _ in own] for path, own in cells.items()}
    classes, spool = choose_classes(list(structures.values()), options, table.table.path), Spool()
    origin = f"{form} runs down the columns, in " + " and ".join(f"'{titles[at]}'" for at in runs_at)
    origin += "" if class_at is None else f", of the classes in '{titles[class_at]}'"
    found = MaskedImages(_labelled(classes, structures, origin))
    for path, own in cells.items():
        parts = defaultdict(list)
        for structure, cell in own:
            parts[classes.index_of.get(structure, 0)].append(rle.parse(cell.text, form, cell.pixels))
        runs = [[index, spool.put(Runs.union(each).text())] for index, each in parts.items() if index]
        found.details[path] = {"classes": classes.target.names, "runs": runs}
    return found


def _from_pictures(
    pairing: Pairing, wanted: Collection[str], files: Files, probe: Probe, options: ConvertOptions, root: str
) -> MaskedImages:
    masks_of = {images[0]: masks for images, masks in pairing.masks_of.items() if images[0] in wanted}
    used = sorted({mask for masks in masks_of.values() for mask in masks})
    probed, unusable = probe(probe_mask, files.only(used))
    reasons = {each.path: each.reason for each in unusable}
    rejects = [
        Reject(image, "rejected", f"its mask {mask} cannot be used: {reasons[mask]}")
        for image, masks in masks_of.items()
        for mask in [mask for mask in masks if mask in reasons][:1]
    ]
    masks_of = {image: masks for image, masks in masks_of.items() if reasons.keys().isdisjoint(masks)}
    if not masks_of and not options.hints:
        example = f"For example, {rejects[0].path}: {rejects[0].reason}" if rejects else "Give each its image's name"
        raise ScanshardError(f"No image in {root} has a usable mask among {some_of(pairing.masks, 3)}. {example}.")
    if probed and np.mean([each["rim"] for each in probed.values()]) > _MOSTLY_ON and not options.classes:
        log.warning(
            "Black is taken as background, and these masks have little. If it is a class, name it: --classes cup=0."
        )
    values = value_names(probed)
    if "0" in structures_named(options.classes or ""):  # black is then a class, and no longer the background
        values = {path: own | {0: "0"} for path, own in values.items()}
    named = pairing.structures(masks_of, {path: set(own.values()) for path, own in values.items()})
    structures = {image: [each for mask in masks for each in named[mask].values()] for image, masks in masks_of.items()}
    classes = choose_classes(list(structures.values()), options, root)
    found = MaskedImages(_labelled(classes, structures, f"pictures such as {some_of(used, 1)}"))
    found.rejects = [*rejects, *warn_of_orphans(pairing.orphans)]
    for image, masks in masks_of.items():
        own = [
            [*files[files.row_of(mask)], [[code, classes.index_of.get(named[mask][name], 0)] for code, name in codes]]
            for mask in masks
            for codes in [values[mask].items()]
        ]
        found.details[image] = {"classes": classes.target.names, "pictures": own}
    return found


def value_names(probed: Mapping[str, Mapping[str, Any]]) -> dict[str, dict[int, str]]:
    """Names each code in each mask. A shade in a blurred mask takes the name of the commonest shade near it."""
    blurred = Counter(code for each in probed.values() if each["blurred"] for code in each["codes"])
    sharp = {code for each in probed.values() if not each["blurred"] for code in each["codes"]}
    shades = {
        code: next((exact for exact in (*sorted(sharp), 255) if are_near(shade, exact)), shade)
        for code, shade in shades_of(blurred).items()
    }
    return {
        path: {code: name_of(shades.get(code, code) if each["blurred"] else code) for code in each["codes"]}
        for path, each in probed.items()
    }


def add_mask(record: Record, root: str, shape: tuple[int, ...]) -> None:
    """Paints an image's mask and adds it to the record, whose columns must already hold its item's details.

    `shape` is the image's before any resizing.
    """
    if _DETAIL not in record.columns:
        return
    details, _ = record.columns.pop(_DETAIL), record.columns.pop(COMPANIONS)
    stored = record.columns["height"], record.columns["width"]
    record.features["source_shape"] = record.columns["source_shape"] = list(shape)
    if details is None:
        record.columns["mask_pixels"] = None
        return
    layers = [(Runs.parse(str(text)).mask(*shape) != 0, index) for index, text in details.get("runs", ())]
    for path, _, _, classes in details.get("pictures", ()):
        painted = read_label_picture(storage.read_bytes(storage.join(root, path)), path).painted(dict(classes))
        if painted.shape != shape:
            raise RejectedInput(
                f"it has {shape[1]} x {shape[0]} pixels, and its mask {path} has {painted.shape[1]} x "
                f"{painted.shape[0]}; save the mask at the image's size"
            )
        layers += [(painted == index, index) for index in set(dict(classes).values()) - {0}]
    mask: NDArray[np.uint8] = np.zeros(shape, np.uint8)
    for layer, index in sorted(layers, key=lambda each: -np.count_nonzero(each[0])):  # so the smaller one shows
        mask[layer] = index
    target = LabelMap(names=details["classes"])
    features, columns = target.encode(resize_labels(mask, *stored))
    record.features |= features | ({} if stored == shape else target.encode_source(mask, (0, 0)))
    record.columns |= columns
