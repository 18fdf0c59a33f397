"""Decides the final shards from the receipts: which records stay, and in which shard.

Sizes are only estimated when tasks are planned. A task that hit the target has written its shard; what the
others wrote is joined, without recompression, into shards of the right size. Copies of the same pixels are known only
once they are read, so this is also where they are kept out of two splits.
"""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from scanshard.cases.splits import split_order
from scanshard.shards.manifest import shard_name
from scanshard.shards.receipts import SIZE_TOLERANCE, Piece, Receipt, is_near
from scanshard.sources.base import Reject

_TRADING_PARTNERS = 64
_TRADING_ROUNDS = 8  # a trade can push its partner, which has had its turn, off the target
_OFFERS = 8  # records that each side of a trade puts up
_COLUMNS = ("input", "id", "label", "digest", "plain_digest", "blank", "case")


class Span(NamedTuple):
    """Records that lie one after another in a piece."""

    path: str
    offset: int
    length: int
    records: int


@dataclass(frozen=True)
class PlannedShard:
    """One shard of the finished dataset, and where its records are now."""

    path: str
    rows: NDArray[np.int64]  # its records, as positions among the rows of all the split's receipts
    spans: list[Span]  # where its bytes are now
    written: Piece | None  # set if a task has written it just as it should be


def lay_out(split: str, receipts: Sequence[Receipt], kept: NDArray[np.bool_], target: float) -> list[PlannedShard]:
    """The split's shards, numbered from 0, with the records that are `kept`."""
    filled = [receipt for receipt in receipts if receipt.pieces]
    if not filled:
        return []
    pieces = [piece for receipt in filled for piece in receipt.pieces]
    lengths = np.concatenate([receipt.rows["length"].to_numpy() for receipt in filled])
    first_rows = np.cumsum([0, *(piece.records for piece in pieces)])
    starts = np.cumsum(lengths) - lengths

    ready: dict[int, NDArray[np.int64]] = {}
    written: dict[int, Piece] = {}
    loose = []
    for piece, first in zip(pieces, first_rows, strict=False):
        rows = np.arange(first, first + piece.records)
        if piece.shard and kept[rows].all():
            number = int(piece.shard.split("-")[1])
            ready[number], written[number] = rows, piece
        else:
            loose += rows[kept[rows]].tolist()

    joined = [np.array(rows) for rows in pack(loose, lengths.tolist(), target)]
    count = len(ready) + len(joined)
    # Shards numbered past the end move into the gaps that joined shards do not fill.
    fillers = iter([*(ready[number] for number in sorted(ready) if number >= count), *joined])

    def spans(rows: NDArray[np.int64]) -> list[Span]:
        owners = np.searchsorted(first_rows, rows, side="right") - 1
        breaks = np.flatnonzero((np.diff(rows) != 1) | (np.diff(owners) != 0)) + 1
        return [
            Span(
                pieces[owner[0]].path,
                int(starts[run[0]] - starts[first_rows[owner[0]]]),
                int(lengths[run].sum()),
                len(run),
            )
            for run, owner in zip(np.split(rows, breaks), np.split(owners, breaks), strict=True)
        ]

    shards = []
    for number in range(count):
        rows = ready[number] if number in ready else next(fillers)
        shards.append(PlannedShard(shard_name(split, number, len(rows)), rows, spans(rows), written.get(number)))
    return shards


def pack(rows: Sequence[int], lengths: Sequence[int], target: float) -> list[list[int]]:
    """Cut rows into runs of about `target` bytes. Only the last is short, unless records are too large to fit."""
    runs: list[list[int]] = []
    size, remaining = 0, sum(lengths[row] for row in rows)
    for row in rows:
        is_full = size + lengths[row] / 2 > target and not is_near(size + remaining, target)
        if not runs or is_full:
            runs.append([])
            size = 0
        runs[-1].append(row)
        size, remaining = size + lengths[row], remaining - lengths[row]

    # Cutting alone is too coarse when a shard holds only a few records.
    for _ in range(_TRADING_ROUNDS):
        traded = False
        for run in runs[:-1]:
            while _trade(run, runs, lengths, target):
                traded = True
        if not traded:
            break
    return [run for run in runs if run]


def _trade(run: list[int], runs: list[list[int]], lengths: Sequence[int], target: float) -> bool:
    """Give, take or swap one record with another run, if that brings the two nearer to the target."""

    def miss(size: int, of: list[int]) -> float:
        short = 0 if of is runs[-1] else target - size
        return max(max(size - target, short) - SIZE_TOLERANCE * target, 0) ** 2

    size = sum(lengths[row] for row in run)
    if not miss(size, run) or (len(run) == 1 and size > target):
        return False
    for other in reversed(runs[-_TRADING_PARTNERS:]):
        other_size = sum(lengths[row] for row in other)
        for given, taken in itertools.product([None, *run[:_OFFERS]], [None, *other[:_OFFERS]]):
            gain = (0 if taken is None else lengths[taken]) - (0 if given is None else lengths[given])
            before = miss(size, run) + miss(other_size, other)
            if other is not run and miss(size + gain, run) + miss(other_size - gain, other) < before:
                for row, source, destination in ((given, run, other), (taken, other, run)):
                    if row is not None:
                        source.remove(row)
                        destination.append(row)
                return True
    return False


def kept_records(
    receipts: Mapping[str, Sequence[Receipt]], rejected: set[str]
) -> tuple[dict[str, NDArray[np.bool_]], list[Reject]]:
    """Says of each split's records whether they stay, and names those that go because a copy is held out.

    The test split keeps its copy before validation, and a later fold before an earlier one.
    """
    kept, skipped = {}, list[Reject]()
    held_out = pa.schema({"pixels": pa.string(), "id": pa.string()}).empty_table()
    for split in sorted(receipts, key=split_order, reverse=True):
        parts = [
            own.rows.select([name for name in _COLUMNS if name in own.rows.column_names]) for own in receipts[split]
        ]
        rows = pa.concat_tables(parts, promote_options="permissive")
        kept[split] = ~pc.is_in(rows["input"], pa.array(rejected, pa.string())).to_numpy()
        if not {"digest", "blank"} <= set(rows.column_names):  # they are no images
            continue
        digests = [rows[name].cast(pa.string()) for name in ("plain_digest", "digest") if name in rows.column_names]
        counts = kept[split] & rows["label"].is_valid().to_numpy() & ~rows["blank"].fill_null(True).to_numpy()
        pixels = pc.if_else(counts, pc.coalesce(*digests), None)
        copy_at = pc.index_in(pixels, held_out["pixels"], skip_nulls=True)
        if (is_copy := _whole_cases(rows, copy_at.is_valid().to_numpy(), pixels.is_valid().to_numpy())).any():
            kept[split] &= ~is_copy
            skipped += _named(rows.append_column("copy", held_out["id"].take(copy_at)), is_copy, kept[split])
        held_out = pa.concat_tables([held_out, pa.table({"pixels": pixels, "id": rows["id"]}).filter(kept[split])])
    return kept, skipped


def _whole_cases(rows: pa.Table, is_copy: NDArray[np.bool_], counts: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """A volume goes or stays with all its slabs, by what most of them are."""
    if "case" not in rows.column_names:
        return is_copy
    cases = pc.dictionary_encode(rows["case"].combine_chunks()).indices.to_numpy()
    return (2 * np.bincount(cases, is_copy) > np.bincount(cases, counts))[cases]


def _named(rows: pa.Table, is_copy: NDArray[np.bool_], is_kept: NDArray[np.bool_]) -> list[Reject]:
    """Names the input if nothing of it is left, and otherwise the record."""
    left = set(rows["input"].filter(is_kept).unique().to_pylist())
    copies = {
        row["id" if row["input"] in left else "input"]: row["copy"]
        for row in rows.filter(is_copy).to_pylist()
        if row["copy"]
    }
    reason = "its pixels are held out in another record ({}), so training on it would leak"
    return [Reject(name, "skipped", reason.format(copy)) for name, copy in copies.items()]
