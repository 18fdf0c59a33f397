"""Blends the probabilities of a slide's overlapping tiles into runs for each class. Areas without tiles are skipped."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from scanshard.formats.runs import Runs, runs_by_value
from scanshard.results.exports.slide_pictures import PredictedSlide
from scanshard.support import limits
from scanshard.support.errors import ScanshardError

ByClass = dict[int, Runs]


def blended(slide: PredictedSlide, threshold: float | None, in_model: NDArray[np.uint8]) -> tuple[ByClass, ByClass]:
    """Returns the predicted mask and the true one. `in_model` has the model's class for each value of the truth."""
    side, (width, height) = slide.tiles[0]["width"], slide.size
    cells = defaultdict(list)
    for tile in slide.tiles:
        spans = (range(tile[name] // side, (tile[name] + side - 1) // side + 1) for name in ("left", "top"))
        for cell in itertools.product(*spans):
            cells[cell].append(tile)
    masks, count = (defaultdict[int, list[Runs]](list), defaultdict[int, list[Runs]](list)), 0
    for (column, row), tiles in cells.items():
        left, top = column * side, row * side
        if left < width and top < height:
            predicted, truth = _cell(slide, tiles, left, top, threshold)
            for parts, labels in zip(masks, (predicted, in_model[truth]), strict=True):
                for index, runs in runs_by_value(labels[: height - top, : width - left], left, top, height):
                    parts[index].append(runs)
                    count += len(runs)
        if count > limits.MAX_RLE_RUNS:
            raise ScanshardError(
                f"The mask predicted for slide {slide.name} has over {limits.MAX_RLE_RUNS:,} runs, which is noise. "
                "Train for longer."
            )
    found, true = ({index: Runs.union(own) for index, own in parts.items()} for parts in masks)
    return found, true


def blending_ramp(side: int) -> NDArray[np.float32]:
    """Returns the weights along one side of a tile. They peak at its centre, where the model sees most context."""
    return np.minimum(np.arange(side) + 1, np.arange(side, 0, -1)).astype(np.float32)


def _cell(
    slide: PredictedSlide, tiles: Sequence[dict[str, Any]], left: int, top: int, threshold: float | None
) -> tuple[NDArray[np.uint8], NDArray[np.uint8]]:
    """Returns the predicted and the true classes in one tile-sized square, from all the tiles that overlap it."""
    side, maps = tiles[0]["width"], list(map(slide.read, tiles))
    ramp = blending_ramp(side)
    total, truth = np.zeros((len(maps[0].predicted), side, side), np.float32), np.zeros((side, side), np.uint8)
    for tile, own in zip(tiles, maps, strict=True):
        shifts = tile["top"] - top, tile["left"] - left
        rows, columns = (slice(max(-shift, 0), side - max(shift, 0)) for shift in shifts)
        place = tuple(slice(max(shift, 0), side + min(shift, 0)) for shift in shifts)
        total[(slice(None), *place)] += own.predicted[:, rows, columns] * np.outer(ramp[rows], ramp[columns])
        if own.truth is not None:
            truth[place] = own.truth[rows, columns]
    labels, most = np.ones((side, side), np.uint8), total[1]
    for index in range(2, len(total)):
        labels[total[index] > most] = index
        most = np.maximum(most, total[index])
    return labels * (most > (total[0] if threshold is None else threshold * total.sum(axis=0))), truth
