"""Shuffles many shards in rounds of a few, so that a resumed run passes over whole rounds without reading them."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from scanshard.feeding.reading import OPEN_SHARDS

Round = Callable[[tf.Tensor, tf.Tensor], tf.data.Dataset]  # from the shards' numbers and a seed to an endless stream


def in_rounds(examples: Sequence[float], read: Round, seed: tf.Tensor, start: Any, stop: int) -> tf.data.Dataset:
    """Examples `start` to `stop` of an endless stream. `examples` says how many each shard gives in one pass."""
    rounds = math.ceil(len(examples) / OPEN_SHARDS)

    def planned(begin: tf.Tensor, number: tf.Tensor) -> tuple[tf.Tensor, tuple[tf.Tensor, ...]]:
        order = tf.argsort(tf.random.stateless_uniform([len(examples)], tf.stack([seed, number // rounds])))
        shards = order[tf.cast(number % rounds, tf.int32) :: rounds]
        count = tf.cast(tf.round(tf.reduce_sum(tf.gather(tf.constant(examples, tf.float64), shards))), tf.int64)
        return begin + count, (number, shards, begin, begin + count)

    def wanted(number: tf.Tensor, shards: tf.Tensor, begin: tf.Tensor, end: tf.Tensor) -> tf.data.Dataset:
        stream = read(shards, seed * 1009 + number)
        return stream.take(tf.minimum(end, stop) - begin).skip(tf.maximum(start - begin, 0))

    plan = tf.data.Dataset.counter().scan(tf.constant(0, tf.int64), planned)
    plan = plan.take_while(lambda number, shards, begin, end: begin < stop)
    plan = plan.filter(lambda number, shards, begin, end: end > start)
    # A parallel interleave opens the next rounds early, so the device does not wait while their buffers fill.
    return plan.interleave(wanted, cycle_length=1, num_parallel_calls=1, deterministic=True)
