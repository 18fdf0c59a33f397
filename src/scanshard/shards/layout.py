"""Decides the final shards from the receipts.

Sizes are only estimated when tasks are planned. A task that hit the target has written its shard; what the
others wrote is joined, without recompression, into shards of the right size.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from scanshard.shards.manifest import shard_name
from scanshard.shards.receipts import Piece, Receipt
from scanshard.shards.writer import SIZE_TOLERANCE, is_near

_TRADING_PARTNERS = 64
_TRADING_ROUNDS = 8  # a trade can push its partner, which has had its turn, off the target
_OFFERS = 8  # records that each side of a trade puts up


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
