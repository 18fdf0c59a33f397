"""Streams of serialised records from a dataset's shards."""

import io
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import tensorflow as tf

from scanshard import storage
from scanshard.records.framing import DamagedRecords, read_records
from scanshard.shards.dataset import REPAIR, Dataset
from scanshard.shards.manifest import Shard
from scanshard.support.errors import ScanshardError, one_line

OPEN_SHARDS = 16  # fixed, so that the order of records does not depend on the machine
_READ_BYTES = 2**20
_REMOTE_READ_BYTES = 8 * 2**20


def records(dataset: Dataset, shards: Sequence[Shard], seed: tf.Tensor | None = None) -> tf.data.Dataset:
    """The shards' records, read in parallel. A seed shuffles the order of the shards."""
    storage.require_utf8(dataset.folder)
    paths = tf.data.Dataset.from_tensor_slices([dataset.path(shard.path) for shard in shards])
    return records_in(dataset, paths if seed is None else shuffle(paths, len(shards), seed), len(shards))


def records_in(dataset: Dataset, paths: tf.data.Dataset, count: int) -> tf.data.Dataset:
    """Reads the records of up to `count` shards. `paths` may be computed inside a TensorFlow graph."""

    def read(path: tf.Tensor) -> tf.data.Dataset:
        if not storage.is_remote(dataset.folder):
            return tf.data.TFRecordDataset(path, "GZIP", buffer_size=_READ_BYTES)
        if os.environ.get("STORAGE_EMULATOR_HOST"):  # TensorFlow ignores it, and would go to Google
            return tf.data.Dataset.from_generator(
                _through_storage, args=[path], output_signature=tf.TensorSpec([], tf.string)
            )
        return tf.data.TFRecordDataset(path, "GZIP", buffer_size=_REMOTE_READ_BYTES)

    return paths.interleave(
        read, cycle_length=min(count, OPEN_SHARDS), num_parallel_calls=tf.data.AUTOTUNE, deterministic=True
    )


def shuffle(stream: tf.data.Dataset, buffer: int, seed: tf.Tensor) -> tf.data.Dataset:
    """Shuffles inside a `tf.data` function, where the seed is a tensor."""
    # The process's own seed would be mixed in, and if it is 0 TensorFlow cannot take a tensor as seed.
    tf.compat.v1.get_default_graph().seed = None
    return stream.shuffle(buffer, seed, reshuffle_each_iteration=False)


def _through_storage(path: bytes) -> Iterator[bytes]:
    return read_records(io.BytesIO(storage.read_bytes(path.decode())))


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
        # Looking takes long on a machine that is paid for, and a compiler's error says nothing about the data.
        is_about_data = isinstance(error, tf.errors.DataLossError) or DamagedRecords.__name__ in error.message
        for shard in shards if is_about_data else ():
            if storage.checksum(dataset.path(shard.path)) != shard.crc32c:
                raise ScanshardError(f"{dataset.path(shard.path)} fails its checksum. {REPAIR}") from error
        raise
