"""An evaluation as tables: the overall metrics, and a row for each label or class."""

from collections.abc import Mapping, Sequence

import numpy as np

from scanshard.tasks.evaluation import Evaluation, Interval

_NAMES = {"ppv": "positive predictive value", "npv": "negative predictive value"}
_BY_LABEL = "_by_label/"
_MOST_LABELS = 50


def overall_table(evaluation: Evaluation) -> list[Sequence[str]]:
    rows: list[Sequence[str]] = [("Metric", "Model", "95% interval", "Constant baseline")]
    for name, value in evaluation.values.items():
        if _BY_LABEL not in name and np.isfinite(value):
            group, _, member = name.partition("/")
            shown = f"{group.partition('_by_')[0]} in {member}" if member else _NAMES.get(name, name)
            baseline = evaluation.baseline.get(name, evaluation.baseline.get(group.partition("_by_")[0], np.nan))
            rows.append((shown, _number(value), _spelled_interval(evaluation.intervals.get(name)), _number(baseline)))
    return rows


def label_table(evaluation: Evaluation) -> list[Sequence[str]]:
    """It is empty if the task has no metrics by label."""
    pairs = [name.split(_BY_LABEL, 1) for name in evaluation.values if _BY_LABEL in name]
    details = [name.removesuffix("_by_label") for name in evaluation.details if name.endswith("_by_label")]
    titles = {name: _NAMES.get(name, name) for name in [*details, *(metric for metric, _ in pairs)]}
    labels = list(dict.fromkeys(label for _, label in pairs))[:_MOST_LABELS]
    return _table_by("label", labels, evaluation, titles) if labels else []


def class_table(evaluation: Evaluation, names: Sequence[str], titles: Mapping[str, str]) -> list[Sequence[str]]:
    """The scores of a mask's classes, and their means."""
    means = [_cell(evaluation, name) if name in evaluation.values else "" for name in titles]
    return _table_by("class", names, evaluation, titles) + ([("mean", *means)] if names[1:] else [])


def _table_by(
    noun: str, names: Sequence[str], evaluation: Evaluation, titles: Mapping[str, str]
) -> list[Sequence[str]]:
    """A row for each name, and a column for each metric or detail in `titles`."""
    rows = [(name, *(_cell(evaluation, f"{metric}_by_{noun}/{name}") for metric in titles)) for name in names]
    return [(noun.capitalize(), *titles.values()), *rows]


def _cell(evaluation: Evaluation, name: str) -> str:
    if name not in evaluation.values:
        group, _, member = name.partition("/")
        detail = evaluation.details[group][member]
        return f"{detail:.3g}" if isinstance(detail, float) else str(detail)
    value = evaluation.values[name]
    return f"{_number(value)}\n{_spelled_interval(evaluation.intervals.get(name))}" if np.isfinite(value) else "none"


def _spelled_interval(ends: Interval | None) -> str:
    return f"{_number(ends[0])} to {_number(ends[1])}" if ends else "too few groups"


def _number(value: float) -> str:
    if not np.isfinite(value):
        return "none"
    return f"{value:.2g}" if 0 < abs(value) < 0.005 else f"{value:.3f}" if abs(value) < 100 else f"{value:,.1f}"
