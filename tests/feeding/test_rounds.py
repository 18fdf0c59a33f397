"""A large split is read in rounds of shards, and a resume opens none of those that are behind it."""

import shutil
from collections import Counter

import pytest
import tensorflow as tf

from scanshard import ScanshardError
from scanshard.feeding import reading, shard_readers
from scanshard.feeding.reading import Feed, naming_faults, untuned
from scanshard.shards.dataset import Dataset
from scanshard.support.config.options import TrainOptions
from scanshard.training.plan import make_plan
from tests.support import convert, index, write_scans


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rounds")
    labels = write_scans(folder / "in", patients=50, each=4)
    assert len(convert("dicom", folder / "in", folder / "d", labels=labels, validation=0, shard_mb=0.002).shards) > 48
    return folder / "d"


def ids(folder, start, stop, seed=1, copies=None, stays_here=False):
    plan = make_plan(Dataset.open(folder), TrainOptions())
    shards = plan.dataset.shards(["train"])
    feed = Feed(plan.dataset, shards, plan.preprocessing, plan.stored, may_keep=False, stays_here=stays_here)
    stream = tf.data.Dataset.range(seed, seed + 1).flat_map(lambda own: feed.shuffled(own, copies, start, stop))
    return stream.map(lambda example: example["id"])


def listed(stream):
    return [id.decode() for id in untuned(stream).as_numpy_iterator()]


def test_each_pass_holds_each_record_once_in_another_order(dataset):
    found = listed(ids(dataset, 0, 400))
    assert sorted(found[:200]) == sorted(found[200:]) == sorted(row["id"] for row in index(dataset))
    assert found[200:] != found[:200] != listed(ids(dataset, 0, 200, seed=2))


@pytest.mark.parametrize("copies", [None, [0.5, 1.5]])
def test_a_resume_gives_the_same_examples_without_the_shards_before(dataset, tmp_path, copies):
    whole, rows = listed(ids(dataset, 0, 200, copies=copies)), {row["id"]: row for row in index(dataset)}
    assert Counter(rows[id]["label"] for id in whole)[1] == pytest.approx(150 if copies else 100, abs=12)
    rest = ids(shutil.copytree(dataset, tmp_path / "d"), 130, 190, copies=copies)
    for shard in {rows[id]["shard"] for id in whole[:40]}:
        (tmp_path / "d" / shard).unlink()
    assert listed(rest) == whole[130:190]


def test_a_pass_reads_each_record_once(dataset, monkeypatch):
    read, records_in = [], reading.ShardReader.records_in

    def noted(record):
        read.append(record)
        return True

    monkeypatch.setattr(
        reading.ShardReader,
        "records_in",
        lambda *args: records_in(*args).filter(
            lambda record: tf.reshape(tf.numpy_function(noted, [record], tf.bool), [])
        ),
    )
    assert len(listed(ids(dataset, 0, 200))) == len(read) == 200


@pytest.fixture
def by_index(monkeypatch):
    """These small records count as large ones, on a machine with few cores. TensorFlow's reader is out of reach."""
    monkeypatch.setattr(shard_readers, "_LARGE_RECORD", 0)
    monkeypatch.setattr(shard_readers, "_READ_BYTES", 1000)
    monkeypatch.setattr(shard_readers, "usable_cores", lambda: 2)
    monkeypatch.delattr(shard_readers.ShardReader, "_shard")


@pytest.mark.parametrize("copies", [None, [0.5, 1.5]])
def test_the_order_is_the_same_whichever_reader_a_machine_has(dataset, request, copies):
    expected = listed(ids(dataset, 30, 300, copies=copies))
    request.getfixturevalue("by_index")
    assert listed(ids(dataset, 30, 300, copies=copies, stays_here=True)) == expected


def test_the_reader_by_index_names_a_damaged_shard(dataset, tmp_path, by_index):
    row = index(folder := shutil.copytree(dataset, tmp_path / "d"))[17]
    with open(folder / row["shard"], "r+b") as file:
        file.seek(row["offset"] + row["length"] // 2)
        file.write(b"damage")
    with pytest.raises(ScanshardError, match=row["shard"]), naming_faults():
        listed(ids(folder, 0, 200, stays_here=True))
