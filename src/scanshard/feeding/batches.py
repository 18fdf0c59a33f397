"""Streams of decoded records in `tf.data`, in order or shuffled for training."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import tensorflow as tf

from scanshard.feeding import reading
from scanshard.feeding.decoding import Tensors, class_of
from scanshard.feeding.preprocessing import Preprocessing
from scanshard.feeding.stored import Stored
from scanshard.feeding.targets import target_adapter
from scanshard.shards.dataset import Dataset
from scanshard.shards.manifest import Shard

_MEMORY_BYTES = 2**30  # for a shuffle buffer, or for keeping a small split decoded
_LARGEST_BUFFER = 50_000
_OPEN_ROUNDS = 3  # each has a buffer
_EXPANSION = 3  # roughly, of a record when it is inflated


@dataclass
class Feed:
    """Some shards of a dataset, as one host reads them."""

    dataset: Dataset
    shards: Sequence[Shard]
    preprocessing: Preprocessing
    stored: Stored
    may_keep: bool = True  # in memory, if they are few
    share: tuple[int, int] = (0, 1)  # this host's number and the count of hosts, if they all read these same shards

    def __post_init__(self) -> None:
        self._reader = reading.ShardReader(self.dataset, self.shards)

    @property
    def records(self) -> int:
        return len(range(self.share[0], sum(shard.records for shard in self.shards), self.share[1]))

    def decode(self, record: tf.Tensor) -> Tensors:
        return self.preprocessing.tensors(record, self.stored)

    def in_order(self) -> tf.data.Dataset:
        return self._decoded_once if self._is_small else self._decoded()

    def shuffled(self, seed: tf.Tensor, copies: Sequence[float] | None, start: Any, stop: int) -> tf.data.Dataset:
        """Examples `start` to `stop` of an endless shuffled stream, with class k drawn `copies[k]` times as often."""
        record_bytes = _EXPANSION * sum(shard.bytes for shard in self.shards) / self.share[1] / self.records
        buffer = self.records if self._is_small else int(min(_MEMORY_BYTES / record_bytes + 1, _LARGEST_BUFFER))

        def one_pass(number: tf.Tensor) -> tf.data.Dataset:
            pass_seed = seed * 1009 + number
            stream = self._decoded_once if self._is_small else self._records(pass_seed)
            if copies:
                stream = _resampled(stream, copies, pass_seed, self.stored)
            return reading.shuffle(stream, buffer, pass_seed)

        def one_round(numbers: tf.Tensor, round_seed: tf.Tensor) -> tf.data.Dataset:
            stream = self._reader.records_in(tf.data.Dataset.from_tensor_slices(numbers))
            stream = _resampled(stream, copies, round_seed, self.stored) if copies else stream
            stream = reading.shuffle(stream, max(buffer // _OPEN_ROUNDS, 1), round_seed)
            # Resampling may fall a little short of the round's count, and then it starts again. TensorFlow would
            # fuse `repeat` with the shuffle, which then reads a whole buffer past the round's end for nothing.
            return tf.data.Dataset.counter().flat_map(lambda _: stream)

        if self._is_small or self.share[1] > 1 or len(self.shards) <= reading.OPEN_SHARDS:
            stream = tf.data.Dataset.counter().flat_map(one_pass).take(stop).skip(start)
        else:
            stream = reading.in_rounds(self._examples_by_shard(copies), one_round, seed, start, stop)
        return stream if self._is_small else stream.map(self.decode, tf.data.AUTOTUNE)

    def _examples_by_shard(self, copies: Sequence[float] | None) -> list[float]:
        if not copies:
            return [shard.records for shard in self.shards]
        classes = target_adapter(self.dataset.schema.target).classes(self.dataset)
        index = self.dataset.index(["shard"]).append_column("label", classes)
        counts = index.group_by(["shard", "label"]).aggregate([([], "count_all")])
        drawn: dict[str, float] = defaultdict(float)
        for row in counts.drop_null().to_pylist():
            drawn[row["shard"]] += copies[row["label"]] * row["count_all"]
        return [drawn[shard.path] for shard in self.shards]

    def _records(self, seed: tf.Tensor | None = None) -> tf.data.Dataset:
        host, hosts = self.share
        return self._reader.records(seed) if hosts == 1 else self._reader.records().shard(hosts, host)

    def _decoded(self) -> tf.data.Dataset:
        return self._records().map(self.decode, tf.data.AUTOTUNE)

    @property
    def _is_small(self) -> bool:
        shape = self.preprocessing.shape
        values = math.prod(shape) + math.prod(self.dataset.schema.target.array_for(shape)[0])
        example_bytes = values * np.dtype(self.stored.device_dtype).itemsize + 1000
        return self.may_keep and self.records * example_bytes <= _MEMORY_BYTES

    @cached_property
    def _decoded_once(self) -> tf.data.Dataset:
        with tf.init_scope():
            examples = self._decoded().cache()
            reading.untuned(examples).reduce(
                0, lambda count, _: count + 1
            )  # a cache that is read only in part is thrown away
        return examples


def _resampled(stream: tf.data.Dataset, copies: Sequence[float], seed: tf.Tensor, stored: Stored) -> tf.data.Dataset:
    def repeated(number: tf.Tensor, element: Any) -> tf.data.Dataset:
        count = tf.gather(copies, class_of(element, stored)) + tf.random.stateless_uniform([], tf.stack([seed, number]))
        return tf.data.Dataset.from_tensors(element).repeat(tf.cast(count, tf.int64))

    return stream.enumerate().flat_map(repeated)


class WaitClock:
    """Adds up the time that a stream's consumer spends waiting for its next batch."""

    def __init__(self) -> None:
        with tf.device("CPU:0"):
            self._seconds = tf.Variable(0.0, dtype=tf.float64, trainable=False)

    def watch(self, batches: tf.data.Dataset) -> tf.data.Dataset:
        def arrived(asked_at: tf.Tensor, batch: Any) -> Any:
            with tf.control_dependencies([self._seconds.assign_add(tf.timestamp() - asked_at)]):
                return tf.nest.map_structure(tf.identity, batch)

        # zip asks its first input, the clock, just before it blocks on its second.
        clock = tf.data.Dataset.counter().map(lambda _: tf.timestamp())
        options = tf.data.Options()
        options.experimental_optimization.inject_prefetch = False
        options.experimental_optimization.map_parallelization = False
        return tf.data.Dataset.zip(clock, batches).map(arrived).with_options(options)

    def seconds(self) -> float:
        return float(self._seconds.numpy())
