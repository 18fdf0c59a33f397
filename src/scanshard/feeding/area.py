"""Resizes an image by area in NumPy, to the same numbers as TensorFlow."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]


def resized_by_area(pixels: NDArray[Any], size: Sequence[int]) -> Floats:
    """It adds in float32 and in TensorFlow's order, or a mean near a half would round differently."""
    down, across = (np.float32(old) / np.float32(new) for old, new in zip(pixels.shape, size, strict=False))
    sums = _area_sums(pixels.astype(np.float32, copy=False).swapaxes(0, 1), size[1], across)
    return _area_sums(sums.swapaxes(0, 1), size[0], down) * (np.float32(1) / (down * across))


def _area_sums(values: Floats, size: int, scale: np.float32) -> Floats:
    """Along the first axis, the sum of what each new pixel covers."""
    edges = np.arange(size + 1, dtype=np.float32) * scale
    starts, ends = edges[:-1], edges[1:]
    firsts, values = np.floor(starts), np.ascontiguousarray(values)
    sums = np.zeros((size, *values.shape[1:]), np.float32)
    for step in range(int((np.ceil(ends) - firsts).max())):
        old = firsts + step
        overhangs = old + 1 > ends
        shares = np.where(
            old < starts, np.where(overhangs, scale, old + 1 - starts), np.where(overhangs, ends - old, 1)
        )
        sums += values[np.minimum(old.astype(int), len(values) - 1)] * np.maximum(shares, 0)[:, None, None]
    return sums
