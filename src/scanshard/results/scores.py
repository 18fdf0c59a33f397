"""A prediction's scores as single numbers, for a condition to test."""

import math
import re
from collections.abc import Mapping
from typing import Any

from scanshard.support.errors import ScanshardError, did_you_mean

_MAIN_METRICS = ("auc", "dice", "mae", "accuracy")
_NOTHING_SCORED = "No record is both labelled and unseen by the model. Give `predict` a `split` such as validation."


def scalars(values: Mapping[str, Any]) -> dict[str, float]:
    return {name: value for name, value in values.items() if isinstance(value, int | float) and math.isfinite(value)}


def named_scores(metrics: Mapping[str, Any]) -> dict[str, float]:
    """A plain name is that of the unit which has the label. `record_`, `folds_` or `validation_` asks for another."""
    found = scalars(metrics)
    if "units" in metrics:
        found = found | scalars(metrics["units"]) | {f"record_{name}": value for name, value in found.items()}
    for apart in metrics.keys() & {"folds", "validation"}:
        held_out = named_scores(metrics[apart])  # the only scores, if the test split has no labels
        found = (found or held_out) | {f"{apart}_{name}": value for name, value in held_out.items()}
    return found


def metric_in(scores: Mapping[str, float], name: str, predictions: str) -> str:
    """Checks a metric's name. Without one it gives the task's main metric, or nothing if there are no scores."""
    if name and name not in scores:
        remedy = did_you_mean(name, scores) if scores else _NOTHING_SCORED
        raise ScanshardError(f"{predictions} has no score '{name}'. {remedy}")
    return name or next(filter(scores.__contains__, _MAIN_METRICS), "")


def is_error(name: str) -> bool:
    """Whether less of a metric is better.

    >>> [is_error(name) for name in ("record_log_loss", "mae", "hausdorff_95", "auc", "r2")]
    [True, True, True, False, False]
    """
    return bool(re.search(r"(?<![a-z])(loss|mae|bias|rmse|error|distance|hausdorff|missed)(?![a-z])", name))
