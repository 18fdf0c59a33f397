"""Predicts a volume of any size through overlapping windows of the model's own size."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from scanshard.formats.volumes.grid import Box, within

# From boxes of the volume, which may reach past its edges, to the probability of each class in each.
Predict: TypeAlias = Callable[[Sequence[Box]], Iterator[NDArray[np.float32]]]

_OVERLAP = 0.5
_SPREAD = 1 / 8  # the deviation of the weights, as a share of a window's side


def window_starts(side: int, patch: int) -> list[int]:
    """Evenly spread, and overlapping by at least half. A volume that is too small lies in the middle of one window.

    >>> window_starts(100, 40), window_starts(30, 40)
    ([0, 20, 40, 60], [-5])
    """
    if side <= patch:
        return [(side - patch) // 2]
    return np.linspace(0, side - patch, math.ceil((side - patch) / (patch * _OVERLAP)) + 1).round().astype(int).tolist()


def blended_labels(shape: Sequence[int], patch: Sequence[int], classes: int, predict: Predict) -> NDArray[np.uint8]:
    """The likeliest class of each voxel. A window counts most in its middle, where the model sees most around a voxel.

    Probabilities are held for one layer of windows at a time, so their memory does not grow with the scan's length.
    """
    bells = [np.exp(-(((np.arange(side) - (side - 1) / 2) / (side * _SPREAD)) ** 2) / 2) for side in patch]
    weights = np.einsum("i,j,k->ijk", *bells).astype(np.float32)[..., None]
    layers, *across = map(window_starts, shape, patch)
    labels, sums = np.zeros(shape, np.uint8), np.zeros((patch[0], *shape[1:], classes), np.float32)
    for top, following in zip(layers, [*layers[1:], layers[-1] + patch[0]], strict=True):
        corners = [(top, *corner) for corner in itertools.product(*across)]
        boxes = [tuple(slice(at, at + side) for at, side in zip(corner, patch, strict=True)) for corner in corners]
        for box, found in zip(boxes, predict(boxes), strict=True):
            inside, own = overlap(box[1:], shape[1:])
            sums[(slice(None), *inside)] += (found * weights)[(slice(None), *own)]
        inside, own = overlap((slice(top, following),), shape[:1])  # no later window reaches these slices
        labels[inside] = sums[own].argmax(axis=3)
        step = following - top
        sums[: patch[0] - step] = sums[step:]
        sums[patch[0] - step :] = 0
    return labels


def overlap(box: Box, shape: Sequence[int]) -> tuple[Box, Box]:
    """The part of a box that lies in an array: as the array counts it, and as the box does."""
    inside = tuple(slice(max(own.start, 0), min(own.stop, side)) for own, side in zip(box, shape, strict=True))
    return inside, within(inside, box)
