"""Reads boxes of a slide at any scale, from the nearest finer level, decoding only what lies under them."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from scanshard.formats.slides.pyramid import Box, Level, Pyramid, Scale

SAME_SCALE = 0.005  # a share so small that resampling would only blur

_CELL_SIDE = 240  # at least, in the level's pixels
_READ_VALUES = 2**25
_LARGEST_ODD_STEP = 8
_REACH = 2  # of bicubic interpolation, in new pixels


def scaled_size(width: int, height: int, scale: Sequence[float]) -> tuple[int, int]:
    return max(round(width / scale[0]), 1), max(round(height / scale[1]), 1)


def by_channel(pixels: NDArray[Any], change: Callable[[Image.Image], Image.Image]) -> NDArray[Any]:
    """Applies a Pillow operation to pixels of any type. Anything but 8-bit RGB is changed one channel at a time."""
    if pixels.dtype == np.uint8 and pixels.shape[2] == 3:
        return np.asarray(change(Image.fromarray(pixels)))
    planes = np.moveaxis(pixels if pixels.dtype == np.uint8 else pixels.astype(np.float32), 2, 0)
    found = np.stack([np.asarray(change(Image.fromarray(plane))) for plane in planes], axis=2)
    if found.dtype != pixels.dtype and pixels.dtype.kind in "iu":
        found = np.rint(found, dtype=np.float64).clip(np.iinfo(pixels.dtype).min, np.iinfo(pixels.dtype).max)
    return found.astype(pixels.dtype, copy=False)


def level_and_step(factors: Sequence[float], scale: Sequence[float]) -> tuple[int, int]:
    """The smallest level that is fine enough, and how many of its pixels are averaged before any interpolation.

    >>> level_and_step([1, 4, 16], (2.2, 2.2)), level_and_step([1, 4, 16], (12, 12)), level_and_step([1], (0.5, 0.5))
    ((0, 2), (1, 3), (0, 1))
    """
    finest = min(scale) * (1 + 1e-9)
    factor = max((each for each in factors if each <= finest), default=factors[0])
    step = max(int(finest / factor), 1)
    is_exact = step <= _LARGEST_ODD_STEP and math.isclose(step * factor, finest, rel_tol=1e-6)
    return list(factors).index(factor), step if is_exact else 2 ** (step.bit_length() - 1)


class Sampler:
    """Reads boxes of a slide at one scale.

    `scale` is how many full-resolution pixels make one new pixel. Past the slide's edge, pixels have the value `fill`.
    """

    def __init__(self, pyramid: Pyramid, scale: Scale, fill: float) -> None:
        number, self._step = level_and_step([level.factor for level in pyramid.levels], scale)
        self._level: Level = pyramid.levels[number]
        self._pyramid, self._fill = pyramid, fill
        self.width, self.height = scaled_size(pyramid.width, pyramid.height, scale)
        self._ratios = [side / (self._level.factor * self._step) for side in scale]
        self._is_exact = all(math.isclose(ratio, 1, rel_tol=1e-9) for ratio in self._ratios)
        # The level is averaged and kept in cells. Each is a whole number of its stored pieces.
        sides = [math.lcm(side, self._step) for side in reversed(self._level.segment)]
        self._cell = [side * math.ceil(_CELL_SIDE / side) // self._step for side in sides]
        self._extent = [-(-side // self._step) for side in (self._level.width, self._level.height)]
        self._cells: dict[tuple[int, int], NDArray[Any]] = {}

    def row(self, boxes: Sequence[Box]) -> Iterator[NDArray[Any]]:
        """Yields boxes that lie side by side.

        Each piece is decoded once if the rows are asked for from the top down.
        """
        sources = [self._source(box) for box in boxes]
        wanted = {cell for source in sources for cell in self._cells_under(self._inside(source))}
        first_row = min((row for row, _ in wanted), default=0)
        self._cells = {cell: pixels for cell, pixels in self._cells.items() if cell[0] >= first_row}
        self._load(sorted(wanted - self._cells.keys()))
        return map(self._resampled, boxes, sources)

    def whole(self) -> NDArray[Any]:
        bands = [(0, top, self.width, min(top + _CELL_SIDE, self.height)) for top in range(0, self.height, _CELL_SIDE)]
        return np.concatenate([next(self.row([band])) for band in bands])

    def jpeg(self, box: Box) -> bytes | None:
        is_own = self._is_exact and self._step == 1 and box == self._inside(box)
        return self._level.jpeg(box) if is_own else None

    def _shown(self, box: Box) -> Box:
        return box[0], box[1], min(box[2], self.width), min(box[3], self.height)

    def _source(self, box: Box) -> Box:
        """The averaged pixels that a box is made from. They may reach a little past the level."""
        if self._is_exact:
            return self._shown(box)
        margins = [math.ceil(_REACH * max(ratio, 1)) + 1 for ratio in self._ratios]
        left, top, right, bottom = (
            edge * ratio for edge, ratio in zip(self._shown(box), self._ratios * 2, strict=True)
        )
        return int(left) - margins[0], int(top) - margins[1], int(right) + margins[0], int(bottom) + margins[1]

    def _inside(self, box: Box) -> Box:
        width, height = self._extent
        left, top = min(max(box[0], 0), width - 1), min(max(box[1], 0), height - 1)
        return left, top, max(min(box[2], width), left + 1), max(min(box[3], height), top + 1)

    def _cells_under(self, box: Box) -> Iterator[tuple[int, int]]:
        wide, tall = self._cell
        return itertools.product(range(box[1] // tall, -(-box[3] // tall)), range(box[0] // wide, -(-box[2] // wide)))

    def _load(self, cells: Sequence[tuple[int, int]]) -> None:
        """Neighbouring cells are read together, which a bucket answers in one request."""
        (wide, tall), step, level = self._cell, self._step, self._level
        most = max(_READ_VALUES // (wide * tall * step**2 * self._pyramid.channels), 1)
        for (row, _), members in itertools.groupby(enumerate(cells), lambda each: (each[1][0], each[1][1] - each[0])):
            columns = [column for _, (_, column) in members]
            for run in (columns[start : start + most] for start in range(0, len(columns), most)):
                right, bottom = (
                    min((run[-1] + 1) * wide * step, level.width),
                    min((row + 1) * tall * step, level.height),
                )
                pixels = level.read((run[0] * wide * step, row * tall * step, right, bottom), self._fill)
                if pixels.dtype.kind == "f":
                    pixels = np.nan_to_num(pixels, posinf=0, neginf=0)
                pixels = by_channel(pixels, lambda image: image.reduce(step)) if step > 1 else pixels
                self._cells |= {(row, column): pixels[:, at * wide : (at + 1) * wide] for at, column in enumerate(run)}

    def _gathered(self, source: Box) -> NDArray[Any]:
        """Past the level's edge, its last pixel is repeated."""
        (left, top, right, bottom), (wide, tall) = self._inside(source), self._cell
        found = np.empty((bottom - top, right - left, self._pyramid.channels), self._pyramid.dtype)
        for row, column in self._cells_under((left, top, right, bottom)):
            y, x = row * tall, column * wide
            piece = self._cells[row, column][max(top - y, 0) : bottom - y, max(left - x, 0) : right - x]
            found[max(y - top, 0) :, max(x - left, 0) :][: len(piece), : piece.shape[1]] = piece
        if source == (left, top, right, bottom):
            return found
        rows = (np.arange(source[1], source[3]) - top).clip(0, len(found) - 1)
        return found[rows][:, (np.arange(source[0], source[2]) - left).clip(0, found.shape[1] - 1)]

    def _resampled(self, box: Box, source: Box) -> NDArray[Any]:
        pixels, shown = self._gathered(source), self._shown(box)
        size = shown[2] - shown[0], shown[3] - shown[1]
        if not self._is_exact:
            left, top, right, bottom = (shown[at] * self._ratios[at % 2] - source[at % 2] for at in range(4))
            pixels = by_channel(
                pixels, lambda image: image.resize(size, Image.Resampling.BICUBIC, (left, top, right, bottom))
            )
        missing = (0, box[3] - shown[3]), (0, box[2] - shown[2]), (0, 0)
        return pixels if shown == box else np.pad(pixels, missing, constant_values=self._fill)
