"""Resizing images."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image


def resize_area(image: NDArray[Any], height: int, width: int) -> NDArray[Any]:
    """Give each new pixel the mean of the area that it covers. Integer types are kept, by rounding.

    >>> resize_area(np.array([[0, 30, 60]], np.int16), 1, 2).tolist()
    [[10, 50]]
    """
    if image.shape[:2] == (height, width):
        return image
    means = _average(_average(image, height, axis=0), width, axis=1)
    return means.astype(np.float32) if image.dtype.kind == "f" else np.rint(means).astype(image.dtype)


def _average(values: NDArray[Any], size: int, axis: int) -> NDArray[np.float64]:
    values = np.moveaxis(values, axis, 0)
    length = len(values)
    if length % size == 0:
        means = values.reshape(size, length // size, *values.shape[1:]).mean(axis=1, dtype=np.float64)
    else:
        # In units of 1/size of an old pixel every edge is a whole number, so the weights are exact.
        starts = np.arange(size) * length
        means = np.zeros((size, *values.shape[1:]))
        for step in range(length // size + 2):
            old = starts // size + step
            overlap = np.minimum((old + 1) * size, starts + length) - np.maximum(old * size, starts)
            covered = overlap > 0
            weights = (overlap[covered] / length).reshape(-1, *[1] * (values.ndim - 1))
            means[covered] += values[old[covered]] * weights
    return np.moveaxis(means, 0, axis)


def resize_labels(labels: NDArray[Any], height: int, width: int) -> NDArray[Any]:
    """Each new pixel takes the label under its centre, since a mean of two labels would be a third."""
    if labels.shape[:2] == (height, width):
        return labels
    rows = (2 * np.arange(height) + 1) * len(labels) // (2 * height)
    return labels[rows][:, (2 * np.arange(width) + 1) * labels.shape[1] // (2 * width)]


def resize_smoothly(plane: NDArray[Any], height: int, width: int) -> NDArray[Any]:
    """Bilinear interpolation of one plane of probabilities, for when blocks would show."""
    if plane.shape == (height, width):
        return plane
    return np.asarray(Image.fromarray(plane.astype(np.float32)).resize((width, height), Image.Resampling.BILINEAR))
