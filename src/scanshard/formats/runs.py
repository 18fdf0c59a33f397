"""A mask as runs down its columns, as in the competitions' RLE, and its objects. No step makes the whole mask."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from scanshard.support import limits

Integers = NDArray[np.int64]

SEVERAL_RUNS = re.compile(r"\d+ +\d+(?: +\d+ +\d+){2,}+")  # three pairs or more, which are hardly anything but RLE
_AS_ZEROS_AND_SPACES = bytes.maketrans(b"123456789\t\n\r\f\v", b"0" * 9 + b" " * 5)


@dataclass(frozen=True, eq=False)
class Runs:
    """Half-open ranges of `x * height + y`: sorted, and neither touching nor overlapping."""

    starts: Integers
    ends: Integers

    @classmethod
    def merged(cls, starts: NDArray[Any], ends: NDArray[Any]) -> Self:
        """The union of any ranges."""
        filled = ends > starts
        starts, ends = starts[filled].astype(np.int64), ends[filled].astype(np.int64)
        order = np.argsort(starts, kind="stable")
        starts, reach = starts[order], np.maximum.accumulate(ends[order])
        if not len(starts):
            return cls(starts, reach)
        gaps = starts[1:] > reach[:-1]
        return cls(starts[np.append(True, gaps)], reach[np.append(gaps, True)])

    @classmethod
    def union(cls, parts: Iterable["Runs"]) -> Self:
        pairs = [(np.zeros(0, np.int64),) * 2, *((part.starts, part.ends) for part in parts)]
        return cls.merged(*(np.concatenate(side) for side in zip(*pairs, strict=True)))

    @classmethod
    def parse(cls, text: str) -> Self:
        """From one-based `start length` pairs. Raises `ValueError` with the cause.

        >>> Runs.parse("2 2").mask(2, 3).tolist()
        [[0, 1, 0], [1, 0, 0]]
        """
        if len(text) > limits.MAX_RLE_RUNS * 24 or text.count(" ") > limits.MAX_RLE_RUNS * 2:
            raise ValueError(f"it is over the limit of {limits.MAX_RLE_RUNS:,} runs")
        masked = text.encode(errors="replace").translate(_AS_ZEROS_AND_SPACES)  # far quicker than the search
        may_be_wrong = masked.translate(None, b"0 ") or b"0" * 16 in masked
        if may_be_wrong and (stray := re.search(r"[^0-9\s]\S{0,9}|[0-9]{16}", text, re.ASCII)):
            raise ValueError(f"'{stray[0]}' is not a pixel number")
        numbers = np.fromstring(text, np.int64, sep=" ") if b"0" in masked else np.zeros(0, np.int64)
        if len(numbers) % 2:
            cut = "; Excel cuts a cell at this length" if 32_750 <= len(text) <= 32_767 else ""
            raise ValueError(f"it has an odd count of numbers, so it may be cut short{cut}")
        starts, lengths = numbers[0::2] - 1, numbers[1::2]
        if (starts < 0).any() or (lengths <= 0).any():
            raise ValueError("it has a 0, where pixels are counted from 1 and runs are not empty")
        order = np.argsort(starts, kind="stable")
        if (starts[order][1:] < (starts + lengths)[order][:-1]).any():
            raise ValueError("its runs overlap")
        return cls.merged(starts, starts + lengths)

    @classmethod
    def of_columns(cls, columns: NDArray[np.bool_], first: int = 0) -> Self:
        """From a mask laid out width x height, whose first pixel is number `first`."""
        edges = np.flatnonzero(np.diff(columns.ravel(), prepend=False, append=False)) + first
        return cls(edges[0::2], edges[1::2])

    def text(self) -> str:
        numbers = np.stack([self.starts + 1, self.ends - self.starts], axis=1).ravel().tolist()
        return str(numbers)[1:-1].replace(",", "")  # twice as quick as joining them

    def __len__(self) -> int:
        return len(self.starts)

    @property
    def area(self) -> int:
        return int((self.ends - self.starts).sum())

    def overlap(self, other: "Runs") -> int:
        return self.area + other.area - Runs.union([self, other]).area

    def without(self, other: "Runs") -> "Runs":
        end = np.iinfo(np.int64).max
        gaps = Runs.union([Runs(np.append(0, self.ends), np.append(self.starts, end)), other])
        return Runs.merged(np.append(0, gaps.ends), np.append(gaps.starts, end))

    def segments(self, height: int, x: int, y: int, width: int, tall: int) -> tuple[Integers, Integers, Integers]:
        """The column, top and bottom of each piece of a run inside a box, relative to the box's corner."""
        tops = np.arange(x, x + width, dtype=np.int64) * height + y
        bottoms = tops + min(tall, height - y)
        columns, runs = _overlaps(tops, bottoms, self) if y < height and tall > 0 else (tops[:0], tops[:0])
        starts, ends = np.maximum(self.starts[runs], tops[columns]), np.minimum(self.ends[runs], bottoms[columns])
        return columns, starts - tops[columns], ends - tops[columns]

    def crop(self, height: int, x: int, y: int, width: int, tall: int) -> "Runs":
        """The runs of a box, as a mask of its own that is `tall` high."""
        columns, tops, bottoms = self.segments(height, x, y, width, tall)
        return Runs.merged(columns * tall + tops, columns * tall + bottoms)

    def mask(self, height: int, width: int, downscale: int = 1) -> NDArray[np.uint8]:
        """A small mask as 0s and 1s. Downscaled, a pixel is on if half of what it covers is."""
        if not len(self):
            return np.zeros((height // downscale, width // downscale), np.uint8)
        columns, tops, bottoms = self.segments(height, 0, 0, width, height)
        if downscale == 1:  # each edge flips all below it, in eight columns at a time
            flips = np.zeros((height + 1, width + -width % 8), np.uint8)
            flips[tops, columns] = 1
            flips[bottoms, columns] ^= 1
            return np.bitwise_xor.accumulate(flips[:-1].view(np.uint64)).view(np.uint8)[:, :width]
        steps = np.zeros((height + 1, width // downscale), np.int16)
        np.add.at(steps, (tops, columns // downscale), 1)
        np.add.at(steps, (bottoms, columns // downscale), -1)
        covered = np.cumsum(steps[:-1], axis=0, dtype=np.int16)
        return (2 * covered.reshape(-1, downscale, covered.shape[1]).sum(axis=1) >= downscale**2).astype(np.uint8)


def runs_by_value(codes: NDArray[Any], left: int, top: int, height: int) -> Iterator[tuple[int, Runs]]:
    """Each value but 0 in a part of a mask that is `height` high, with its runs in the whole mask."""
    begins = np.ones(codes.shape, bool)
    np.not_equal(codes[1:], codes[:-1], out=begins[1:])
    firsts = np.flatnonzero(begins.T)
    (columns, rows), lengths = np.divmod(firsts, len(codes)), np.diff(firsts, append=codes.size)
    starts, values = (columns + left) * height + rows + top, codes[rows, columns]
    order = np.argsort(values, kind="stable")
    for own in np.split(order, np.flatnonzero(np.diff(values[order])) + 1):
        if values[own[0]]:
            yield int(values[own[0]]), Runs.merged(starts[own], starts[own] + lengths[own])


def _overlaps(starts: Integers, ends: Integers, other: "Runs | Objects") -> tuple[Integers, Integers]:
    """The positions of each pair of a range and one of the other's runs that overlap."""
    first = np.searchsorted(other.ends, starts, side="right")
    counts = np.searchsorted(other.starts, ends) - first
    return np.repeat(np.arange(len(starts)), counts), counting_from(first, counts)


def counting_from(firsts: Integers, counts: Integers) -> Integers:
    """
    >>> counting_from(np.array([5, 0, 2]), np.array([2, 0, 3])).tolist()
    [5, 6, 2, 3, 4]
    """
    return np.arange(counts.sum()) + np.repeat(firsts - (np.cumsum(counts) - counts), counts)


@dataclass(frozen=True)
class Objects:
    """Runs that each lie within one column, with the number of their object. Pixels join side to side."""

    starts: Integers
    ends: Integers
    numbers: Integers
    height: int

    @classmethod
    def of(cls, runs: Runs, height: int, width: int) -> Self:
        from scipy.sparse import coo_array, csgraph

        columns, tops, bottoms = runs.segments(height, 0, 0, width, height)
        starts, ends = columns * height + tops, columns * height + bottoms
        pairs = _overlaps(starts + height, ends + height, Runs(starts, ends))  # with those beside, in the next column
        graph = coo_array((np.ones(len(pairs[0]), bool), pairs), shape=(len(starts),) * 2)
        return cls(starts, ends, csgraph.connected_components(graph, directed=False)[1].astype(np.int64), height)

    @property
    def areas(self) -> Integers:
        return np.bincount(self.numbers, self.ends - self.starts).astype(np.int64)

    @property
    def runs(self) -> Runs:
        return Runs.merged(self.starts, self.ends)

    def only(self, is_kept: NDArray[np.bool_]) -> "Objects":
        own = is_kept[self.numbers]
        return Objects(self.starts[own], self.ends[own], (np.cumsum(is_kept) - 1)[self.numbers[own]], self.height)

    def shapes(self) -> Iterator[Any]:
        """Each object's exact outline, along the edges of its pixels."""
        import shapely

        columns, tops = np.divmod(self.starts, self.height)
        bottoms, order = tops + self.ends - self.starts, np.argsort(self.numbers, kind="stable")
        for own in np.split(order, np.cumsum(np.bincount(self.numbers)))[:-1]:
            boxes = shapely.box(columns[own], tops[own], columns[own] + 1, bottoms[own])
            yield shapely.simplify(shapely.union_all(boxes), 0)

    def shared_with(self, other: "Objects") -> tuple[Integers, Integers, Integers]:
        """Each pair of objects that overlap: the number of ours, that of the other's, and the pixels in both."""
        ours, theirs = _overlaps(self.starts, self.ends, other)
        lengths = np.minimum(self.ends[ours], other.ends[theirs]) - np.maximum(self.starts[ours], other.starts[theirs])
        many = len(other.numbers) + 1
        pairs, places = np.unique(self.numbers[ours] * many + other.numbers[theirs], return_inverse=True)
        return pairs // many, pairs % many, np.bincount(places, lengths).astype(np.int64)

    def matches(self, other: "Objects") -> int:
        """Counts the pairs that share over half of their union. No object can be in two such pairs."""
        ours, theirs, shared = self.shared_with(other)
        return int((3 * shared > self.areas[ours] + other.areas[theirs]).sum())
