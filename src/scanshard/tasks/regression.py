"""One or several numbers for each record.

The network gives standard scores, so that numbers of any size train alike. They become the user's own units again
with the training data's `mean` and `deviation`.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from scanshard.fields.base import Truth
from scanshard.support.errors import ScanshardError, some_of
from scanshard.support.messages import figure
from scanshard.tasks import metrics
from scanshard.tasks.base import Decision, Measure, Outputs, RecordTask, Statistics, known_part, ops
from scanshard.tasks.charts import MOST_CHARTS, Chart, Series, histogram, plot

_AGREEMENT = 1.96  # deviations of the error that hold 95% of it


class Regression(RecordTask):
    """Huber's loss over the numbers that are known, which one mistyped value cannot dominate."""

    moves_image = False  # a size or a place is often the very thing that is measured
    headline = ("mae", "rmse", "r2")
    baseline_note = "The baseline always answers with the training mean."

    def statistics_of(self, truth: Truth) -> Statistics:
        known = [values[~np.isnan(values)] for values in truth.T]
        return {
            "mean": [float(values.mean()) if len(values) else 0.0 for values in known],
            "deviation": [float(values.std()) if len(set(values)) > 1 else 0.0 for values in known],
        }

    def check(self, truth: Truth, dataset: str) -> None:
        deviations = zip(self.target.names, self.statistics["deviation"], strict=True)
        if flat := [name for name, deviation in deviations if not deviation]:
            raise ScanshardError(
                f"The training data of {dataset} has fewer than two different values of {some_of(flat)}, so there is "
                "nothing to learn. Check the column, or leave it out of --label-column."
            )

    def losses(self, target: Any, logits: Any) -> Any:
        truth, known = known_part(target)
        mean, deviation = self._scale
        error = ops.abs(known * ((truth - mean) / deviation - logits))
        return ops.mean(ops.where(error < 1, error**2 / 2, error - 0.5), axis=1)

    def activate(self, logits: Any, ops: Any = ops) -> Any:
        mean, deviation = self._scale
        return logits * deviation + mean

    def head_by_name(self, weights: NDArray[Any]) -> NDArray[Any]:
        """In each number's own units."""
        mean, deviation = self._scale
        return np.vstack([weights[:-1] * deviation, weights[-1] * deviation + mean])

    def head_of_names(self, columns: NDArray[Any]) -> NDArray[Any]:
        mean, deviation = self._scale
        return np.vstack([columns[:-1], columns[-1] - mean]) / deviation

    def constant(self) -> Outputs:
        return np.array(self.statistics["mean"])

    def measure(self, truth: Truth, outputs: Outputs, decision: Decision) -> Measure:
        def of(weights: NDArray[Any]) -> dict[str, float]:
            pairs = zip(self.target.names, truth.T, outputs.T, strict=True)
            found = {name: _metrics(true, predicted, weights) for name, true, predicted in pairs}
            return metrics.by_label(found) if len(found) > 1 else found[self.target.names[0]]

        return Measure(of)

    def errors(self, truth: Truth, outputs: Outputs, decision: Decision) -> tuple[NDArray[Any], NDArray[np.bool_]]:
        errors = np.nanmean(np.abs(truth - outputs) / self._scale[1], axis=1)
        return errors, errors > np.median(errors)

    def heats(self, outputs: Outputs, decision: Decision) -> tuple[Sequence[str], Outputs]:
        return self.target.names[:1], outputs[:, :1]

    def heat_range(self, heats: Outputs) -> tuple[float, float]:
        return heats.min(), heats.max()

    def leading_outputs(self, outputs: Outputs) -> NDArray[np.int64]:
        """Numbers in different units cannot be compared, so it is the first."""
        return np.zeros(len(outputs), np.int64)

    def say(self, output: Outputs, decision: Decision) -> str:
        return self.target.spell(output)

    def charts(self, truth: Truth, outputs: Outputs, decision: Decision) -> Iterator[Chart]:
        for name, true, predicted in list(zip(self.target.names, truth.T, outputs.T, strict=True))[:MOST_CHARTS]:
            if (known := ~np.isnan(true)).any():
                yield from _agreement(name, true[known], predicted[known])

    def unlabelled_charts(self, outputs: Outputs) -> Iterator[Chart]:
        return self.label_charts({"records": outputs})

    def label_charts(self, splits: Mapping[str, Truth]) -> Iterator[Chart]:
        for at, name in enumerate(self.target.names[:MOST_CHARTS]):
            known = {split: own[~np.isnan(own[:, at]), at] for split, own in splits.items()}
            yield histogram(f"Values of {name}", name, known)

    @property
    def _scale(self) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        return np.array(self.statistics["mean"], np.float32), np.array(self.statistics["deviation"], np.float32)


def _metrics(true: NDArray[Any], predicted: NDArray[Any], weights: NDArray[Any]) -> dict[str, float]:
    known = ~np.isnan(true) & (weights > 0)
    true, errors, weights = true[known], (predicted - true)[known], weights[known]

    def mean(values: NDArray[Any]) -> float:
        return metrics.ratio(weights @ values, weights.sum())

    variance = mean((true - mean(true)) ** 2) if len(true) and np.ptp(true) else 0.0
    return {
        "mae": mean(np.abs(errors)),
        "rmse": mean(errors**2) ** 0.5,
        "r2": 1 - metrics.ratio(mean(errors**2), variance),
        "bias": mean(errors),
    }


def _agreement(name: str, true: NDArray[Any], predicted: NDArray[Any]) -> Iterator[Chart]:
    """A scatter plot, and Bland and Altman's plot of each difference against the mean of the two."""
    ends = [min(true.min(), predicted.min()), max(true.max(), predicted.max())]
    yield plot(name, "true", "predicted", [Series(ends, ends, "guide"), Series(true, predicted, "points")])
    errors = predicted - true
    bias, reach = errors.mean(), _AGREEMENT * errors.std(ddof=min(len(errors) - 1, 1))
    series = [
        Series((true + predicted) / 2, errors, "points"),
        Series(ends, [bias] * 2, label=f"bias {figure(bias)}"),
        Series(ends, [bias - reach] * 2, "guide", f"95% limits {figure(bias - reach)} to {figure(bias + reach)}"),
        Series(ends, [bias + reach] * 2, "guide"),
    ]
    yield plot(f"Bland-Altman plot of {name}", "mean of true and predicted", "predicted - true", series)
