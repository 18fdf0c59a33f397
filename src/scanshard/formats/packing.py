"""The lossless encoding `packed`, which makes integer pixels smaller and quicker to compress.

Each value becomes its difference from the one above it. That is written as signed bytes, which count 1, 256, 65,536
and so on, in arithmetic that wraps around. All the lowest bytes come first, then all the next, so that the high bytes,
which are nearly all zero, lie together.

Differences along the rows as well would save another 7%, but TensorFlow would take twice as long to undo them.
"""

import itertools
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

ROWS_AT_ONCE = 16


class Rescaled(NamedTuple):
    """Fractions that are exactly `values * slope + intercept` in float64, as DICOM stores them."""

    values: NDArray[Any]
    slope: float
    intercept: float


def pack(pixels: NDArray[Any]) -> bytes:
    """Takes integers whose last three axes are height, width and channels.

    >>> list(pack(np.array([[[1], [3]], [[1], [2]]], np.int16)))
    [1, 3, 0, 255, 0, 0, 0, 0]
    """
    values = np.ascontiguousarray(pixels, pixels.dtype.newbyteorder("=")).view(f"u{pixels.itemsize}")
    rest = np.empty_like(values)
    rest[..., 0, :, :] = values[..., 0, :, :]
    np.subtract(values[..., 1:, :, :], values[..., :-1, :, :], out=rest[..., 1:, :, :])
    if values.itemsize == 1:
        return rest.tobytes()
    planes = np.empty((values.itemsize, *values.shape), np.uint8)
    for number, plane in enumerate(planes):
        if number:
            rest += 128  # a byte that counts as negative borrows from the next
            rest >>= 8
        np.copyto(plane, rest, "unsafe")
    return planes.tobytes()


def unpack(content: bytes, dtype: np.dtype[Any], shape: tuple[int, ...]) -> NDArray[Any]:
    *lower, highest = np.frombuffer(content, np.int8).reshape(dtype.itemsize, *shape)
    values = highest.astype(f"i{dtype.itemsize}")
    for plane in reversed(lower):
        values <<= 8
        values += plane
    _sum_down(values)
    return values.view(dtype.newbyteorder("="))


def _sum_down(values: NDArray[Any]) -> None:
    """A running sum down the rows, in place. Adding many rows at a time is several times quicker than `np.cumsum`."""
    for image in values.reshape(-1, values.shape[-3], values.shape[-2] * values.shape[-1]):
        whole = len(image) - len(image) % ROWS_AT_ONCE
        blocks = image[:whole].reshape(-1, ROWS_AT_ONCE, image.shape[1])
        sums = np.ascontiguousarray(blocks.swapaxes(0, 1))
        for above, rows in itertools.pairwise(sums):
            rows += above
        carried = np.cumsum(sums[-1], axis=0, dtype=values.dtype) - sums[-1]
        np.add(sums.swapaxes(0, 1), carried[:, None], out=blocks)
        for row in range(max(whole, 1), len(image)):
            image[row] += image[row - 1]
