"""The separate objects of a mask that is held as runs."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from scanshard.formats.runs import Integers, Runs, counting_from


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
        first = np.searchsorted(ends, starts + height, side="right")  # of those beside it, in the next column
        counts = np.searchsorted(starts, ends + height) - first
        pairs = np.repeat(np.arange(len(starts)), counts), counting_from(first, counts)
        graph = coo_array((np.ones(counts.sum(), bool), pairs), shape=(len(starts),) * 2)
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
        first = np.searchsorted(other.ends, self.starts, side="right")
        counts = np.searchsorted(other.starts, self.ends) - first
        ours, theirs = np.repeat(np.arange(len(counts)), counts), counting_from(first, counts)
        lengths = np.minimum(self.ends[ours], other.ends[theirs]) - np.maximum(self.starts[ours], other.starts[theirs])
        many = len(other.numbers) + 1
        pairs, places = np.unique(self.numbers[ours] * many + other.numbers[theirs], return_inverse=True)
        return pairs // many, pairs % many, np.bincount(places, lengths).astype(np.int64)

    def matches(self, other: "Objects") -> int:
        """Counts the pairs that share over half of their union. No object can be in two such pairs."""
        ours, theirs, shared = self.shared_with(other)
        return int((3 * shared > self.areas[ours] + other.areas[theirs]).sum())
