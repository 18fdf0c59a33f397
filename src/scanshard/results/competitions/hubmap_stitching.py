"""From tiles' probabilities to a whole slide's runs, one band of columns at a time.

Bands are vertical because RLE runs down columns, so the runs come out in order.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from scanshard.formats.runs import Runs
from scanshard.prediction.blending import blended, box_at, ramp

_PIXELS_AT_ONCE = 2**22
_HALF = 127.5  # probabilities are stored in 256 steps


@dataclass(frozen=True)
class Tile:
    """Where a predicted tile lies, and how to fetch its probabilities."""

    x: int  # in downscaled pixels
    y: int
    read: Callable[[], NDArray[np.uint8]]


def stitch(
    tiles: Sequence[Tile], side: int, downscale: int, height: int, width: int, check: Callable[[int], None]
) -> Runs:
    """The full-resolution mask of probability over a half, which is empty where there is no tile.

    `check` is told the count of runs as it grows.
    """
    small_height, small_width = -(-height // downscale), -(-width // downscale)
    columns = _blended_columns(tiles, side, small_height, small_width, max(_PIXELS_AT_ONCE // (height * downscale), 1))
    parts, count = [], 0
    for first, values in _enlarged(columns, downscale, height, width):
        parts.append(Runs.of_columns(values > _HALF, first * height))
        count += len(parts[-1])
        check(count)
    return Runs.union(parts)


def _blended_columns(tiles: Sequence[Tile], side: int, height: int, width: int, at_once: int) -> Iterator[NDArray[Any]]:
    """Every column in order, laid out width x height, in bands of `at_once`."""
    tiles, done = sorted(tiles, key=lambda tile: (tile.x, tile.y)), 0
    boxes, planes = [box_at((tile.x, tile.y), (side, side)) for tile in tiles], (tile.read().T[None] for tile in tiles)

    def empty(start: int, stop: int) -> Iterator[NDArray[Any]]:
        return (np.zeros((min(at_once, stop - x), height), np.float32) for x in range(start, stop, at_once))

    for (columns, _), sums, weights in blended(boxes, planes, ramp(side), (width, height), (at_once, height)):
        yield from empty(done, columns.start)
        yield sums[0] / np.maximum(weights, 1)
        done = columns.stop
    yield from empty(done, width)


def _enlarged(
    columns: Iterator[NDArray[Any]], scale: int, height: int, width: int
) -> Iterator[tuple[int, NDArray[Any]]]:
    """Bilinear enlargement of a stream of columns; each piece comes with its first column's number."""
    first, current = 0, next(columns)
    before = current[:1]
    for following in itertools.chain(columns, [None]):
        if scale == 1:
            yield first, current
        else:
            framed = np.concatenate([before, current, (current[-1:] if following is None else following[:1])])
            if framed.max() > _HALF:
                framed = np.pad(framed, ((0, 0), (1, 1)), "edge")
                yield first, _interpolated(_interpolated(framed.T, scale).T, scale)[: width - first, :height]
        first, before = first + len(current) * scale, current[-1:]
        current = current if following is None else following


def _interpolated(framed: NDArray[Any], scale: int) -> NDArray[Any]:
    """Enlarges the first axis, whose two ends are only there as neighbours."""
    middle = framed[1:-1]
    enlarged = np.empty((len(middle), scale, *middle.shape[1:]), np.float32)
    for phase in range(scale):
        offset = (phase + 0.5) / scale - 0.5
        enlarged[:, phase] = middle + abs(offset) * ((framed[2:] if offset > 0 else framed[:-2]) - middle)
    return enlarged.reshape(-1, *middle.shape[1:])
