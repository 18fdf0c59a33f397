"""Stock TensorFlow reads every record of every shard. `records/alignment.py` says why it might not."""

import gzip
import shutil
import zlib

import numpy as np
import pytest
import tensorflow as tf

from scanshard.formats.records.framing import pack_record
from tests.refills import BYTES, NEAR, REFILL, around_last_refill, through_tensorflow, write_records
from tests.support import convert, index


@pytest.mark.parametrize("straddles", [0, 1, 3])
def test_a_trailer_may_lie_anywhere_near_the_last_refill(tmp_path, straddles):
    short = []
    for past in NEAR:
        payloads = around_last_refill(straddles, past)
        write_records(tmp_path / "in/records", payloads)
        (shard,) = convert("tfrecords", tmp_path / "in", tmp_path / str(past)).shards
        if through_tensorflow(tmp_path / str(past) / shard.path) != payloads:
            short.append(past)
        shutil.rmtree(tmp_path / str(past))
    assert not short


@pytest.mark.parametrize(("datasets", "shards"), [(2, 40), pytest.param(40, 50, marks=pytest.mark.slow)])
def test_shards_of_random_record_sizes_give_the_manifests_counts(tmp_path, datasets, shards):
    short, count = [], 0
    for seed in range(datasets):
        random = np.random.default_rng(seed)
        # Small records put most trailers near a refill, so most datasets have only those.
        largest = [300, 10**6, 3000, 1000][seed % 4]
        shard_bytes = random.uniform(0.27e6, 0.8e6) + largest
        sizes = np.exp(random.uniform(np.log(50), np.log(largest), 10**6)).astype(int)
        sizes = sizes[np.cumsum(sizes + 40) < 1.1 * shards * shard_bytes]
        write_records(tmp_path / "in/records", map(random.bytes, sizes))
        written = convert("tfrecords", tmp_path / "in", tmp_path / "d", shard_mb=shard_bytes / 1e6).shards
        assert sum(shard.records for shard in written) == len(sizes)
        for shard in written:
            read = tf.data.TFRecordDataset(str(tmp_path / "d" / shard.path), "GZIP").batch(10**5)
            if sum(map(len, read.as_numpy_iterator())) != shard.records:
                short.append((seed, shard.path))
        count += len(written)
        shutil.rmtree(tmp_path / "d")
    assert not short
    assert count >= datasets * shards


def test_each_member_is_one_record_and_gives_output_in_its_last_16_bytes(tmp_path):
    sizes = [*range(200), 65_519, 65_520, REFILL - 16, 2 * REFILL - 16]  # with those that fill a block or a buffer
    kinds = BYTES, bytes(2**20), np.random.default_rng(0).bytes(2**20)
    payloads = [content[:size] for content in kinds for size in sizes]
    write_records(tmp_path / "in/records", payloads)
    (shard,) = convert("tfrecords", tmp_path / "in", tmp_path / "d").shards
    content = (tmp_path / "d" / shard.path).read_bytes()
    for row, payload in zip(index(tmp_path / "d"), payloads, strict=True):
        member = content[row["offset"] : row["offset"] + row["length"]]
        assert gzip.decompress(member)[12:-4] == payload
        assert len(member) % 16 == 0
        assert len(zlib.decompressobj(31).decompress(member[:-16])) < len(payload) + 16
    assert through_tensorflow(tmp_path / "d" / shard.path) == payloads


def test_anothers_concatenated_file_is_converted_whole(tmp_path):
    payloads = around_last_refill(1, 4)
    (tmp_path / "in").mkdir()
    (tmp_path / "in/a.tfrec.gz").write_bytes(b"".join(map(pack_record, payloads)))
    assert through_tensorflow(tmp_path / "in/a.tfrec.gz") == payloads[:2]
    (shard,) = convert("tfrecords", tmp_path / "in", tmp_path / "d").shards
    assert through_tensorflow(tmp_path / "d" / shard.path) == payloads
