"""Reads the tables, outlines and mask images that come with the slides of the kind `hubmap`."""

import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from scanshard.formats.mask_images import read_mask_image
from scanshard.formats.polygons import Outline, rasterise, read_outlines
from scanshard.formats.runs import Runs
from scanshard.formats.slides.tiff_layout import SLIDE_SUFFIX
from scanshard.formats.tables import LONGEST_EXCEL_CELL, clean, read_table
from scanshard.sources.base import Probe
from scanshard.support import storage
from scanshard.support.errors import RejectedInput, ScanshardError, some_of
from scanshard.support.messages import counted, log
from scanshard.support.spool import Spool, Spooled
from scanshard.support.storage.files import Files

_NEARLY_ALL = 0.75
ID_COLUMNS = ("id", "img", "image_id", "slide", "image_file")
_RLE_COLUMNS = ("encoding", "predicted", "pixels", "rle", "EncodedPixels")


def slide_id(path: str) -> str:
    """
    >>> slide_id("train/0486052bb.tiff"), slide_id("a.b.ome.tif")
    ('0486052bb', 'a.b')
    """
    return SLIDE_SUFFIX.sub("", path.rpartition("/")[2])


class SpooledMasks(Mapping[str, Runs]):
    """Masks by slide. They wait in a temporary file, so that only one at a time is in memory."""

    def __init__(self) -> None:
        self._spool = Spool()
        self._runs: dict[str, Spooled] = {}

    def __setitem__(self, id: str, mask: Runs) -> None:
        self._runs[id] = self._spool.put(np.stack([mask.starts, mask.ends]).tobytes())

    def __getitem__(self, id: str) -> Runs:
        return Runs(*np.frombuffer(bytes(self._runs[id]), np.int64).reshape(2, -1))

    def __contains__(self, id: object) -> bool:
        return id in self._runs

    def __iter__(self) -> Iterator[str]:
        return iter(self._runs)

    def __len__(self) -> int:
        return len(self._runs)


def read_masks(path: str, encoding: str | None = None) -> Mapping[str, Runs]:
    """A table of slide ids and RLE: train.csv or a submission."""
    table = read_table(path, (*ID_COLUMNS, *_RLE_COLUMNS), encoding)
    id_at, rle_at = table.require(*ID_COLUMNS), table.require(*_RLE_COLUMNS)
    masks = SpooledMasks()
    for line, cells in table.rows():
        id = slide_id(clean(cells[id_at]))
        try:
            runs = Runs.parse(clean(cells[rle_at]).replace("\xa0", " "))
        except ValueError as error:
            raise ScanshardError(
                f"{path}, line {line}: the RLE of slide {id} is wrong: {error}. Export it again."
            ) from error
        if len(cells[rle_at]) == LONGEST_EXCEL_CELL:
            raise ScanshardError(
                f"{path}, line {line}: Excel has cut the RLE of slide {id} short. Use the original file."
            )
        if not id or (id in masks and masks[id].text() != runs.text()):
            raise ScanshardError(
                f"{path}, line {line}: the id '{id}' is blank or has two masks. Give each slide one row."
            )
        masks[id] = runs
    return masks


def fitting(mask: Runs, id: str, size: tuple[int, int], table: str | None) -> Runs:
    if len(mask) and mask.ends[-1] > math.prod(size):
        raise ScanshardError(
            f"{table}: the RLE of slide {id} reaches pixel {mask.ends[-1]:,}, and the slide has only "
            f"{size[1]} x {size[0]}. Check that the row belongs to this slide at this size."
        )
    return mask


def read_sample_submission(path: str) -> tuple[list[str], list[str]]:
    """Returns the names of the sample submission's two columns, and its ids."""
    table = read_table(path, (*ID_COLUMNS, *_RLE_COLUMNS))
    positions = table.require(*ID_COLUMNS), table.require(*_RLE_COLUMNS)
    return [table.columns[each] for each in positions], [clean(cells[positions[0]]) for _, cells in table.rows()]


def mask_from_outlines(path: str, height: int, width: int) -> tuple[Runs, set[str]]:
    """Returns the mask, and the names of the classes that went into it."""
    every = _outlines(path)
    outlines = [outline for outline in every if not outline.is_child]
    if children := [outline.name or "unnamed" for outline in every if outline.is_child]:
        log.warning(
            "%s has %s inside others (%s). Only the outer ones are drawn: to learn the inner ones, export those alone.",
            *(path, counted(len(children), "object"), some_of(sorted(set(children)))),
        )
    if flat := sum(not outline.rings for outline in outlines):
        log.warning("%s has %s without an area, which the mask leaves out.", path, counted(flat, "shape"))
    if any(outline.rings and (outline.rings[0].min(axis=0) > (width, height)).any() for outline in outlines):
        raise ScanshardError(
            f"{path} has outlines beyond its slide of {width} x {height}. Check that they are in this slide's pixels."
        )
    return _rasterised(path, outlines, height, width), {outline.name for outline in outlines if outline.rings}


def masks_from_images(root: str, sizes: Mapping[str, tuple[int, int]], files: Files, probe: Probe) -> dict[str, Runs]:
    """Reads pictures of masks. `sizes` has the height and the width of each one's slide."""
    found, rejects = probe(read_mask_image, files.only(sizes), files_per_task=1)
    for reject in rejects:
        raise ScanshardError(f"The mask {storage.join(root, reject.path)} cannot be read: {reject.reason}.")
    for path, (height, width) in sizes.items():
        if tuple(found[path]["size"]) != (height, width):
            raise ScanshardError(
                f"The mask {storage.join(root, path)} has {found[path]['size'][1]} x {found[path]['size'][0]} pixels, "
                f"and its slide has {width} x {height}. Export it at full resolution."
            )
    if several := [path for path, mask in found.items() if mask["values"][1:]]:
        log.warning("Every value but 0 counts as mask, and there are several in %s.", some_of(several))
    masks = {path: Runs.parse(own["rle"]) for path, own in found.items()}
    if full := [path for path, runs in masks.items() if runs.area > _NEARLY_ALL * math.prod(sizes[path])]:
        log.warning(
            "Nearly all of %s is on. Every value but 0 counts, so a mask that is black on white must be inverted.",
            some_of(full),
        )
    return masks


def warn_of_classes(classes: Mapping[str, set[str]]) -> None:
    """Warns if the outlines have several classes, since all become one mask. `classes` holds those of each file."""
    first_file = {name: path for path, names in sorted(classes.items(), reverse=True) for name in names}
    if len(first_file) > 1 or any(name.endswith("*") for name in first_file):  # QuPath marks ignored classes so
        log.warning(
            "The outlines have several classes, or one that is meant to be ignored: %s. All of them count as mask. "
            "To keep them apart, use `convert slides`.",
            some_of([f"{name or 'unnamed'} (in {path})" for name, path in sorted(first_file.items())], 8),
        )


def region_from_outlines(path: str | None, region: str, height: int, width: int) -> Runs:
    outlines = _outlines(path) if path else []
    chosen = [outline for outline in outlines if outline.name.casefold() == region.casefold()]
    if not path or not chosen:
        has = ", ".join(sorted({outline.name for outline in outlines})) or "no anatomy file"
        raise RejectedInput(f"it has no region '{region}' (it has {has}); choose another --region")
    return _rasterised(path, chosen, height, width)


def _outlines(path: str) -> list[Outline]:
    try:
        return read_outlines(storage.read_bytes(path))
    except ValueError as error:
        raise ScanshardError(
            f"{path} cannot be read as outlines: {error}. Export it from QuPath as GeoJSON."
        ) from error


def _rasterised(path: str, outlines: Sequence[Outline], height: int, width: int) -> Runs:
    try:
        return rasterise(outlines, height, width)
    except ValueError as error:
        raise ScanshardError(f"{path} cannot be drawn: {error}. Simplify its outlines.") from error
