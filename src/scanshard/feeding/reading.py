"""Streams of records from a dataset's shards in `tf.data`: in order, or shuffled for training."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import tensorflow as tf

from scanshard.feeding.decoding import Tensors, class_of
from scanshard.feeding.preprocessing import Preprocessing
from scanshard.feeding.shard_readers import OPEN_SHARDS, IndexReader, ShardReader, shuffle
from scanshard.feeding.stored import Stored
from scanshard.feeding.targets import target_adapter
from scanshard.formats.records.framing import DamagedRecords, NoRecords
from scanshard.shards.dataset import Dataset
from scanshard.shards.manifest import Shard
from scanshard.shards.verification import misread
from scanshard.support.errors import ScanshardError, one_line

Round = Callable[[tf.Tensor, tf.Tensor], tf.data.Dataset]  # from the shards' numbers and a seed to an endless stream
_MEMORY_BYTES = 2**30  # for a shuffle buffer, or for keeping a small split decoded
_LARGEST_BUFFER = 50_000
_OPEN_ROUNDS = 3  # each has a buffer
_EXPANSION = 3  # roughly, of a record when it is inflated


@contextmanager
def naming_damage(dataset: Dataset, shards: Sequence[Shard]) -> Iterator[None]:
    """Turns TensorFlow's errors into ours. It names a damaged shard, for which TensorFlow gives only an offset."""
    try:
        yield
    except tf.errors.ResourceExhaustedError as error:
        raise ScanshardError("The device ran out of memory. Lower --batch-size or --size.") from error
    except (tf.errors.UnavailableError, tf.errors.PermissionDeniedError, tf.errors.UnauthenticatedError) as error:
        raise ScanshardError(
            f"TensorFlow lost {dataset.folder} or a worker ({one_line(error)}). "
            "Check access, and run the command again."
        ) from error
    except tf.errors.OpError as error:
        if isinstance(error, tf.errors.NotFoundError):
            dataset.check_files(shards, checksums=False)
        # Looking takes long on a machine that is paid for, and a compiler's error says nothing about the data.
        is_from_storage = any(kind.__name__ in error.message for kind in (DamagedRecords, NoRecords))
        if not isinstance(error, tf.errors.DataLossError) and not is_from_storage:
            raise
        dataset.check_files(shards, checksums=True)
        raise misread(dataset, shards, one_line(error)) from error


@contextmanager
def naming_faults() -> Iterator[None]:
    """Raises our own error again where TensorFlow has wrapped it, since ours names the file and the remedy."""
    try:
        yield
    except tf.errors.UnknownError as error:
        for name in (ScanshardError.__name__, "StorageError", "MissingFileError"):
            if f"{name}: " in error.message:
                raise ScanshardError(error.message.partition(f"{name}: ")[2].partition("\n")[0]) from error
        raise


def in_rounds(examples: Sequence[float], read: Round, seed: tf.Tensor, start: Any, stop: int) -> tf.data.Dataset:
    """Examples `start` to `stop` of an endless stream. `examples` says how many each shard gives in one pass.

    The shards are shuffled in rounds of a few, so that a resumed run passes over whole rounds without reading them.
    """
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


def untuned(stream: tf.data.Dataset) -> tf.data.Dataset:
    """Turns off the autotuner of `tf.data`, so that parallel stages simply use every core.

    Closing an iterator waits for the autotuner's thread to wake, which can stall a finished run for a minute.
    """
    options = tf.data.Options()
    options.autotune.enabled = False
    return stream.with_options(options)


@dataclass
class Feed:
    """Some shards of a dataset, as one host reads them."""

    dataset: Dataset
    shards: Sequence[Shard]
    preprocessing: Preprocessing
    stored: Stored
    may_keep: bool = True  # in memory, if they are few
    share: tuple[int, int] = (0, 1)  # this host's number and the count of hosts, if they all read these same shards
    stays_here: bool = False  # whether only this process reads them, so that Python may take part

    def __post_init__(self) -> None:
        by_index = self.stays_here and IndexReader.is_quicker(self.dataset, self.shards)
        self._reader = (IndexReader if by_index else ShardReader)(self.dataset, self.shards)

    @property
    def records(self) -> int:
        return len(range(self.share[0], sum(shard.records for shard in self.shards), self.share[1]))

    def decode(self, *parts: tf.Tensor) -> Tensors:
        return self.preprocessing.tensors(self._reader.payload(parts if parts[1:] else parts[0]), self.stored)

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
                stream = self._resampled(stream, copies, pass_seed)
            return shuffle(stream, buffer, pass_seed)

        def one_round(numbers: tf.Tensor, round_seed: tf.Tensor) -> tf.data.Dataset:
            stream = self._reader.records_in(tf.data.Dataset.from_tensor_slices(numbers))
            stream = self._resampled(stream, copies, round_seed) if copies else stream
            stream = shuffle(stream, max(buffer // _OPEN_ROUNDS, 1), round_seed)
            # Resampling may fall a little short of the round's count, and then it starts again. TensorFlow would
            # fuse `repeat` with the shuffle, which then reads a whole buffer past the round's end for nothing.
            return tf.data.Dataset.counter().flat_map(lambda _: stream)

        if self._is_small or self.share[1] > 1 or len(self.shards) <= OPEN_SHARDS:
            stream = tf.data.Dataset.counter().flat_map(one_pass).take(stop).skip(start)
        else:
            stream = in_rounds(self._examples_by_shard(copies), one_round, seed, start, stop)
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
            untuned(examples).reduce(0, lambda count, _: count + 1)  # a cache that is read only in part is thrown away
        return examples

    def _resampled(self, stream: tf.data.Dataset, copies: Sequence[float], seed: tf.Tensor) -> tf.data.Dataset:
        def repeated(number: tf.Tensor, element: Any) -> tf.data.Dataset:
            own = (class_of if self._is_small else self._reader.class_of)(element, self.stored)
            count = tf.gather(copies, own) + tf.random.stateless_uniform([], tf.stack([seed, number]))
            return tf.data.Dataset.from_tensors(element).repeat(tf.cast(count, tf.int64))

        return stream.enumerate().flat_map(repeated)
