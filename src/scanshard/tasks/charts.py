"""Charts as plain data. A task says what to show, and the reports draw it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from scanshard.tasks.metrics import Finding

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
    percentages = {split: 100 * each[shown] for split, each in shares.items()}
    return Bars(title, "% of the split", [names[at] for at in shown], percentages)


def roc(title: str, finding: Finding) -> Plot:
    """The ROC curve, with a mark where the threshold puts the model."""
    from sklearn.metrics import roc_curve

    found = finding.metrics(np.ones(len(finding.scores)))
    fpr, tpr, _ = roc_curve(finding.positive[finding.known], finding.scores[finding.known])
    curve = Series(fpr, tpr, label=f"AUC {found['auc']:.3f}")
    mark = Series([1 - found["specificity"]], [found["sensitivity"]], "mark", "where it decides")
    return Plot(title, "1 - specificity", "sensitivity", [DIAGONAL, curve, mark])


def calibration(finding: Finding) -> Plot:
    from sklearn.calibration import calibration_curve

    bins = min(max(finding.known.sum() // 10, 3), 10)
    observed, predicted = calibration_curve(
        finding.positive[finding.known], finding.scores[finding.known], n_bins=bins, strategy="quantile"
    )
    points = Series(predicted, observed, "joined points")
    return Plot("Calibration", "predicted probability", "share that is positive", [DIAGONAL, points])
