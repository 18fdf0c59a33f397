"""Batches that are put together in NumPy, from rows that can be read in any order."""

import itertools
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from scanshard.feeding.batches import untuned

Rows = NDArray[np.int64]


def row_drawer(count: int, size: int, seed: int, weights: NDArray[Any] | None = None) -> Callable[[int], Rows]:
    """Returns the rows of each step's batch. Each pass has every row once, or as often as `weights` say."""

    @lru_cache(maxsize=2)
    def one_pass(number: int) -> Rows:
        random = np.random.default_rng([seed, number])
        return random.permutation(count) if weights is None else random.choice(count, count, p=weights / weights.sum())

    def rows_at(step: int) -> Rows:
        return np.array([one_pass(at // count)[at % count] for at in range(step * size, (step + 1) * size)])

    return rows_at


def numpy_batches(batch_at: Callable[[int], Any], first: int, free_axis: int | None = None) -> tf.data.Dataset:
    """The endless batches from step `first` on. Along `free_axis` of the inputs, their length may vary."""

    def spec(values: NDArray[Any], free: int | None = None) -> tf.TensorSpec:
        return tf.TensorSpec([None if axis == free else side for axis, side in enumerate(values.shape)], values.dtype)

    inputs, target = batch_at(first)
    signature = tf.nest.map_structure(lambda values: spec(values, free_axis), inputs), spec(target)
    stream = tf.data.Dataset.from_generator(lambda: map(batch_at, itertools.count(first)), output_signature=signature)
    return untuned(stream.repeat())  # `repeat` tells Keras that there is no end
