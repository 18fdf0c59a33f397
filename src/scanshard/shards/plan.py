"""Orders the items by a seeded hash and cuts them into tasks of about one shard each."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from scanshard.sources.base import Item
from scanshard.storage import FileInfo
from scanshard.support.hashing import seeded_order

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
    split: str
    number: int | None  # of the shard that it should fill; None if it is only part of one
    items: list[Item]


def shuffled(items: Sequence[Item], seed: int) -> list[Item]:
    return sorted(items, key=lambda item: seeded_order(seed, f"{item.path}\0{item.part}"))


def sample(ordered: Sequence[Item], *, thorough: bool) -> list[Item]:
    """The items to convert on trial, to learn how many bytes a unit of weight becomes."""
    chosen = []
    records = _SAMPLE_RECORDS * (8 if thorough else 1)
    for item in ordered:
        chosen.append(item)
        records -= item.records
        if records <= 0 and len(chosen) >= _SAMPLE_AT_LEAST_ITEMS:
            break
    return chosen


def plan_batches(ordered: Sequence[Item], bytes_per_weight: float, shard_bytes: float) -> list[Batch]:
    """The plan depends on nothing about the machine or the runner, so neither do the shards."""
    by_split = defaultdict(list)
    for item in ordered:
        by_split[str(item.split)].append(item)
    shard_weight = shard_bytes / bytes_per_weight
    batches = []
    for split in sorted(by_split, key=split_order):
        *full, tail = _cut(by_split[split], shard_weight)
        batches += [Batch(split, number, items) for number, items in enumerate(full)]
        tail_weight = max(shard_weight / _TAIL_TASKS, _SMALLEST_TASK_BYTES / bytes_per_weight)
        batches += [Batch(split, None, items) for items in _cut(tail, tail_weight) if items]
    return [part for batch in batches for part in _divided(batch)]


def _divided(batch: Batch) -> list[Batch]:
    count = min(math.ceil(len(batch.items) / _MANY_ITEMS), _MOST_DIVISIONS)
    if count == 1:
        return [batch]
    step = math.ceil(len(batch.items) / count)
    return [Batch(batch.split, None, batch.items[start : start + step]) for start in range(0, len(batch.items), step)]


def chunks(files: Sequence[FileInfo], size: int | None = None) -> list[list[FileInfo]]:
    """Runs of about `size` files. Their names decide where a run ends, so one file more or less changes few runs."""
    least, most = _CHUNK_FILES
    size = size or min(max(2 ** (len(files) // FILE_CHUNKS).bit_length() // 2, least), most)
    runs: list[list[FileInfo]] = [[]]
    held = 0
    for file in files:
        runs[-1].append(file)
        held += file.size
        is_cut = int.from_bytes(seeded_order(0, file.path)) % size == 0
        if is_cut or len(runs[-1]) >= 2 * size or held >= _CHUNK_BYTES:
            runs.append([])
            held = 0
    return [run for run in runs if run]


def split_order(split: str) -> tuple[float, str]:
    if split.startswith("fold"):
        return int(split.removeprefix("fold")), split
    return {"train": -2, "validation": -1}.get(split, math.inf), split


def _cut(items: list[Item], weight: float) -> Iterator[list[Item]]:
    """Runs as near `weight` as whole items allow, then what is left, which may be nothing."""
    run: list[Item] = []
    total = 0.0
    for item in items:
        if run and total + item.weight / 2 > weight:
            yield run
            run, total = [], 0.0
        run.append(item)
        total += item.weight
    yield run
