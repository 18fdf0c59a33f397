"""A listing in columns, so that millions of files take little more memory than their paths."""

import dataclasses
import re
from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self, TypeVar, overload

import numpy as np
from numpy.typing import NDArray

from scanshard.support.columns import Names, Positions
from scanshard.support.storage.base import UNREADABLE, ChecksummedFile, FileInfo

T = TypeVar("T")

UNKNOWN = -1  # as a checksum or a row

_LOW_BITS = 62  # a version is too long for one column
_AT_ONCE = 2**14


def is_utf8(path: str) -> bool:
    """Whether a listing can hold the path. Python spells other bytes as surrogates."""
    return path.isascii() or not re.search("[\ud800-\udfff]", path)


@dataclass(frozen=True, eq=False)
class Files(Sequence[FileInfo]):
    """Files in the order of their paths. Each `FileInfo` is made when it is asked for."""

    paths: Names
    sizes: NDArray[np.int64]
    highs: NDArray[np.int64]  # the two halves of each version
    lows: NDArray[np.int64]
    checksums: NDArray[np.int64]  # where the listing gave them

    @classmethod
    def of(cls, files: Iterable[FileInfo]) -> "Files":
        if isinstance(files, Files):
            return files
        numbers, low = array("q"), (1 << _LOW_BITS) - 1

        def path_of(file: FileInfo) -> str:
            checksum = file.crc32c if isinstance(file, ChecksummedFile) else UNKNOWN
            numbers.extend((file.size, file.version >> _LOW_BITS, file.version & low, checksum))
            return file.path

        paths = Names.of(map(path_of, files))
        return cls(paths, *np.frombuffer(numbers, np.int64).reshape(-1, 4).T).take(paths.order())

    def take(self, rows: NDArray[Any]) -> Self:
        return type(self)(
            self.paths.take(rows), self.sizes[rows], self.highs[rows], self.lows[rows], self.checksums[rows]
        )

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
        return self.paths.position(path)

    def rows_of(self, paths: Sequence[str]) -> Positions:
        return self.paths.positions(paths)

    def path_like(self, path: str) -> str | None:
        """The readable file that has this path, whatever its case."""
        rows = [row for row in self.paths.matching(f"^{re.escape(path)}$") if self.sizes[row] != UNREADABLE]
        return self.paths[rows[-1]] if rows else None

    def sorted_out(self, patterns: Mapping[str, T]) -> tuple[Self, list[tuple[str, T]]]:
        """The files whose paths fit no pattern, and each other path with the value of a pattern that it fits."""
        found = {row: value for pattern, value in patterns.items() for row in self.paths.matching(pattern).tolist()}
        return self.without(list(found)), [(self.paths[row], value) for row, value in found.items()]

    def named(self, path: str) -> FileInfo:
        return self[self.row_of(path)]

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
