"""A large split is read in rounds of shards, and a resume opens none of those that are behind it."""

import shutil
from collections import Counter

import pytest
import tensorflow as tf

from scanshard.feeding import reading
from scanshard.feeding.reading import Feed, untuned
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


def ids(folder, start, stop, seed=1, copies=None):
    plan = make_plan(Dataset.open(folder), TrainOptions())
    feed = Feed(plan.dataset, plan.dataset.shards(["train"]), plan.preprocessing, plan.stored, may_keep=False)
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
