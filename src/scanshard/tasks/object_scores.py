"""Scores a slide's masks by their pixels, and by the separate objects in them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from scanshard.formats.runs import Objects, Runs
from scanshard.tasks.evaluation import nested
from scanshard.tasks.intervals import middle, resampled_weights, widened
from scanshard.tasks.mask_scores import class_means
from scanshard.tasks.metrics import mean_of_known, ratio


@dataclass(frozen=True)
class ObjectScore:
    """The scores of one class on one slide. A value that cannot be measured is NaN."""

    predicted: int  # pixels
    objects: int
    true: int | None = None
    true_objects: int = 0
    judged: int = 0  # the predicted objects, within what was annotated
    matched: int = 0
    dice: float = np.nan

    @property
    def precision(self) -> float:
        return ratio(self.matched, self.judged)

    @property
    def recall(self) -> float:
        return ratio(self.matched, self.true_objects)


def score_objects(found: Objects, truth: Runs | None, unannotated: Runs | None, width: int) -> ObjectScore:
    sizes = int(found.areas.sum()), len(found.areas)
    if truth is None:
        return ObjectScore(*sizes)
    judged = Objects.of(found.runs.without(unannotated), found.height, width) if unannotated else found
    true, dice = (
        Objects.of(truth, found.height, width),
        ratio(2 * truth.overlap(judged.runs), truth.area + judged.runs.area),
    )
    return ObjectScore(*sizes, truth.area, len(true.areas), len(judged.areas), judged.matches(true), dice)


def object_metrics(
    scores: Mapping[str, Sequence[ObjectScore]], names: Sequence[str], groups: Sequence[str]
) -> dict[str, Any]:
    """`scores` has each slide that has a truth. Dice is their mean, and objects are counted over all of them."""
    if not scores:
        return {}
    dice, matched, judged, true = (
        np.array([[getattr(own, name) for own in slide] for slide in scores.values()], float)
        for name in ("dice", "matched", "judged", "true_objects")
    )

    def measured(weights: NDArray[Any]) -> dict[str, float]:
        found = class_means("dice", dice, weights, names)
        for measure, counts in (("object_precision", judged), ("object_recall", true)):
            shares = list(map(ratio, weights @ matched, weights @ counts))
            found[measure] = mean_of_known(shares)
            found |= {f"{measure}_by_class/{name}": own for name, own in zip(names, shares, strict=True)}
        return found

    values, resampled = measured(np.ones(len(scores))), list(map(measured, resampled_weights(np.array(groups))))
    intervals = {name: ends for name in values if (ends := middle(each[name] for each in resampled))}
    for measure, objects in (("object_precision", judged), ("object_recall", true)):
        totals = {f"{measure}_by_class/{name}": own for name, own in zip(names, objects.T, strict=True)}
        for name, own in (totals | {measure: objects.sum(axis=1)}).items():
            if name in intervals:
                intervals[name] = widened(intervals[name], values[name], np.repeat(groups, own.astype(int)))
    values |= {f"dice_per_slide/{slide}": mean_of_known(own) for slide, own in zip(scores, dice, strict=True)}
    counts = {
        f"{title}_by_class": dict(zip(names, own.sum(axis=0).astype(int).tolist(), strict=True))
        for title, own in (("objects", judged), ("true_objects", true))
    }
    return {
        **nested(values),
        **counts,
        "records": len(scores),
        "groups": len(set(groups)),
        "intervals": nested({name: list(ends) for name, ends in intervals.items()}),
    }
