"""Two ways from shards to records in `tf.data`. Both give the same records in the same order."""

import io
import os
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from scanshard.feeding.decoding import class_of
from scanshard.feeding.stored import Stored
from scanshard.feeding.targets import target_adapter
from scanshard.formats.records.framing import FRAME_BYTES, HEADER_BYTES, read_records
from scanshard.shards.dataset import Dataset
from scanshard.shards.manifest import Shard
from scanshard.shards.places import Places
from scanshard.support import storage
from scanshard.support.threads import usable_cores

OPEN_SHARDS = 16  # fixed, so that the order of records does not depend on the machine
_READ_BYTES = 2**20
_REMOTE_READ_BYTES = 8 * 2**20
_LARGE_RECORD = 2**16  # bytes, compressed


class ShardReader:
    """Reads every record of some shards, in parallel. Make it outside any graph, since it may fetch some of them."""

    def __init__(self, dataset: Dataset, shards: Sequence[Shard]) -> None:
        storage.require_utf8(dataset.folder)
        self._dataset, self._shards = dataset, shards
        cut_short = dataset.cut_short(shards)
        self._missed = [dataset.last_members(shard, cut_short.get(shard.path, [])) for shard in shards]

    def payload(self, record: Any) -> tf.Tensor:
        """Serialises one of the records that the streams give."""
        return record

    def class_of(self, record: Any, stored: Stored) -> tf.Tensor:
        return class_of(record, stored)

    def records(self, seed: tf.Tensor | None = None) -> tf.data.Dataset:
        """A seed shuffles the order of the shards."""
        numbers = tf.data.Dataset.range(len(self._shards))
        return self.records_in(numbers if seed is None else shuffle(numbers, len(self._shards), seed))

    def records_in(self, numbers: tf.data.Dataset) -> tf.data.Dataset:
        """The records of the shards at these positions, which may be computed inside a graph."""
        at_once = min(len(self._shards), OPEN_SHARDS)
        return numbers.interleave(self._shard, at_once, num_parallel_calls=tf.data.AUTOTUNE, deterministic=True)

    def _shard(self, number: tf.Tensor) -> tf.data.Dataset:
        stream = self._file(tf.gather([self._dataset.path(shard.path) for shard in self._shards], number))
        if not any(self._missed):
            return stream
        # What TensorFlow would miss travels in the graph, and so reaches a remote TPU worker too. It is under 256 KiB
        # for each shard, as long as it stays compressed.
        missed = tf.ragged.constant(self._missed, tf.string)[number]
        reached = [shard.records - len(own) for shard, own in zip(self._shards, self._missed, strict=True)]
        stream = stream.take(tf.gather(tf.constant(reached, tf.int64), number))
        return stream.concatenate(tf.data.Dataset.from_tensor_slices(missed).map(_payload))

    def _file(self, path: tf.Tensor) -> tf.data.Dataset:
        if not storage.is_remote(self._dataset.folder):
            return tf.data.TFRecordDataset(path, "GZIP", buffer_size=_READ_BYTES)
        if os.environ.get("STORAGE_EMULATOR_HOST"):  # TensorFlow ignores it, and would go to Google
            return tf.data.Dataset.from_generator(
                _through_storage, args=[path], output_signature=tf.TensorSpec([], tf.string)
            )
        return tf.data.TFRecordDataset(path, "GZIP", buffer_size=_REMOTE_READ_BYTES)


class IndexReader(ShardReader):
    """Finds records by the index, and inflates them with ISA-L, which is over twice as fast as TensorFlow's zlib.

    A record is its row and its gzip member, so it is still compressed while it waits in a shuffle buffer.
    """

    def __init__(self, dataset: Dataset, shards: Sequence[Shard]) -> None:
        self._dataset, self._shards, self._places = dataset, shards, Places.of(dataset, list(dataset.manifest.splits))
        self._edges = np.append(self._places.run_starts(_READ_BYTES), len(self._places))
        numbers = {name: number for number, name in enumerate(self._places.names)}
        own = np.array([numbers[shard.path] for shard in shards])
        self._runs = np.searchsorted(self._places.shards[self._edges[:-1]], own[:, None] + [0, 1])

    @staticmethod
    def is_quicker(dataset: Dataset, shards: Sequence[Shard]) -> bool:
        """Python's one interpreter would be the bound for small records, or where each open shard can have a core."""
        are_large = sum(shard.bytes - shard.records * _LARGE_RECORD for shard in shards) > 0
        return are_large and usable_cores() < OPEN_SHARDS and not storage.is_remote(dataset.folder)

    def payload(self, record: Any) -> tf.Tensor:
        return tf.ensure_shape(tf.numpy_function(self._places.payload, record, tf.string, stateful=False), [])

    def class_of(self, record: Any, stored: Stored) -> tf.Tensor:
        return tf.gather(target_adapter(stored.target).classes(self._dataset).fill_null(0).to_numpy(), record[0])

    def _shard(self, number: tf.Tensor) -> tf.data.Dataset:
        def read(run: tf.Tensor) -> tuple[tf.Tensor, ...]:
            found = tf.numpy_function(self._members, [run], [tf.int64, tf.string])
            return tuple(tf.ensure_shape(each, [None]) for each in found)

        return tf.data.Dataset.range(*tf.unstack(tf.gather(self._runs, number), 2)).map(read).unbatch()

    def _members(self, run: int) -> tuple[NDArray[Any], NDArray[Any]]:
        first, stop = self._edges[run : run + 2].tolist()
        return np.arange(first, stop), np.array(self._places.members(first, stop), object)


def _payload(member: tf.Tensor) -> tf.Tensor:
    framed = tf.io.decode_compressed(member, "GZIP")
    return tf.strings.substr(framed, HEADER_BYTES, tf.strings.length(framed) - FRAME_BYTES)


def shuffle(stream: tf.data.Dataset, buffer: int, seed: tf.Tensor) -> tf.data.Dataset:
    """Shuffles inside a `tf.data` function, where the seed is a tensor."""
    # The process's own seed would be mixed in, and if it is 0 TensorFlow cannot take a tensor as seed.
    tf.compat.v1.get_default_graph().seed = None
    return stream.shuffle(buffer, seed, reshuffle_each_iteration=False)


def _through_storage(path: bytes) -> Iterator[bytes]:
    return read_records(io.BytesIO(storage.read_bytes(path.decode())))
