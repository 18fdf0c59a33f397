"""Batches that are put together in NumPy, from rows that can be read in any order."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from scanshard.feeding.batches import untuned

RowNumbers = NDArray[np.int64]


def row_drawer(count: int, size: int, seed: int, weights: NDArray[Any] | None = None) -> Callable[[int], RowNumbers]:
    """Returns a function from a step to the rows of its batch.

    Each pass holds every row once, or draws the rows in proportion to `weights`.
    """

    @lru_cache(maxsize=2)
    def one_pass(number: int) -> RowNumbers:
        random = np.random.default_rng([seed, number])
        return random.permutation(count) if weights is None else random.choice(count, count, p=weights / weights.sum())

    def rows_at(step: int) -> RowNumbers:
        return np.array([one_pass(at // count)[at % count] for at in range(step * size, (step + 1) * size)])

    return rows_at


def numpy_batches(batch_at: Callable[[int], Any], first: int, free_axis: int | None = None) -> tf.data.Dataset:
    """The endless batches from step `first` on. Along `free_axis` of the inputs, their length may vary."""

    example = batch_at(first)
    parts = tf.nest.flatten(example)

    # `from_generator` would complain on the console whenever Python freed it before its iterator.
    def batch(step: tf.Tensor) -> Any:
        types = [tf.as_dtype(each.dtype) for each in parts]
        found = tf.numpy_function(lambda at: tf.nest.flatten(batch_at(int(at))), [step], types)
        for tensor, own in zip(found, parts, strict=True):
            is_input = own is not parts[-1]
            tensor.set_shape([None if is_input and axis == free_axis else side for axis, side in enumerate(own.shape)])
        return tf.nest.pack_sequence_as(example, found)

    return untuned(tf.data.Dataset.counter(first).map(batch))
