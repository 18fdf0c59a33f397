"""Builds records that end near a refill of TensorFlow's input buffer."""

from functools import cache

import numpy as np
import pytest
import tensorflow as tf

from scanshard.formats.records.framing import pack_record

REFILL = 2**18
NEAR = range(-20, 21)
BYTES = np.random.default_rng(0).geometric(0.05, 2**22).astype(np.uint8).tobytes()  # these compress by a quarter


def through_tensorflow(path):
    return list(tf.data.TFRecordDataset(str(path), "GZIP").as_numpy_iterator())


def write_records(path, payloads):
    path.parent.mkdir(exist_ok=True)
    with tf.io.TFRecordWriter(str(path)) as writer:
        for payload in payloads:
            writer.write(payload)


@cache
def payload_packed_in(length):
    size = length
    for start in range(1000):
        missing = length - len(pack_record(payload := BYTES[start // 8 :][:size]))
        if not missing:
            return payload
        size += missing
    pytest.fail(f"no payload packs into {length} bytes")


def around_last_refill(straddles, past):
    """Without padding, one of these records ends `past` bytes after the last refill, and five more follow it.

    Before it, `straddles` refills fall in a trailer. Each shifts the later ones to that member's end.
    """
    lengths = [*(REFILL + 3 + 2 * number for number in range(straddles)), REFILL + past]
    return [*map(payload_packed_in, lengths), *(BYTES[number:][:300] for number in range(5))]
