"""The form in which every format of slide is read: one picture at several sizes, with its scale and channels."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

Box: TypeAlias = tuple[int, int, int, int]  # left, top, right, bottom
Scale: TypeAlias = tuple[float, float]  # across, and down

_PLAUSIBLE_MPP = 0.005, 64  # outside this, a number is a default for printing and no microscope's


class Level(Protocol):
    """The picture at one size."""

    @property
    def height(self) -> int: ...

    @property
    def width(self) -> int: ...

    @property
    def factor(self) -> float:
        """How many full-resolution pixels make one pixel of this level."""

    @property
    def segment(self) -> tuple[int, int]:
        """The height and width of the smallest piece that can be read by itself."""

    def read(self, box: Box, fill: float) -> NDArray[Any]:
        """Rows x columns x channels, of a box inside the level. What the scanner left out has the value `fill`."""

    def jpeg(self, box: Box) -> bytes | None:
        """The file's own JPEG of just this box, if it has one."""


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
