"""The one implementation of each metric of classes and masks. Training, `predict` and `score` all use these.

Each takes a weight for every record, so that intervals can resample without sorting again. The tests hold them equal
to scikit-learn's, which would take a hundred times as long to resample.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

_LEAST_PROBABILITY = 1e-15
_MIDDLE = 0.5


class Finding:
    """One question with a yes or no answer: the truth (NaN if unknown), the model's score, and what it said."""

    def __init__(self, truth: NDArray[Any], scores: NDArray[Any], said: NDArray[np.bool_]) -> None:
        self.scores, self.said = scores, said
        self.positive, self.negative = truth == 1, truth == 0
        self.known = self.positive | self.negative
        self.has_both_answers = bool(self.positive.any() and self.negative.any())
        self._ranks = np.unique(scores, return_inverse=True)[1]

    @property
    def denominators(self) -> dict[str, NDArray[np.bool_]]:
        """The records that each proportion is taken over. For a perfect AUC, those of the rarer answer."""
        found = {"sensitivity": self.positive, "specificity": self.negative}
        found |= {"ppv": self.known & self.said, "npv": self.known & ~self.said}
        is_perfect = self.auc(np.ones(len(self.scores))) in (0, 1)
        return found | ({"auc": min(self.positive, self.negative, key=np.count_nonzero)} if is_perfect else {})

    def auc(self, weights: NDArray[Any]) -> float:
        positives, negatives = (np.bincount(self._ranks, weights * side) for side in (self.positive, self.negative))
        return ratio(positives @ (np.cumsum(negatives) - negatives / 2), positives.sum() * negatives.sum())

    def metrics(self, weights: NDArray[Any]) -> dict[str, float]:
        tp, fn = (weights[self.positive & said].sum() for said in (self.said, ~self.said))
        fp, tn = (weights[self.negative & said].sum() for said in (self.said, ~self.said))
        return {
            "auc": self.auc(weights),
            "sensitivity": ratio(tp, tp + fn),
            "specificity": ratio(tn, tn + fp),
            "ppv": ratio(tp, tp + fp),
            "npv": ratio(tn, tn + fn),
        }


def ratio(part: Any, whole: Any) -> float:
    return float(part / whole) if whole else np.nan


def by_label(found: Mapping[str, Mapping[str, float]]) -> dict[str, float]:
    """Each label's metrics under names such as `auc_by_label/Mass`, and their means over the labels that have them."""
    metrics = list(next(iter(found.values())))
    means = {metric: mean_of_known(own[metric] for own in found.values()) for metric in metrics}
    return means | {f"{metric}_by_label/{name}": own[metric] for metric in metrics for name, own in found.items()}


def denominators_by_label(findings: Mapping[str, Finding]) -> dict[str, NDArray[np.bool_]]:
    return {
        f"{metric}_by_label/{name}": records
        for name, finding in findings.items()
        for metric, records in finding.denominators.items()
    }


def mean_of_known(values: Iterable[float]) -> float:
    known = [value for value in values if np.isfinite(value)]
    return ratio(sum(known), len(known))


def choice_metrics(labels: NDArray[Any], chosen: NDArray[Any], weights: NDArray[Any]) -> dict[str, float]:
    """Accuracy, and means over the classes that are true or chosen at least once."""
    classes = max(labels.max(), chosen.max()) + 1
    right = np.bincount(labels, weights * (labels == chosen), classes)
    true, picked = np.bincount(labels, weights, classes), np.bincount(chosen, weights, classes)
    seen = true + picked > 0
    return {
        "accuracy": ratio(right.sum(), true.sum()),
        "macro_f1": mean_of_known(2 * right[seen] / (true + picked)[seen]),
        "macro_precision": mean_of_known((right / np.maximum(picked, 1))[seen]),
        "macro_recall": mean_of_known((right / np.maximum(true, 1))[seen]),
    }


def log_loss(given_to_truth: NDArray[Any]) -> NDArray[np.float64]:
    """The log loss of each probability that was given to the true answer."""
    return -np.log(np.clip(given_to_truth.astype(np.float64), _LEAST_PROBABILITY, 1))


def best_threshold(truth: NDArray[Any], scores: NDArray[Any]) -> float | None:
    """Where sensitivity plus specificity is highest (Youden's J), midway between two scores.

    Returns None unless both answers occur and some threshold does better than chance.

    >>> best_threshold(np.array([0, 0, 1, 1]), np.array([0.0, 0.125, 0.375, 0.9]))
    0.25
    """
    values, ranks = np.unique(scores[(truth == 0) | (truth == 1)], return_inverse=True)
    positives, negatives = (np.bincount(ranks, truth[(truth == 0) | (truth == 1)] == side) for side in (1, 0))
    if len(values) < 2 or not positives.sum() or not negatives.sum():
        return None
    youden = (np.cumsum(negatives) / negatives.sum() - np.cumsum(positives) / positives.sum())[:-1]
    best = ((values[:-1] + values[1:]) / 2)[youden > youden.max() - 1e-12]
    return float(best[np.abs(best - _MIDDLE).argmin()]) if youden.max() > 0 else None


def dice(overlap: float, sizes: float) -> float:
    """Returns Dice from the pixels in both masks and the sum of their sizes. Two empty masks score 1."""
    return 2 * float(overlap) / float(sizes) if sizes else 1.0
