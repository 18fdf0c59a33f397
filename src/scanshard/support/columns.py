"""Holds millions of paths in Arrow, and what is known about them once for all the paths that are alike."""

from array import array
from bisect import bisect_left
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Generic, TypeVar, overload

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

T = TypeVar("T")
U = TypeVar("U")
Positions = NDArray[np.int32]

_AT_ONCE = 2**14


class Names(Sequence[str]):
    """Some of the texts of an Arrow array. Taking a part of them copies no text.

    >>> list(Names.of(["a", "b", "c"]).take([2, 0]))
    ['c', 'a']
    """

    def __init__(self, texts: pa.LargeStringArray, rows: Positions) -> None:
        self._texts, self._rows, self._last = texts, rows, 0
        _, offsets, content = texts.buffers()
        self._at, self._offsets, self._content = rows.data, memoryview(offsets).cast("q"), memoryview(content)

    @classmethod
    def of(cls, names: Iterable[str]) -> "Names":
        if isinstance(names, Names):
            return names
        content, offsets = bytearray(), array("q", [0])
        for name in names:
            content += name.encode()
            offsets.append(len(content))
        texts = pa.LargeStringArray.from_buffers(len(offsets) - 1, pa.py_buffer(offsets), pa.py_buffer(content))
        return cls(texts, np.arange(len(texts), dtype=np.int32))

    def take(self, rows: Sequence[int] | NDArray[Any] | slice) -> "Names":
        """`rows` are positions, or an array that says of each name whether it is kept."""
        return Names(self._texts, self._rows[rows if isinstance(rows, np.ndarray | slice) else np.array(rows, int)])

    def as_arrow(self) -> pa.LargeStringArray:
        is_whole = len(self) == len(self._texts) and bool((np.diff(self._rows) > 0).all())
        return self._texts if is_whole else self._texts.take(self._rows)

    def order(self) -> Positions:
        return pc.sort_indices(self.as_arrow()).to_numpy().astype(np.int32)

    def matching(self, pattern: str) -> Positions:
        """The positions of the names in which a regular expression is found, whatever their case."""
        found = pc.match_substring_regex(self._texts, pattern, ignore_case=True).to_numpy(zero_copy_only=False)
        return np.flatnonzero(found[self._rows]).astype(np.int32)

    def position(self, name: str) -> int:
        """Finds a name among sorted ones, or returns -1. It is quickest when they are asked for in their order."""
        at = self._last + 1
        if at >= len(self) or self[at] != name:
            at = bisect_left(self, name)
            if at == len(self) or self[at] != name:
                return -1
        self._last = at
        return at

    def positions(self, names: Sequence[str]) -> Positions:
        if isinstance(names, Names) and names._texts is self._texts:
            found = np.full(len(self._texts), -1, np.int32)
            found[self._rows] = np.arange(len(self), dtype=np.int32)
            return found[names._rows]
        return np.fromiter(map(self.position, names), np.int32, len(names))

    def below(self, folder: str) -> range:
        """The positions of the sorted paths that lie in a folder or deeper. The folder `.` holds all of them."""
        if folder == ".":
            return range(len(self))
        return range(bisect_left(self, f"{folder}/"), bisect_left(self, f"{folder}0"))  # 0 follows the slash

    @cached_property
    def parents(self) -> "ByPath[str]":
        """The folder of each path, with its closing slash."""
        codes: dict[str, int] = {}
        found = (codes.setdefault(path[: path.rfind("/") + 1], len(codes)) for path in self)
        each = np.fromiter(found, np.int32, len(self))
        return ByPath(self.take(slice(None)), list(codes), each)

    def __len__(self) -> int:
        return len(self._rows)

    def __iter__(self) -> Iterator[str]:
        for start in range(0, len(self), _AT_ONCE):
            yield from self[start : start + _AT_ONCE]

    @overload
    def __getitem__(self, row: int) -> str: ...
    @overload
    def __getitem__(self, row: slice) -> list[str]: ...
    def __getitem__(self, row: int | slice) -> str | list[str]:
        if isinstance(row, slice):
            return self._texts.take(self._rows[row]).to_pylist()
        at = self._at[row]
        return str(self._content[self._offsets[at] : self._offsets[at + 1]], "utf-8")


@dataclass(frozen=True, eq=False)
class ByPath(Generic[T]):
    """A value for each path. Paths that are alike, such as a series' slices, share one value.

    >>> list(ByPath.of([("a", 1), ("b", 2), ("c", 1)]).where(lambda value: value == 1))
    [('a', 1), ('c', 1)]
    """

    paths: Names
    values: list[T]
    codes: Positions  # of each path's value

    @classmethod
    def of(cls, pairs: Iterable[tuple[str, T]]) -> "ByPath[T]":
        values, codes, known = list[T](), array("i"), dict[int, int]()

        def paths() -> Iterator[str]:
            for path, value in pairs:
                codes.append(known.setdefault(id(value), len(values)))
                if len(known) > len(values):
                    values.append(value)
                yield path

        return cls(Names.of(paths()), values, np.array(codes, np.int32))

    def take(self, rows: Sequence[int] | NDArray[Any]) -> "ByPath[T]":
        rows = rows if isinstance(rows, np.ndarray) else np.array(rows, int)
        kept, codes = _distinct(self.codes[rows])
        return ByPath(self.paths.take(rows), [self.values[code] for code in kept], codes)

    def column(self, of: Callable[[T], Any], dtype: Any) -> NDArray[Any]:
        """A number for each path, from its value."""
        return np.fromiter(map(of, self.values), dtype, len(self.values))[self.codes]

    def where(self, test: Callable[[T], Any]) -> "ByPath[T]":
        is_kept = self.column(lambda value: bool(test(value)), bool)
        return self if is_kept.all() else self.take(is_kept)

    def without(self, paths: Iterable[str]) -> "ByPath[T]":
        unwanted = pa.array(paths, pa.large_string())
        return self.take(~np.asarray(pc.is_in(self.paths.as_arrow(), unwanted))) if len(unwanted) else self

    def map(self, change: Callable[[T], U]) -> "ByPath[U]":
        return ByPath(self.paths, list(map(change, self.values)), self.codes)

    def divided(self, codes: NDArray[Any], change: Callable[[T, int], U]) -> "ByPath[U]":
        """Gives paths that differ in another number, from -1 up, their own values. `change` gets both."""
        pairs, own = _distinct(self.codes.astype(np.int64) << 32 | (codes + 1))
        return ByPath(self.paths, [change(self.values[pair >> 32], pair % 2**32 - 1) for pair in pairs], own)

    def counts(self) -> list[int]:
        """How many paths have each value."""
        return np.bincount(self.codes, minlength=len(self.values)).tolist()

    def examples(self) -> Names:
        """The first path of each value."""
        firsts = np.zeros(len(self.values), np.int32)
        firsts[self.codes[::-1]] = np.arange(len(self), dtype=np.int32)[::-1]
        return self.paths.take(firsts)

    def __len__(self) -> int:
        return len(self.paths)

    def __iter__(self) -> Iterator[tuple[str, T]]:
        return zip(self.paths, map(self.values.__getitem__, self.codes.data), strict=True)


def _distinct(numbers: NDArray[Any]) -> tuple[list[int], Positions]:
    encoded = pc.dictionary_encode(pa.array(numbers))
    return encoded.dictionary.to_pylist(), encoded.indices.to_numpy()


class PositionsByKey:
    """Finds the names that have a key. It keeps only a hash of each key, and works out the key again to be sure.

    >>> PositionsByKey(["ab", "c", "de"], len)[2]
    [0, 2]
    """

    def __init__(self, names: Sequence[str], key_of: Callable[[str], Hashable]) -> None:
        self._names, self._key_of = names, key_of
        hashes = np.fromiter(map(hash, map(key_of, names)), np.int64, len(names))
        self._order = np.argsort(hashes, kind="stable").astype(np.int32)
        self._hashes = hashes[self._order]

    def __getitem__(self, key: Hashable) -> list[int]:
        return list(self._having(key))

    def __contains__(self, key: Hashable) -> bool:
        return next(self._having(key), None) is not None

    def _having(self, key: Hashable) -> Iterator[int]:
        first, stop = self._hashes.searchsorted(hash(key)), self._hashes.searchsorted(hash(key), "right")
        return (at for at in self._order[first:stop].data if self._key_of(self._names[at]) == key)
