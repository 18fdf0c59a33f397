"""A listing in columns, so that millions of files take little more memory than their paths."""

import dataclasses
import itertools
import operator
from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self, overload

import numpy as np
from numpy.typing import NDArray

from scanshard.support.lookup import SortedNames
from scanshard.support.storage.base import ChecksummedFile, FileInfo

UNKNOWN = -1  # as a checksum or a row

_LOW_BITS = 62  # a version is too long for one column
_AT_ONCE = 2**14


@dataclass(frozen=True, eq=False)
class Files(Sequence[FileInfo]):
    """Files in the order of their paths. Each `FileInfo` is made when it is asked for."""

    paths: list[str]
    sizes: NDArray[np.int64]
    highs: NDArray[np.int64]  # the two halves of each version
    lows: NDArray[np.int64]
    checksums: NDArray[np.int64]  # where the listing gave them

    @classmethod
    def of(cls, files: Iterable[FileInfo]) -> "Files":
        if isinstance(files, Files):
            return files
        paths, numbers, low = [], array("q"), (1 << _LOW_BITS) - 1
        for file in files:
            path, size, version = file
            paths.append(path)
            checksum = file.crc32c if isinstance(file, ChecksummedFile) else UNKNOWN
            numbers.extend((size, version >> _LOW_BITS, version & low, checksum))
        found = cls(paths, *np.frombuffer(numbers, np.int64).reshape(-1, 4).T)
        is_sorted = all(map(operator.le, paths, itertools.islice(paths, 1, None)))
        return found if is_sorted else found.take(np.array(sorted(range(len(paths)), key=paths.__getitem__)))

    def take(self, rows: NDArray[Any]) -> Self:
        paths = list(map(self.paths.__getitem__, rows.data))
        return type(self)(paths, self.sizes[rows], self.highs[rows], self.lows[rows], self.checksums[rows])

    def only(self, paths: Iterable[str]) -> Self:
        """Returns the files with these paths, all of which must be in the listing."""
        return self.take(self.rows_of(sorted(paths)))

    def without(self, rows: Sequence[int] | NDArray[Any]) -> Self:
        return self.take(np.delete(np.arange(len(self)), rows)) if len(rows) else self

    def with_versions(self, versions: dict[int, int]) -> Self:
        """Gives the files in some rows other versions."""
        if not versions:
            return self
        highs, lows = self.highs.copy(), self.lows.copy()
        for row, version in versions.items():
            highs[row], lows[row] = divmod(version, 1 << _LOW_BITS)
        return dataclasses.replace(self, highs=highs, lows=lows)

    def row_of(self, path: str) -> int:
        """Returns the row of a path, or `UNKNOWN` if there is no such file."""
        return self._names.position(path)

    def rows_of(self, paths: Sequence[str]) -> NDArray[np.int64]:
        return np.fromiter(map(self._names.position, paths), np.int64, len(paths))

    def versions(self, rows: slice | NDArray[Any]) -> list[int]:
        return [
            high << _LOW_BITS | low
            for high, low in zip(self.highs[rows].tolist(), self.lows[rows].tolist(), strict=True)
        ]

    def in_parts(self) -> Iterator[tuple[list[str], list[int], list[int]]]:
        """Yields the paths, sizes and versions of some thousands of files at a time."""
        for rows in (slice(start, start + _AT_ONCE) for start in range(0, len(self), _AT_ONCE)):
            yield self.paths[rows], self.sizes[rows].tolist(), self.versions(rows)

    def __len__(self) -> int:
        return len(self.paths)

    def __iter__(self) -> Iterator[FileInfo]:
        return (file for part in self.in_parts() for file in map(FileInfo, *part))

    @overload
    def __getitem__(self, row: int) -> FileInfo: ...
    @overload
    def __getitem__(self, row: slice) -> list[FileInfo]: ...
    def __getitem__(self, row: int | slice) -> FileInfo | list[FileInfo]:
        if isinstance(row, slice):
            return list(map(FileInfo, self.paths[row], self.sizes[row].tolist(), self.versions(row)))
        return FileInfo(self.paths[row], int(self.sizes[row]), int(self.highs[row]) << _LOW_BITS | int(self.lows[row]))

    @cached_property
    def _names(self) -> SortedNames:
        return SortedNames(self.paths)
