"""Metrics over a whole set, computed on the host from one row of output for each record."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn import metrics


def class_probabilities(outputs: NDArray[Any]) -> NDArray[np.float64]:
    """A column for each class; a two-class network gives only the second."""
    outputs = outputs.astype(np.float64)
    return np.hstack([1 - outputs, outputs]) if outputs.shape[1] == 1 else outputs


def area_under_roc(labels: NDArray[Any], probabilities: NDArray[Any]) -> float | None:
    """For several classes, the mean over those present of one against the rest. None if only one is present."""
    present = np.unique(labels)
    if len(present) < 2:
        return None
    scored = present[1:] if probabilities.shape[1] == 2 else present
    return float(np.mean([metrics.roc_auc_score(labels == each, probabilities[:, each]) for each in scored]))


def choice_metrics(labels: NDArray[Any], chosen: NDArray[Any]) -> dict[str, float]:
    precision, recall, f1, _ = metrics.precision_recall_fscore_support(labels, chosen, average="macro", zero_division=0)
    found = {
        "accuracy": np.mean(labels == chosen),
        "macro_f1": f1,
        "macro_precision": precision,
        "macro_recall": recall,
    }
    return {name: float(value) for name, value in found.items()}


def classification_metrics(labels: NDArray[Any], probabilities: NDArray[Any]) -> dict[str, float]:
    auc = area_under_roc(labels, probabilities)
    given_to_truth = probabilities[np.arange(len(labels)), labels]
    return {
        **({} if auc is None else {"auc": auc}),
        **choice_metrics(labels, probabilities.argmax(axis=1)),
        "log_loss": float(-np.log(np.clip(given_to_truth, 1e-15, 1)).mean()),
    }


def dice(overlap: float, sizes: float) -> float:
    """From the pixels in both masks and the sum of their sizes. Two empty masks agree."""
    return 2 * float(overlap) / float(sizes) if sizes else 1.0
