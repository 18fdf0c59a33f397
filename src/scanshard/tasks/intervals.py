"""Confidence intervals by resampling whole groups, since one patient's records are not independent."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

_RESAMPLES = 200
_LEAST_GROUPS = 5


def resampled_weights(groups: NDArray[Any]) -> Iterator[NDArray[np.int64]]:
    """How often each record is drawn, for each resample; nothing if there are too few groups to say."""
    names, members = np.unique(groups, return_inverse=True)
    random = np.random.default_rng(0)
    for _ in range(_RESAMPLES if len(names) >= _LEAST_GROUPS else 0):
        yield np.bincount(random.integers(0, len(names), len(names)), minlength=len(names))[members]


def interval(values: Sequence[float]) -> str:
    """The middle 95%."""
    finite = [value for value in values if np.isfinite(value)]
    return "{:.3f} to {:.3f}".format(*np.percentile(finite, [2.5, 97.5])) if finite else "too few groups"


class WeightedMetrics:
    """A classifier's metrics under any weights. scikit-learn would sort and check again for each resample."""

    def __init__(self, labels: NDArray[Any], probabilities: NDArray[Any]) -> None:
        self._labels, self._chosen, self._classes = (labels, probabilities.argmax(axis=1), probabilities.shape[1])
        self._losses = -np.log(np.clip(probabilities[np.arange(len(labels)), labels], 1e-15, 1))
        scored = [1] if self._classes == 2 else np.unique(labels)
        self._ranks = {each: np.unique(probabilities[:, each], return_inverse=True)[1] for each in scored}

    def __call__(self, weights: NDArray[Any]) -> dict[str, float]:
        def by_class(classes: NDArray[Any], amounts: NDArray[Any]) -> NDArray[Any]:
            return np.bincount(classes, amounts, self._classes)

        right = by_class(self._labels, weights * (self._labels == self._chosen))
        true, chosen = by_class(self._labels, weights), by_class(self._chosen, weights)
        seen = true + chosen > 0
        aucs = [
            self._auc(ranks, weights * (self._labels == each), weights)
            for each, ranks in self._ranks.items()
            if 0 < true[each] < true.sum()
        ]
        return {
            "auc": float(np.mean(aucs)) if aucs else np.nan,
            "accuracy": right.sum() / true.sum(),
            "macro_f1": np.mean(2 * right[seen] / (true + chosen)[seen]),
            "macro_precision": np.mean((right / np.maximum(chosen, 1))[seen]),
            "macro_recall": np.mean((right / np.maximum(true, 1))[seen]),
            "log_loss": float(np.average(self._losses, weights=weights)),
        }

    @staticmethod
    def _auc(ranks: NDArray[Any], positive: NDArray[Any], weights: NDArray[Any]) -> float:
        positives, negatives = np.bincount(ranks, positive), np.bincount(ranks, weights - positive)
        return float(positives @ (np.cumsum(negatives) - negatives / 2) / (positives.sum() * negatives.sum()))
