"""The lossless encoding `packed`, which makes integer pixels smaller and quicker to compress.

Each value becomes its difference from the one above, and then from the one to its left, plus `BIAS`. The arithmetic
wraps around. All the lowest bytes come first, then all the next, so the nearly constant high bytes lie together.
"""

from typing import Any, NamedTuple

import imagecodecs
import numpy as np
from numpy.typing import NDArray

BIAS = 128  # keeps the high byte at zero for small differences of either sign
ROWS_AT_ONCE = 16


class Rescaled(NamedTuple):
    """Fractions that are exactly `values * slope + intercept` in float64, as DICOM stores them."""

    values: NDArray[Any]
    slope: float
    intercept: float


def pack(pixels: NDArray[Any]) -> bytes:
    """Takes integers whose last three axes are height, width and channels.

    >>> list(pack(np.array([[[1], [3]], [[1], [2]]], np.int16)))
    [129, 130, 128, 127, 0, 0, 0, 0]
    """
    values = np.ascontiguousarray(pixels, pixels.dtype.newbyteorder("=")).view(f"u{pixels.itemsize}")
    down, both = np.empty_like(values), np.empty_like(values)
    down[..., 0, :, :] = values[..., 0, :, :]
    np.subtract(values[..., 1:, :, :], values[..., :-1, :, :], out=down[..., 1:, :, :])
    # One pass over the flat array is quicker than one for each row. It gets only the first column wrong.
    channels, flat = values.shape[-1], down.reshape(-1)
    np.subtract(flat[channels:], flat[:-channels], out=both.reshape(-1)[channels:])
    both[..., 0, :] = down[..., 0, :]
    both += BIAS
    if values.itemsize == 1:
        return both.tobytes()
    planes = np.empty((values.itemsize, *values.shape), np.uint8)
    for number, plane in enumerate(planes):
        np.copyto(plane, np.right_shift(both, 8 * number, out=down) if number else both, "unsafe")
    return planes.tobytes()


def unpack(content: bytes, dtype: np.dtype[Any], shape: tuple[int, ...]) -> NDArray[Any]:
    *lower, highest = np.frombuffer(content, np.uint8).reshape(dtype.itemsize, *shape)
    values = highest.astype(f"u{dtype.itemsize}")
    for plane in reversed(lower):
        values <<= 8
        values |= plane
    values -= BIAS
    _sum_down(values)
    imagecodecs.delta_decode(values, axis=values.ndim - 2, out=values)
    return values.view(dtype.newbyteorder("="))


def _sum_down(values: NDArray[Any]) -> None:
    """A running sum down the rows, in place. Adding many rows at a time is several times quicker than `np.cumsum`."""
    rows = np.moveaxis(values, -3, 0)
    for step in range(1, ROWS_AT_ONCE):
        later = rows[step::ROWS_AT_ONCE]
        later += rows[step - 1 :: ROWS_AT_ONCE][: len(later)]
    for start in range(ROWS_AT_ONCE, len(rows), ROWS_AT_ONCE):
        rows[start : start + ROWS_AT_ONCE] += rows[start - 1]
