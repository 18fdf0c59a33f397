"""The form in which every format of slide is read: one picture at several sizes, with its scale and channels."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from scanshard.support import storage

Box: TypeAlias = tuple[int, int, int, int]  # left, top, right, bottom
Scale: TypeAlias = tuple[float, float]  # across, and down

_PLAUSIBLE_MPP = 0.005, 64  # outside this, a number is a default for printing and no microscope's
_LARGEST_GAP_BYTES = 64 * 2**10  # cheaper to read through than to ask again


@dataclass(frozen=True)
class Level:
    """The picture at one size.

    `read` gives the rows x columns x channels of a box inside the level, with its second argument as the value of what
    the scanner left out. `jpegs` gives the file's own JPEG of each box, or None for a box that is not just one tile.
    """

    height: int
    width: int
    factor: float  # full-resolution pixels to one of its own
    segment: tuple[int, int]  # the height and width of the smallest piece that can be read by itself
    read: Callable[[Box, float], NDArray[Any]]
    jpegs: Callable[[Sequence[Box]], Sequence[bytes | None]] | None = None


@dataclass(frozen=True)
class Pyramid:
    """A slide's tissue. Its label and its overview are never among the levels."""

    levels: Sequence[Level]  # the largest first
    channels: int
    dtype: np.dtype[Any]
    mpp: Scale | None = None  # microns a pixel at full resolution
    is_lossy: bool = False
    channel_names: tuple[str, ...] = ()
    guess: str = ""  # what had to be assumed about its channels
    offset: tuple[int, int] = (0, 0)  # of the picture, in a larger frame whose empty margin is cut off

    @property
    def height(self) -> int:
        return self.levels[0].height

    @property
    def width(self) -> int:
        return self.levels[0].width


def plausible_mpp(across: float, down: float) -> Scale | None:
    """
    >>> plausible_mpp(0.25, 0.25), plausible_mpp(25_400 / 72, 25_400 / 72)
    ((0.25, 0.25), None)
    """
    return (across, down) if all(_PLAUSIBLE_MPP[0] <= side <= _PLAUSIBLE_MPP[1] for side in (across, down)) else None


def fetch_ranges(path: str, ranges: Sequence[tuple[int, int]]) -> list[memoryview]:
    """The bytes at each start and length, with neighbours fetched in one request."""
    requests: list[list[int]] = []
    for start, length in sorted(each for each in ranges if each[1]):
        if requests and start <= requests[-1][1] + _LARGEST_GAP_BYTES:
            requests[-1][1] = max(requests[-1][1], start + length)
        else:
            requests.append([start, start + length])
    fetched = [memoryview(storage.read_bytes(path, start, end - start)) for start, end in requests]
    owners = np.searchsorted([start for start, _ in requests], [start for start, _ in ranges], side="right") - 1
    return [
        fetched[owner][start - requests[owner][0] :][:length] if length else memoryview(b"")
        for (start, length), owner in zip(ranges, owners, strict=True)
    ]


def paste(target: NDArray[Any], piece: NDArray[Any], x: int, y: int) -> None:
    """Copies as much of a piece as falls on the target. Its corner is at `x` and `y`, which may be negative."""
    shown = piece[max(-y, 0) : len(target) - y, max(-x, 0) : target.shape[1] - x]
    target[max(y, 0) :, max(x, 0) :][: len(shown), : shown.shape[1]] = shown
