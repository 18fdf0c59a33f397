"""What the charts of a task show. The reports give them their style, and they need no import of Matplotlib here."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from scanshard.support.messages import short
from scanshard.tasks.metrics import Finding

MOST_CHARTS = 24  # of one sort, such as a curve for each label
_MOST_BARS, _NAMED_CLASSES = 20, 12
GREY = "#8795a4"
_MARKS: dict[str, dict[str, Any]] = {
    "line": {"color": "C0"},
    "joined points": {"marker": "o", "color": "C0"},
    "points": {"linestyle": "", "marker": "o", "markersize": 3, "alpha": 0.5, "color": "C0"},
    "mark": {"linestyle": "", "marker": "o", "color": "C1", "clip_on": False},
    "guide": {"linestyle": "--", "color": GREY},
}


class Chart(NamedTuple):
    """A chart's labels, and a function that draws on its axes."""

    title: str
    x: str
    y: str
    draw: Callable[[Any], Any]
    height: float = 3.0


class Series(NamedTuple):
    """Points on a plot. A guide is a grey line to compare with."""

    x: Any
    y: Any
    style: Literal["line", "joined points", "points", "mark", "guide"] = "line"
    label: str | None = None


def plot(title: str, x: str, y: str, series: Sequence[Series]) -> Chart:
    def draw(axes: Any) -> None:
        for each in series:
            axes.plot(each.x, each.y, label=each.label, **_MARKS[each.style])

    return Chart(title, x, y, draw)


def histogram(title: str, x: str, values: Mapping[str, NDArray[Any]], limits: tuple[int, int] | None = None) -> Chart:
    def draw(axes: Any) -> None:
        axes.hist(list(values.values()), 30, range=limits, stacked=True, label=list(values))

    return Chart(title, x, "records", draw)


def bars(title: str, y: str, names: Sequence[str], heights: Mapping[str, NDArray[Any]]) -> Chart:
    """A group of bars for each name."""

    def draw(axes: Any) -> None:
        width, places = 0.8 / len(heights), np.arange(len(names))
        for position, (label, own) in enumerate(heights.items()):
            axes.bar(places + (position + 0.5) * width - 0.4, own, width, label=label)
        axes.set_xticks(places, [short(name, 14) for name in names])

    return Chart(title, "", y, draw)


def confusion(counts: NDArray[Any], names: Sequence[str]) -> Chart:
    def draw(axes: Any) -> None:
        shares = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
        axes.imshow(shares, cmap="Blues", aspect="auto", vmin=0, vmax=1)
        if len(names) <= _NAMED_CLASSES:
            for axis in (axes.xaxis, axes.yaxis):
                axis.set_ticks(range(len(names)), [short(name, 14) for name in names])
            for (row, column), count in np.ndenumerate(counts):
                colour = "white" if shares[row, column] > 0.55 else "black"
                axes.text(column, row, count, ha="center", va="center", color=colour)

    return Chart("Confusion matrix", "predicted", "true", draw, 3.0 if len(names) < 6 else 4.2)


def roc(title: str, finding: Finding) -> Chart:
    """The ROC curve, with a mark where the threshold puts the model."""
    found = finding.metrics(np.ones(len(finding.scores)))
    order = np.argsort(-finding.scores[finding.known])
    scores, is_positive = finding.scores[finding.known][order], finding.positive[finding.known][order]
    last_of_ties = np.diff(scores, append=-np.inf) != 0
    fpr, tpr = (np.append(0, np.cumsum(own)[last_of_ties] / own.sum()) for own in (~is_positive, is_positive))
    curve = Series(fpr, tpr, label=f"AUC {found['auc']:.3f}")
    mark = Series([1 - found["specificity"]], [found["sensitivity"]], "mark", "where it decides")
    return plot(title, "1 - specificity", "sensitivity", [Series([0, 1], [0, 1], "guide"), curve, mark])


def calibration(finding: Finding) -> Chart:
    """Each point is a bin with about as many records as any other."""
    truth, scores = finding.positive[finding.known], finding.scores[finding.known]
    edges = np.quantile(scores, np.linspace(0, 1, min(max(len(truth) // 10, 3), 10) + 1)[1:-1])
    bins = np.unique(edges.searchsorted(scores), return_inverse=True)[1]
    observed, predicted = (np.bincount(bins, own) / np.bincount(bins) for own in (truth, scores))
    series = Series([0, 1], [0, 1], "guide"), Series(predicted, observed, "joined points")
    return plot("Calibration", "predicted probability", "share that is positive", series)


def share_bars(noun: str, names: Sequence[str], shares: Mapping[str, NDArray[Any]]) -> Chart:
    """Each split's share of the commonest classes or labels."""
    shown = np.sort(np.argsort(-np.sum(list(shares.values()), axis=0))[:_MOST_BARS])
    title = f"{noun.capitalize()} in each split" if len(shown) == len(names) else f"The {_MOST_BARS} commonest {noun}"
    percentages = {split: 100 * each[shown] for split, each in shares.items()}
    return bars(title, "% of the split", [names[at] for at in shown], percentages)
