"""Streams of records from a dataset's shards in `tf.data`: in order, or shuffled for training."""

import math
import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from scanshard.feeding.decoding import Tensors, class_of
from scanshard.feeding.preprocessing import Preprocessing
from scanshard.feeding.stored import Stored
from scanshard.feeding.targets import target_adapter
from scanshard.formats.records.framing import FRAME_BYTES, HEADER_BYTES, DamagedRecords, NoRecords
from scanshard.shards.dataset import Dataset
from scanshard.shards.manifest import Shard
from scanshard.shards.places import Places
from scanshard.shards.verification import misread
from scanshard.support import storage
from scanshard.support.errors import ScanshardError, one_line
from scanshard.support.threads import usable_cores

OPEN_SHARDS = 16  # fixed, so that the order of records does not depend on the machine
_READ_BYTES = 2**20
_REMOTE_READ_BYTES = 8 * 2**20
Round = Callable[[tf.Tensor, tf.Tensor], tf.data.Dataset]  # from the shards' numbers and a seed to an endless stream
_MEMORY_BYTES = 2**30  # for a shuffle buffer, or for keeping a small split decoded
_LARGEST_BUFFER = 50_000
_OPEN_ROUNDS = 3  # each has a buffer
_EXPANSION = 3  # roughly, of a record when it is inflated


class ShardReader:
    """Reads every record of some shards, in parallel. Make it outside any graph, since it may fetch some of them.

    If the stream `stays_here`, in this process, ISA-L may inflate its records, which is twice as fast as TensorFlow's
    zlib. Python's one interpreter then handles each, so a host with a core for every open shard keeps to TensorFlow.
    """

    def __init__(self, dataset: Dataset, shards: Sequence[Shard], *, stays_here: bool = False) -> None:
        storage.require_utf8(dataset.folder)
        self._dataset, self._shards, is_remote = dataset, shards, storage.is_remote(dataset.folder)
        is_quicker = stays_here and not is_remote and usable_cores() < OPEN_SHARDS
        # TensorFlow ignores an emulator, and would go to Google.
        if is_quicker or (is_remote and os.environ.get("STORAGE_EMULATOR_HOST")):
            self._shard = _Runs(dataset, shards).records
        else:
            cut_short, self._shard = dataset.cut_short(shards), self._in_tensorflow
            self._missed = [dataset.last_members(shard, cut_short.get(shard.path, [])) for shard in shards]

    def records(self, seed: tf.Tensor | None = None) -> tf.data.Dataset:
        """A seed shuffles the order of the shards."""
        numbers = tf.data.Dataset.range(len(self._shards))
        return self.records_in(numbers if seed is None else shuffle(numbers, len(self._shards), seed))

    def records_in(self, numbers: tf.data.Dataset) -> tf.data.Dataset:
        """The records of the shards at these positions, which may be computed inside a graph."""
        at_once = min(len(self._shards), OPEN_SHARDS)
        return numbers.interleave(self._shard, at_once, num_parallel_calls=tf.data.AUTOTUNE, deterministic=True)

    def _in_tensorflow(self, number: tf.Tensor) -> tf.data.Dataset:
        path = tf.gather([self._dataset.path(shard.path) for shard in self._shards], number)
        buffer = _REMOTE_READ_BYTES if storage.is_remote(self._dataset.folder) else _READ_BYTES
        stream = tf.data.TFRecordDataset(path, "GZIP", buffer_size=buffer)
        if not any(self._missed):
            return stream
        # What TensorFlow would miss travels in the graph, and so reaches a remote TPU worker too. It is under 256 KiB
        # for each shard, as long as it stays compressed.
        missed = tf.ragged.constant(self._missed, tf.string)[number]
        reached = [shard.records - len(own) for shard, own in zip(self._shards, self._missed, strict=True)]
        stream = stream.take(tf.gather(tf.constant(reached, tf.int64), number))
        return stream.concatenate(tf.data.Dataset.from_tensor_slices(missed).map(_payload))


class _Runs:
    """Reads shards by their index, with one call of Python for each run of records."""

    def __init__(self, dataset: Dataset, shards: Sequence[Shard]) -> None:
        self._places = Places.of(dataset, list(dataset.manifest.splits))
        self._edges = np.append(self._places.run_starts(_READ_BYTES), len(self._places))
        numbers = {name: number for number, name in enumerate(self._places.names)}
        own, of_runs = np.array([numbers[shard.path] for shard in shards]), self._places.shards[self._edges[:-1]]
        self._spans = np.searchsorted(of_runs, own[:, None] + [0, 1])

    def records(self, number: tf.Tensor) -> tf.data.Dataset:
        def read(run: tf.Tensor) -> tf.Tensor:
            return tf.ensure_shape(tf.numpy_function(self._payloads, [run], tf.string), [None])

        return tf.data.Dataset.range(*tf.unstack(tf.gather(self._spans, number), 2)).map(read).unbatch()

    def _payloads(self, run: int) -> NDArray[Any]:
        first, stop = self._edges[run : run + 2].tolist()
        members = enumerate(self._places.members(first, stop), first)
        return np.array([self._places.payload(row, member) for row, member in members], object)


def _payload(member: tf.Tensor) -> tf.Tensor:
    framed = tf.io.decode_compressed(member, "GZIP")
    return tf.strings.substr(framed, HEADER_BYTES, tf.strings.length(framed) - FRAME_BYTES)


def shuffle(stream: tf.data.Dataset, buffer: int, seed: tf.Tensor) -> tf.data.Dataset:
    """Shuffles inside a `tf.data` function, where the seed is a tensor."""
    # The process's own seed would be mixed in, and if it is 0 TensorFlow cannot take a tensor as seed.
    tf.compat.v1.get_default_graph().seed = None
    return stream.shuffle(buffer, seed, reshuffle_each_iteration=False)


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
    stays_here: bool = False  # whether this process reads them, and no other

    def __post_init__(self) -> None:
        self._reader = ShardReader(self.dataset, self.shards, stays_here=self.stays_here)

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
            return shuffle(stream, buffer, pass_seed)

        def one_round(numbers: tf.Tensor, round_seed: tf.Tensor) -> tf.data.Dataset:
            stream = self._reader.records_in(tf.data.Dataset.from_tensor_slices(numbers))
            stream = _resampled(stream, copies, round_seed, self.stored) if copies else stream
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


def _resampled(stream: tf.data.Dataset, copies: Sequence[float], seed: tf.Tensor, stored: Stored) -> tf.data.Dataset:
    def repeated(number: tf.Tensor, element: Any) -> tf.data.Dataset:
        count = tf.gather(copies, class_of(element, stored)) + tf.random.stateless_uniform([], tf.stack([seed, number]))
        return tf.data.Dataset.from_tensors(element).repeat(tf.cast(count, tf.int64))

    return stream.enumerate().flat_map(repeated)
