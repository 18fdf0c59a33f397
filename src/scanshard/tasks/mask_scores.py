"""Scores masks of several classes, structure by structure."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from scanshard.formats.surfaces import surface_distances
from scanshard.formats.volumes.grid import spanning
from scanshard.tasks.evaluation import nested
from scanshard.tasks.intervals import middle, resampled_weights
from scanshard.tasks.metrics import dice, mean_of_known

MEASURES = ("dice", "surface_distance", "hausdorff95")


@dataclass(frozen=True)
class StructureScore:
    """The scores of one class in one case. A value that cannot be measured is NaN."""

    predicted: int  # voxels
    true: int | None = None
    dice: float = np.nan
    surface_distance: float = np.nan
    hausdorff95: float = np.nan


def score_structures(
    predicted: NDArray[np.uint8], truth: NDArray[np.uint8] | None, classes: int, steps: NDArray[Any]
) -> list[StructureScore]:
    """Returns a score for each class but the background. A class that neither mask has gets no Dice."""
    from scipy.ndimage import find_objects

    masks = [predicted] if truth is None else [predicted, truth]
    found = []
    for index, boxes in enumerate(zip(*(find_objects(mask, classes - 1) for mask in masks), strict=True), start=1):
        if not any(boxes):
            found.append(StructureScore(0, None if truth is None else 0))
            continue
        box = spanning([box for box in boxes if box])
        own = [mask[box] == index for mask in masks]
        sizes = [int(np.count_nonzero(each)) for each in own]
        if truth is None:
            found.append(StructureScore(sizes[0]))
            continue
        distances = surface_distances(own[0], own[1], steps) if all(sizes) else (np.nan, np.nan)
        found.append(
            StructureScore(sizes[0], sizes[1], dice(int(np.count_nonzero(own[0] & own[1])), sum(sizes)), *distances)
        )
    return found


def class_means(measure: str, table: NDArray[Any], weights: NDArray[Any], names: Sequence[str]) -> dict[str, float]:
    """`table` has a row for each case and a column for each class. Returns each class's mean, and the mean of those."""
    counts = weights @ np.isfinite(table)
    by_class = weights @ np.nan_to_num(table) / np.where(counts, counts, np.nan)
    each = {f"{measure}_by_class/{name}": float(own) for name, own in zip(names, by_class, strict=True)}
    return {measure: mean_of_known(by_class), **each}


def mask_metrics(
    scores: Sequence[Sequence[StructureScore]], names: Sequence[str], groups: Sequence[str]
) -> dict[str, Any]:
    """`scores` has a row for each case that has a truth. Each class counts the same in a mean, however rare it is."""
    if not scores:
        return {}
    tables = {name: np.array([[getattr(own, name) for own in case] for case in scores]) for name in MEASURES}

    def means(weights: NDArray[Any]) -> dict[str, float]:
        each = (class_means(measure, table, weights, names) for measure, table in tables.items())
        return {name: value for own in each for name, value in own.items()}

    values, resampled = means(np.ones(len(scores))), list(map(means, resampled_weights(np.array(groups))))
    if np.isnan(tables["dice"]).any():
        values["dice_counting_empty"] = float(np.nan_to_num(tables["dice"], nan=1).mean())
    intervals = {name: list(ends) for name in values if (ends := middle(each.get(name, np.nan) for each in resampled))}
    missed = {
        name: sum(bool(case[at].true) and not case[at].predicted for case in scores) for at, name in enumerate(names)
    }
    counts = {"missed_by_class": missed, "records": len(scores), "groups": len(set(groups))}
    return {**nested(values), **counts, "intervals": nested(intervals)}
