"""Paints a case's label images, contours and segments into one mask on the image's own grid."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from scanshard.formats.volumes import rtstruct, seg
from scanshard.formats.volumes.files import open_volume
from scanshard.formats.volumes.grid import Box, Grid, filled_box
from scanshard.formats.volumes.resampling import needed_box, resample_labels
from scanshard.sources.volumes.probing import read_object
from scanshard.support import storage
from scanshard.support.errors import MissingFileError, RejectedInput, rejecting

Ranks = Mapping[Any, int]  # of a file's structures, by their keys in it

_VALUES = 2**16


def painted(root: str, drawings: Sequence[Mapping[str, Any]], image: Grid, box: Box) -> NDArray[np.uint8]:
    """Paints a box of the mask.

    Each drawing lists the key, class and size of its structures. Where structures overlap, the smaller one shows.
    """
    by_size = sorted({(-size, index) for drawing in drawings for _, index, size in drawing["structures"]})
    rank_of = {own: rank for rank, own in enumerate(by_size, start=1)}
    found = np.zeros(image.crop(box).shape, np.min_scalar_type(len(by_size)))
    for drawing in (drawing for drawing in drawings if drawing["structures"]):
        ranks = {str(key): rank_of[-size, index] for key, index, size in drawing["structures"]}
        path = drawing["file"][0]
        try:
            with rejecting("it cannot be read"):
                _PAINTERS[drawing["form"]](found, storage.join(root, path), ranks, image, box, drawing["by_index"])
        except (RejectedInput, MissingFileError) as error:
            raise RejectedInput(f"its mask {path} cannot be used: {error}") from error
    classes = np.array([0, *(index for _, index in by_size)], np.uint8)
    if filled := filled_box(found):
        for plane in found[filled]:
            plane[:] = classes.take(plane)
    return found.astype(np.uint8, copy=False)


def _lay_over(found: NDArray[Any], values: NDArray[Any], table: NDArray[Any], grid: Grid, target: Grid) -> None:
    ranks = np.zeros(values.shape, found.dtype)
    if filled := filled_box(values):
        for plane, own in zip(ranks[filled], values[filled], strict=True):
            plane[:] = table.take((np.rint(own) if own.dtype.kind == "f" else own).astype(np.intp))
        np.maximum(found, resample_labels(ranks, grid, target, clamp=False), out=found)


def _label_image(found: NDArray[Any], path: str, ranks: Ranks, image: Grid, box: Box, by_index: bool) -> None:
    file = open_volume(path)
    grid, target = image if by_index else file.grid, image.crop(box)
    own = needed_box(grid, target)
    for layer, values in enumerate(file.read(own)):
        table = np.zeros(_VALUES, found.dtype)
        for key, rank in ranks.items():
            its_layer, value = map(int, key.split("/"))
            table[value] = rank if its_layer == layer else table[value]
        _lay_over(found, values, table, grid.crop(own), target)


def _contours(found: NDArray[Any], path: str, ranks: Ranks, image: Grid, box: Box, by_index: bool) -> None:
    for region in rtstruct.regions_of(read_object(path)):
        for number, inside in rtstruct.filled_slices(region, image, box) if str(region.number) in ranks else ():
            np.maximum(found[number], found.dtype.type(ranks[str(region.number)]), out=found[number], where=inside)


def _segments(found: NDArray[Any], path: str, ranks: Ranks, image: Grid, box: Box, by_index: bool) -> None:
    dataset, target = read_object(path), image.crop(box)
    (grid, slices), table = seg.grid_of(dataset, image), np.zeros(_VALUES, found.dtype)
    table[list(map(int, ranks))] = list(ranks.values())
    own = needed_box(grid, target)
    values = np.zeros(grid.crop(own).shape, found.dtype)
    for number, labels in zip(slices, seg.labelled_frames(dataset), strict=True):
        if own[0].start <= number < own[0].stop:
            plane = values[number - own[0].start]
            np.maximum(plane, table.take(labels[own[1:]]), out=plane)
    np.maximum(found, resample_labels(values, grid.crop(own), target, clamp=False), out=found)


_PAINTERS = {"label image": _label_image, "RTSTRUCT": _contours, "SEG": _segments}
