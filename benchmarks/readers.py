"""Slices a second from shards to arrays: `python -m benchmarks.readers train|read FOLDER PASSES`."""

import multiprocessing
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial

import numpy as np

import scanshard
from scanshard.support.memory import reuse_freed_memory

BATCH, PROCESSES = 20, 2


def train(folder: str) -> Callable[[], int]:
    """As `train` reads, shuffle buffer included, but without augmentation."""
    from scanshard.feeding.supply import Sampling
    from scanshard.shards.dataset import Dataset
    from scanshard.support.config.options import TrainOptions
    from scanshard.training.plan import make_plan

    reuse_freed_memory()
    plan = make_plan(Dataset.open(folder), TrainOptions())
    supply = plan.preprocessing.supply(plan.dataset, ["train"], plan.stored)
    examples = supply.training(Sampling(plan.records, may_keep=False))
    batches = examples.take(plan.records).batch(BATCH).prefetch(2)
    return lambda: BATCH * sum(1 for _ in batches)


def read(folder: str) -> Callable[[], int]:
    """Windowed float32 slices in a random order, as the workers of a `DataLoader` fetch them."""
    data = scanshard.read(folder)

    def one_pass() -> int:
        with multiprocessing.get_context("fork").Pool(PROCESSES) as pool:
            shares = np.array_split(np.random.default_rng(0).permutation(len(data)), PROCESSES)
            return sum(pool.map(partial(_fetch, data), shares))

    return one_pass


def _fetch(data: "scanshard.Examples", positions: np.ndarray) -> int:
    return sum(data[position]["image"].ndim == 3 for position in positions)


def rate(one_pass: Callable[[], int]) -> float:
    started = time.perf_counter()
    return one_pass() / (time.perf_counter() - started)


if __name__ == "__main__":
    name, folder, passes = sys.argv[1:]
    one_pass = {"train": train, "read": read}[name](folder)
    print(statistics.median(rate(one_pass) for _ in range(int(passes))))
