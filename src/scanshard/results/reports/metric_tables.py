"""An evaluation as tables: the overall metrics, and a row for each label."""

from collections.abc import Sequence

import numpy as np

from scanshard.tasks.evaluation import Evaluation
from scanshard.tasks.intervals import Interval

HEADER = ("Metric", "Model", "95% interval", "Constant baseline")

_NAMES = {"ppv": "positive predictive value", "npv": "negative predictive value"}
_BY_LABEL = "_by_label/"
_MOST_LABELS = 50


def overall_table(evaluation: Evaluation) -> list[Sequence[str]]:
    rows: list[Sequence[str]] = [HEADER]
    for name, value in evaluation.values.items():
        if _BY_LABEL not in name and np.isfinite(value):
            group, _, member = name.partition("/")
            shown = f"{group.partition('_by_')[0]} in {member}" if member else _NAMES.get(name, name)
            baseline = evaluation.baseline.get(name, evaluation.baseline.get(group.partition("_by_")[0], np.nan))
            rows.append((shown, _number(value), spelled_interval(evaluation.intervals.get(name)), _number(baseline)))
    return rows


def label_table(evaluation: Evaluation) -> list[Sequence[str]]:
    """It is empty if the task has no metrics by label."""
    pairs = [name.split(_BY_LABEL, 1) for name in evaluation.values if _BY_LABEL in name]
    metrics, labels = (list(dict.fromkeys(pair[side] for pair in pairs)) for side in (0, 1))
    details = {
        name.removesuffix("_by_label"): own for name, own in evaluation.details.items() if name.endswith("_by_label")
    }

    def cell(name: str) -> str:
        ends = evaluation.intervals.get(name)
        return _number(evaluation.values[name]) + (f"\n{spelled_interval(ends)}" if ends else "")

    rows = [
        (
            label,
            *(f"{own[label]:.3g}" if isinstance(own[label], float) else own[label] for own in details.values()),
            *(cell(f"{metric}{_BY_LABEL}{label}") for metric in metrics),
        )
        for label in labels[:_MOST_LABELS]
    ]
    return [("Label", *details, *(_NAMES.get(metric, metric) for metric in metrics)), *rows] if rows else []


def spelled_interval(ends: Interval | None) -> str:
    return f"{_number(ends[0])} to {_number(ends[1])}" if ends else "too few groups"


def _number(value: float) -> str:
    if not np.isfinite(value):
        return "none"
    return f"{value:.2g}" if 0 < abs(value) < 0.005 else f"{value:.3f}" if abs(value) < 100 else f"{value:,.1f}"
