"""Charts as plain data. A task says what to show, and the reports draw it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

MOST_CHARTS = 24  # of one sort, such as a curve for each label
_MOST_BARS = 20


@dataclass(frozen=True)
class Series:
    """Points on a plot. A guide is a grey line to compare with."""

    x: Any
    y: Any
    style: Literal["line", "joined points", "points", "mark", "guide"] = "line"
    label: str = ""


@dataclass(frozen=True)
class Plot:
    """Lines and points on two axes."""

    title: str
    x: str
    y: str
    series: Sequence[Series]


@dataclass(frozen=True)
class Histogram:
    """The spread of one or more sets of values."""

    title: str
    x: str
    values: Mapping[str, NDArray[Any]]
    limits: tuple[float, float] | None = None


@dataclass(frozen=True)
class Bars:
    """A group of bars for each name."""

    title: str
    y: str
    names: Sequence[str]
    heights: Mapping[str, NDArray[Any]]


@dataclass(frozen=True)
class Confusion:
    """Counts of true classes against predicted ones."""

    counts: NDArray[Any]
    names: Sequence[str]


Chart: TypeAlias = Plot | Histogram | Bars | Confusion
DIAGONAL = Series([0, 1], [0, 1], "guide")


def share_bars(noun: str, names: Sequence[str], shares: Mapping[str, NDArray[Any]]) -> Bars:
    """Each split's share of the commonest classes or labels."""
    shown = np.sort(np.argsort(-np.sum(list(shares.values()), axis=0))[:_MOST_BARS])
    title = f"{noun.capitalize()} in each split" if len(shown) == len(names) else f"The {_MOST_BARS} commonest {noun}"
    return Bars(
        title,
        "% of the split",
        [names[at] for at in shown],
        {split: 100 * each[shown] for split, each in shares.items()},
    )
