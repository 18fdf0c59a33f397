"""Metrics with their 95% intervals. These resample whole groups, since one patient's records are not independent."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from scanshard.fields.base import Truth
from scanshard.models.running import batched
from scanshard.support.progress import progress
from scanshard.tasks.base import Decision, Measure, Outputs, RecordTask, Task

_MEANS_OF_CLASSES = {"macro_f1", "macro_precision", "macro_recall"}
Interval: TypeAlias = tuple[float, float]

CLUSTER = "scanshard cluster"  # the column of a prediction's rows by which they are resampled
SCORED = "scanshard scored"  # the column that says whether a row may be scored
_RESAMPLES = 200
_WEIGHTS_AT_ONCE = 2**20
_LEAST_GROUPS = 5
_Z = 1.959964


@dataclass(frozen=True)
class Evaluation:
    """The metrics of the records, units or masks whose truth is known."""

    records: int
    groups: int
    values: dict[str, float]  # named as in `Measure`
    intervals: dict[str, Interval]
    details: Mapping[str, Any]
    baseline: dict[str, float] = field(default_factory=dict)  # of a model that ignores its input

    @classmethod
    def of(cls, measure: Measure, groups: NDArray[Any]) -> Self:
        groups = np.unique(groups, return_inverse=True)[1]
        values, resampled = measure.of(np.ones(len(groups))), _resampled(measure, groups)
        intervals = {}
        for name, own in resampled.items():
            if len(finite := own[np.isfinite(own)]):
                low, high = np.percentile(finite, (2.5, 97.5)).tolist()
                intervals[name] = low, high
        for name in intervals.keys() & measure.denominators.keys():
            counted = np.repeat(groups, measure.denominators[name].astype(int))
            intervals[name] = _widened(intervals[name], values[name], counted)
        return cls(len(groups), len(np.unique(groups)), values, intervals, measure.details)

    def as_metrics(self) -> dict[str, Any]:
        """The form that `metrics.json` has."""
        found = {**nested(self.values), "records": self.records, "groups": self.groups, **self.details}
        found["intervals"] = nested({name: list(ends) for name, ends in self.intervals.items()})
        return found | ({"baseline": nested(self.baseline)} if self.baseline else {})


def evaluate(
    task: RecordTask,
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
    measure = task.measure(truth, outputs, decision)
    members = {
        f"auc_by_{column}/{value}": values[known] == value
        for column, values in subgroups.items()
        for value in sorted(filter(None, set(values[known])))
    }

    def metrics(weights: NDArray[Any]) -> dict[str, float]:
        found = measure.of(weights)
        return found | {name: measure.of((weights.T * own).T)["auc"] for name, own in members.items() if "auc" in found}

    evaluation = Evaluation.of(replace(measure, of=metrics), groups)
    intervals = evaluation.intervals
    for name in [name for name, (low, high) in intervals.items() if low == high and "/" not in name]:
        # Every label is perfect in every resample.
        if parts := [ends for part, ends in intervals.items() if part.startswith(f"{name}_by_label/")]:
            intervals[name] = float(np.mean([ends[0] for ends in parts])), float(np.mean([ends[1] for ends in parts]))
    for name in intervals.keys() & _MEANS_OF_CLASSES:
        if intervals[name] == (1, 1):  # no resample has a mistake, so the rarest class says how sure that is
            rarest = min((groups[truth == each] for each in np.unique(truth)), key=lambda own: len(set(own)))
            intervals[name] = _widened(intervals[name], 1, rarest)
    constant = np.tile(task.constant(), (len(truth), 1))
    baseline = task.measure(truth, constant, replace(decision, thresholds=())).of(np.ones(len(truth)))
    return replace(evaluation, baseline=baseline)


def validation_intervals(task: Task, truth: Truth, values: Outputs, groups: NDArray[Any]) -> dict[str, Interval]:
    """Those of an epoch's metrics, under their names in the history. One that no resample moves has none."""
    known = task.target.is_known(truth)
    if not (known.any() and np.isfinite(values).all()):
        return {}
    found = Evaluation.of(task.validation_measure(truth[known], values[known]), groups[known]).intervals
    names = task.validation_metrics(truth, values).keys() & found.keys()
    return {f"val_{name}": found[name] for name in sorted(names) if found[name][0] < found[name][1]}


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


def _resampled(measure: Measure, groups: NDArray[Any]) -> dict[str, NDArray[np.float64]]:
    """Each metric's value in every resample."""
    found, done = [], 0
    at_once = max(_WEIGHTS_AT_ONCE // len(groups), 1) if measure.takes_columns else 1
    with progress("Finding intervals", _RESAMPLES, "resamples") as show:
        for some in batched(resampled_weights(groups), at_once):
            found.append(measure.of(np.stack(some, axis=1, dtype=float) if measure.takes_columns else some[0]))
            show(done := done + len(some))
    return {name: np.hstack([each[name] for each in found]) for name in (found[0] if found else ())}


def resampled_weights(groups: NDArray[Any]) -> Iterator[NDArray[np.int64]]:
    """Yields how often each record is drawn, for each resample. Yields nothing if there are too few groups."""
    names, members = np.unique(groups, return_inverse=True)
    random = np.random.default_rng(0)
    for _ in range(_RESAMPLES if len(names) >= _LEAST_GROUPS else 0):
        yield np.bincount(random.integers(0, len(names), len(names)), minlength=len(names))[members]


def _widened(interval: Interval, share: float, groups: NDArray[Any]) -> Interval:
    """Widens a proportion's interval to at least Wilson's. `groups` has the group of each record in its denominator.

    Resampling alone is too sure near 0 and 1: three hits out of three would give 1.0 to 1.0.
    """
    count = int(np.count_nonzero(np.bincount(groups))) if share in (0, 1) else len(groups)
    centre = share + _Z**2 / (2 * count)
    reach = _Z * (share * (1 - share) / count + _Z**2 / (4 * count**2)) ** 0.5
    low, high = ((centre + sign * reach) / (1 + _Z**2 / count) for sign in (-1, 1))
    return max(min(interval[0], low), 0.0), min(max(interval[1], high), 1.0)
