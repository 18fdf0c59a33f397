"""Orders the items by a seeded hash and cuts them into tasks of about one shard each."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from scanshard.cases.splits import split_order
from scanshard.sources.items import Items
from scanshard.support.hashing import seeded_order
from scanshard.support.storage.files import Files

Rows = NDArray[np.int64]  # positions among the items

_SAMPLE_RECORDS = 64
_SAMPLE_AT_LEAST_ITEMS = 4
_TAIL_TASKS = 8  # the last, partial shard is shared out, so that small jobs and last rounds use every core
_SMALLEST_TASK_BYTES = 2e6
_MANY_ITEMS = 2000  # opening a file takes time however small it is, so a task with more is divided
_MOST_DIVISIONS = 16
FILE_CHUNKS = 64
_CHUNK_FILES = 64, 4096  # enough to be worth a task's overhead, and few enough to be redone
_CHUNK_BYTES = 2**30


@dataclass(frozen=True)
class Batch:
    """The items that one task converts."""

    split: str
    number: int | None  # of the shard that it should fill; None if it is only part of one
    rows: Rows


def shuffled(items: Items, seed: int) -> Rows:
    keys = (seeded_order(seed, f"{path}\0{item.part}") for path, item in items)
    halves = np.fromiter(keys, "S12", len(items)).view([("first", ">u8"), ("second", ">u4")])
    return np.lexsort((halves["second"], halves["first"]))


def sample(items: Items, order: Rows, *, thorough: bool) -> Rows:
    """Chooses the items to convert on trial, which shows how many bytes a unit of weight becomes."""
    records = _SAMPLE_RECORDS * (8 if thorough else 1)
    for count, row in enumerate(order, 1):
        records -= items.values[items.codes[row]].records
        if records <= 0 and count >= _SAMPLE_AT_LEAST_ITEMS:
            return order[:count]
    return order


def plan_batches(items: Items, order: Rows, bytes_per_weight: float, shard_bytes: float) -> list[Batch]:
    """Cuts each split into batches. The plan does not depend on the machine or the runner, so neither do the shards."""
    splits = sorted({str(item.split) for item in items.values}, key=split_order)
    codes, weights = items.column(lambda item: splits.index(str(item.split)), np.uint8)[order], weights_of(items)
    shard_weight = shard_bytes / bytes_per_weight
    batches = []
    for code, split in enumerate(splits):
        *full, tail = _cut(order[codes == code], weights, shard_weight)
        batches += [Batch(split, number, rows) for number, rows in enumerate(full)]
        tail_weight = max(shard_weight / _TAIL_TASKS, _SMALLEST_TASK_BYTES / bytes_per_weight)
        batches += [Batch(split, None, rows) for rows in _cut(tail, weights, tail_weight) if len(rows)]
    return [part for batch in batches for part in _divided(batch)]


def weights_of(items: Items) -> NDArray[np.float64]:
    return items.column(lambda item: item.weight, float)


def _divided(batch: Batch) -> list[Batch]:
    count = min(math.ceil(len(batch.rows) / _MANY_ITEMS), _MOST_DIVISIONS)
    if count == 1:
        return [batch]
    step = math.ceil(len(batch.rows) / count)
    return [Batch(batch.split, None, batch.rows[start : start + step]) for start in range(0, len(batch.rows), step)]


def chunks(files: Files, size: int | None = None) -> list[slice]:
    """Cuts the files into runs of about `size`.

    A hash of each name decides where a run ends, so adding or removing a file changes few of the runs.
    """
    least, most = _CHUNK_FILES
    size = size or min(max(2 ** (len(files) // FILE_CHUNKS).bit_length() // 2, least), most)
    runs, start, held, count = [], 0, 0, len(files)
    for stop, (path, file_size) in enumerate(zip(files.paths, files.sizes.data, strict=True), 1):
        held += file_size
        is_cut = int.from_bytes(seeded_order(0, path)) % size == 0
        if is_cut or stop - start >= 2 * size or held >= _CHUNK_BYTES or stop == count:
            runs.append(slice(start, stop))
            start, held = stop, 0
    return runs


def _cut(rows: Rows, weights: NDArray[np.float64], weight: float) -> Iterator[Rows]:
    """Yields runs of rows that weigh as near `weight` as whole items allow. The last is the rest, and may be empty."""
    start, total = 0, 0.0
    for position, own in enumerate(weights[rows].data):
        if position > start and total + own / 2 > weight:
            yield rows[start:position]
            start, total = position, 0.0
        total += own
    yield rows[start:]
