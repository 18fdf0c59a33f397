"""A task's metrics on some records or units, each with its interval and its constant baseline."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from scanshard.fields.base import Truth
from scanshard.tasks.base import Decision, Outputs, RecordTask
from scanshard.tasks.intervals import Interval, middle, resampled_weights, widened

_MEANS_OF_CLASSES = {"macro_f1", "macro_precision", "macro_recall"}


@dataclass(frozen=True)
class Evaluation:
    """The metrics of a prediction, with the truth and outputs of the records or units whose truth is known."""

    unit: str
    truth: Truth
    outputs: Outputs
    decision: Decision
    groups: int
    values: dict[str, float]  # named as in `Measure`
    intervals: dict[str, Interval]
    baseline: dict[str, float]
    details: Mapping[str, Any]

    def as_metrics(self) -> dict[str, Any]:
        """The form that `metrics.json` has."""
        return {
            **nested(self.values),
            "records": len(self.truth),
            "groups": self.groups,
            **self.details,
            "intervals": nested({name: list(ends) for name, ends in self.intervals.items()}),
            "baseline": nested(self.baseline),
        }


def evaluate(
    task: RecordTask,
    unit: str,
    truth: Truth,
    outputs: Outputs,
    groups: NDArray[Any],
    decision: Decision,
    subgroups: Mapping[str, NDArray[Any]],
) -> Evaluation | None:
    """Returns None if no truth is known. `subgroups` are columns, for each of whose values the AUC is also given."""
    known = task.target.is_known(truth)
    if not known.any():
        return None
    truth, outputs, groups = truth[known], outputs[known], np.unique(groups[known], return_inverse=True)[1]
    measure, ones = task.measure(truth, outputs, decision), np.ones(len(truth))
    members = {
        f"auc_by_{column}/{value}": values[known] == value
        for column, values in subgroups.items()
        for value in sorted(filter(None, set(values[known])))
    }

    def metrics(weights: NDArray[Any]) -> dict[str, float]:
        found = measure.of(weights)
        return found | {name: measure.of(weights * own)["auc"] for name, own in members.items() if "auc" in found}

    values, resampled = metrics(ones), [metrics(weights) for weights in resampled_weights(groups)]
    intervals = {name: ends for name in values if (ends := middle(each[name] for each in resampled))}
    for name in intervals.keys() & measure.denominators.keys():
        intervals[name] = widened(intervals[name], values[name], groups[measure.denominators[name]])
    for name, (low, high) in intervals.items():
        parts = [ends for part, ends in intervals.items() if part.startswith(f"{name}_by_label/")]
        if parts and low == high:  # every label is perfect in every resample
            intervals[name] = float(np.mean([ends[0] for ends in parts])), float(np.mean([ends[1] for ends in parts]))
    for name in intervals.keys() & _MEANS_OF_CLASSES:
        if intervals[name] == (1, 1):  # no resample has a mistake, so the rarest class says how sure that is
            rarest = min((groups[truth == each] for each in np.unique(truth)), key=lambda own: len(set(own)))
            intervals[name] = widened(intervals[name], 1, rarest)
    constant = np.tile(task.constant(), (len(truth), 1))
    baseline = task.measure(truth, constant, Decision(positive=decision.positive)).of(ones)
    return Evaluation(
        unit, truth, outputs, decision, int(groups.max()) + 1, values, intervals, baseline, measure.details
    )


def nested(flat: Mapping[str, Any]) -> dict[str, Any]:
    """Groups the metrics for JSON, which has no NaN.

    >>> nested({"auc": np.nan, "mae": 2.0, "mae_by_label/a/b": 2.0, "mae_by_label/c": np.nan})
    {'mae': 2.0, 'mae_by_label': {'a/b': 2.0, 'c': None}}
    """
    found: dict[str, Any] = {}
    for name, value in flat.items():
        group, slash, member = name.partition("/")
        known = value if np.isfinite(value).all() else None
        if slash:
            found.setdefault(group, {})[member] = known
        elif known is not None:
            found[name] = known
    return found
