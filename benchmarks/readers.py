"""Slices a second from shards to batches: `python -m benchmarks.readers OUR_DATASET NOTEBOOK_SHARDS REPEATS`."""

import json
import statistics
import sys
import time
from pathlib import Path

import tensorflow as tf

from scanshard.config.options import TrainOptions
from scanshard.shards.dataset import Dataset
from scanshard.training import reading
from scanshard.training.feeding import Feed, training_examples
from scanshard.training.plan import make_plan

BATCH = 20


def notebook(folder: Path) -> tf.data.Dataset:
    def parse(record: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        spec = {"image": tf.io.FixedLenFeature([], tf.string), "label": tf.io.FixedLenFeature([], tf.int64)}
        features = tf.io.parse_single_example(record, spec)
        return tf.cast(
            tf.reshape(tf.io.decode_raw(features["image"], tf.float64), (512, 512, 1)), tf.float32
        ), features["label"]

    return tf.data.TFRecordDataset(sorted(map(str, folder.glob("*.gz"))), "GZIP").map(parse).batch(BATCH).prefetch(2)


def rate(batches: tf.data.Dataset, records: int) -> float:
    started = time.perf_counter()
    for _ in batches.take(records // BATCH):
        pass
    return records / (time.perf_counter() - started)


if __name__ == "__main__":
    plan = make_plan(Dataset.open(sys.argv[1]), TrainOptions())
    feed = Feed(plan.dataset, plan.dataset.shards(["train"]), plan.preprocessing, plan.stored, may_keep=False)
    examples = training_examples(feed, per_epoch=feed.records, first=0, seed=0, copies=None, augmented=False)
    readers = {
        "Scanshard, shuffled": examples.batch(BATCH).prefetch(2),
        "inflating alone": reading.records(plan.dataset, feed.shards).batch(BATCH),
        "notebook": notebook(Path(sys.argv[2])),
    }
    rounds = [{name: rate(reader, feed.records) for name, reader in readers.items()} for _ in range(int(sys.argv[3]))]
    print(json.dumps({name: statistics.median(each[name] for each in rounds) for name in readers}))
