"""Times each pass from shards to arrays: `python -m benchmarks.readers train|read FOLDER PASSES`."""

import multiprocessing
import resource
import sys
import time
from collections.abc import Callable
from functools import partial

import numpy as np

import scanshard
from scanshard.support.memory import reuse_freed_memory
from scanshard.support.quiet import import_tensorflow

BATCH, PROCESSES = 20, 2


def train(folder: str) -> Callable[[], int]:
    """As `train` reads, shuffle buffer included, but without augmentation."""
    import_tensorflow()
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


def main(name: str, folder: str, passes: str) -> None:
    one_pass = {"train": train, "read": read}[name](folder)
    for _ in range(int(passes)):
        started, count = time.perf_counter(), one_pass()
        seconds, peak = time.perf_counter() - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        print(f"{seconds:.2f} s, {count / seconds:,.0f} slices/s, and at most {peak / 1000:,.0f} MB so far")


if __name__ == "__main__":
    main(*sys.argv[1:])
