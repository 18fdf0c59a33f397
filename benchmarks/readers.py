"""Slices a second from shards to batches: `python -m benchmarks.readers READER FOLDER PASSES`."""

import statistics
import sys
import time
from pathlib import Path

import tensorflow as tf

from scanshard.config.options import TrainOptions
from scanshard.feeding import reading
from scanshard.feeding.batches import Feed, training_examples, untuned
from scanshard.shards.dataset import Dataset
from scanshard.support.memory import reuse_freed_memory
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


def scanshard(folder: Path) -> tf.data.Dataset:
    """As `train` reads, shuffle buffer included, but without augmentation."""
    reuse_freed_memory()
    plan = make_plan(Dataset.open(folder), TrainOptions())
    feed = Feed(plan.dataset, plan.dataset.shards(["train"]), plan.preprocessing, plan.stored, may_keep=False)
    examples = training_examples(feed, per_epoch=feed.records, first=0, seed=0, copies=None, variation=None)
    return examples.take(feed.records).batch(BATCH).prefetch(2)


def inflating(folder: Path) -> tf.data.Dataset:
    reuse_freed_memory()
    dataset = Dataset.open(folder)
    return untuned(reading.records(dataset, dataset.shards(["train"]))).batch(BATCH)


def rate(batches: tf.data.Dataset) -> float:
    started = time.perf_counter()
    return BATCH * sum(1 for _ in batches) / (time.perf_counter() - started)


if __name__ == "__main__":
    name, folder, passes = sys.argv[1:]
    batches = {"Scanshard": scanshard, "inflating alone": inflating, "notebook": notebook}[name](Path(folder))
    print(statistics.median(rate(batches) for _ in range(int(passes))))
