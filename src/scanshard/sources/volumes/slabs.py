"""Reads a part of a case, and turns it into slabs on the stored grid."""

import json
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from scanshard.fields.image import require_measured
from scanshard.fields.label_map import COVERED, LabelMap
from scanshard.fields.volume import Volume
from scanshard.formats.dicom_frames import read_frames
from scanshard.formats.dicom_header import open_dicom
from scanshard.formats.volumes.files import VolumeFile, open_volume
from scanshard.formats.volumes.grid import Box, Grid, spanning, within
from scanshard.formats.volumes.planes import tile_of
from scanshard.formats.volumes.resampling import needed_box, resample_image, resample_labels
from scanshard.sources.base import Item, Record
from scanshard.sources.volumes.mask_files import painted
from scanshard.support import storage
from scanshard.support.errors import RejectedInput
from scanshard.support.threads import map_ahead

_SLAB_VALUES = 2**22
_LEAST_WHOLE_RANGE = 255  # over fewer values, floats that happen to be whole would be coarse if they were rounded


def slab_depth(source: Grid, stored: Grid, channels: int) -> int:
    """Returns how many slices a record holds. This limits both the record and the part of the source that it needs."""
    values = max(math.prod(source.shape), math.prod(stored.shape)) * channels
    return max(_SLAB_VALUES * stored.shape[0] // values, 1)


@dataclass(frozen=True)
class _Part:
    """A box of one volume, in memory. Its last three axes are the grid's."""

    values: NDArray[Any]
    box: Box
    grid: Grid

    def around(self, slab: Grid) -> tuple[NDArray[Any], Grid]:
        """Returns just the values that a slab needs, so that it is the same however the case was cut into parts."""
        box = needed_box(self.grid, slab)
        slices, rows, columns = within(box, self.box)
        return self.values[..., slices, rows, columns], self.grid.crop(box)


def slab_records(root: str, item: Item) -> Iterator[Record]:
    details = item.details
    recipes = [json.loads(str(each)) for each in details["scans"]]
    source, stored, depth = Grid.of(*recipes[0]["grid"]), Grid.of(*details["grid"]), details["depth"]
    start, stop = details["slices"]
    slabs = {first: stored.slab(first, first + depth) for first in range(start, stop, depth)}
    images = [_read_scan(root, recipe, list(slabs.values())) for recipe in recipes]
    shares = {first: _share_of(source, stored, first, depth) for first in slabs}
    truth, covered, target = None, [], LabelMap(names=details["classes"])
    if details["drawings"] is not None:
        box = spanning([*shares.values(), *(needed_box(source, slab) for slab in slabs.values())])
        shown, *covered = painted(root, details["drawings"], source, box)
        truth = _Part(shown, box, source)
    for first, slab in slabs.items():
        channels = [
            _resampled(values, grid, slab, recipe["whole"])
            for recipe, (own, grid) in zip(recipes, (image.around(slab) for image in images), strict=True)
            for values in own
        ]
        values = np.stack(channels, axis=3) if channels[1:] else np.ascontiguousarray(channels[0])[..., None]
        mask = np.ascontiguousarray(resample_labels(*truth.around(slab), slab)) if truth else None
        id = f"{details['id']}@{first}" if first else details["id"]
        record = Record(id, *Volume.encode(values, mask, details["id"], first, stored, source))
        features, columns = target.encode(mask) if target.names else ({}, {})
        if truth:
            corner, share = [own.start for own in shares[first]], within(shares[first], truth.box)
            if not stored.has_the_voxels_of(source):
                features |= target.encode_source(truth.values[share], corner)
            if any(layer[share].any() for layer in covered):
                features |= target.encode_source(np.stack([layer[share] for layer in covered]), [0, *corner], COVERED)
        record.features |= features
        record.columns |= columns | details["columns"]
        if not first and "slices" in recipes[0]:  # a DICOM SEG must refer to them
            record.columns["source_files"] = [path for path, *_ in recipes[0]["files"]]
            record.columns["source_frames"] = [frame for _, frame, _ in recipes[0]["slices"]]
        if not first and recipes[0].get("forms"):
            record.columns["source_forms"] = recipes[0]["forms"]
        yield record


def _share_of(source: Grid, stored: Grid, first: int, depth: int) -> Box:
    """The part of the source's own mask that a slab keeps. A case's slabs divide all of it among them."""
    axis = source.upright_axes()[0]
    length = source.shape[axis]
    start, stop = (min(each * length // stored.shape[0], length) for each in (first, first + depth))
    own = slice(start, stop) if source.steps[axis] @ stored.steps[0] > 0 else slice(length - stop, length - start)
    return tuple(own if at == axis else whole for at, whole in enumerate(source.whole))


def _resampled(values: NDArray[Any], grid: Grid, slab: Grid, is_whole: bool) -> NDArray[Any]:
    """Resamples one channel. Whole numbers stay whole, which halves their bytes. NaN and infinities become 0."""
    low, high = float(values.min()), float(values.max())
    if not math.isfinite(low + high):
        return _resampled(np.nan_to_num(values, nan=0, posinf=0, neginf=0), grid, slab, is_whole)
    if not is_whole and high - low > _LEAST_WHOLE_RANGE:
        is_whole = all(np.array_equal(part, np.rint(part)) for part in (values[len(values) // 2], values))
    dtype = np.uint8 if values.dtype == np.uint8 else np.int16 if -(2**15) <= low <= high < 2**15 else np.int32
    found = resample_image(values, grid, slab)
    if not is_whole or max(-low, high) >= 2**31:
        return found.astype(np.float32, copy=False)
    if found.dtype.kind == "f":
        return np.rint(found, out=np.empty(found.shape, dtype), casting="unsafe")
    return found.astype(dtype, copy=False)


def _read_scan(root: str, recipe: Mapping[str, Any], slabs: Sequence[Grid]) -> _Part:
    grid = Grid.of(*recipe["grid"])
    box = spanning([needed_box(grid, slab) for slab in slabs])
    if "slices" in recipe:
        require_measured(values := _read_series(root, recipe, grid, box))
        return _Part(values[None], box, grid)
    file = open_volume(storage.join(root, recipe["files"][0][0]))
    if file.grid.as_plain() != recipe["grid"]:
        raise RejectedInput("it changed during the conversion; run the command again")
    for channel, own in enumerate(values := file.read(box)):
        if own.dtype.kind == "f" and (np.isfinite(own).any() or not _has_numbers(file, channel)):
            require_measured(own)
    return _Part(values, box, grid)


def _has_numbers(file: VolumeFile, channel: int) -> bool:
    """One part of a case may hold nothing but the NaN that pads it."""
    blocks = (
        block[channel - own.start]
        for own, _, block in file.blocks(file.grid.whole[0])
        if own.start <= channel < own.stop
    )
    return any(np.isfinite(file.rescaled(block)).any() for block in blocks)


def _read_series(root: str, recipe: Mapping[str, Any], grid: Grid, box: Box) -> NDArray[Any]:
    wanted: dict[str, dict[int, list[tuple[int, int]]]] = defaultdict(lambda: defaultdict(list))
    for at, (path, frame, tile) in enumerate(recipe["slices"][box[0]]):
        wanted[path][frame].append((at, tile))

    def planes(path: str) -> list[tuple[int, NDArray[Any]]]:
        try:
            frames = zip(range(max(wanted[path]) + 1), read_frames(open_dicom(storage.join(root, path))), strict=False)
            return [
                (at, tile_of(frame.pixels[..., 0], tile, *grid.shape[1:])[box[1:]])
                for number, frame in frames
                for at, tile in wanted[path].get(number, ())
            ]
        except RejectedInput as error:
            raise RejectedInput(f"in {path}, {error}") from error

    found: NDArray[Any] = np.empty(grid.crop(box).shape, np.int16 if recipe["whole"] else np.float32)
    for own in map_ahead(planes, list(wanted), storage.requests_ahead(root)):
        for at, pixels in own:
            if not np.can_cast(pixels.dtype, found.dtype) and found.dtype == np.int16 and np.abs(pixels).max() >= 2**15:
                found = found.astype(np.int32)
            found[at] = pixels
    if recipe["factor"] != 1:
        found *= np.float32(recipe["factor"])
    return found
