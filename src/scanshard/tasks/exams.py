"""What RSNA's exam stage learns: the competition's labels, their weighted loss, and the rules that they obey."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from scanshard.tasks.base import Measure
from scanshard.tasks.metrics import log_loss, ratio

EXAM_WEIGHTS = {
    "negative_exam_for_pe": 0.0736196319,
    "indeterminate": 0.09202453988,
    "rv_lv_ratio_gte_1": 0.2346625767,
    "rv_lv_ratio_lt_1": 0.0782208589,
    "leftsided_pe": 0.06257668712,
    "rightsided_pe": 0.06257668712,
    "central_pe": 0.1877300613,
    "chronic_pe": 0.1042944785,
    "acute_and_chronic_pe": 0.1042944785,
}
SCORED_LABELS = tuple(EXAM_WEIGHTS)
SLICE_WEIGHT = 0.07361963
DECIMALS = 6  # of a probability in a submission

_OFF, _ON = 0.5, 0.500001  # "on" is strictly above a half

# Every allowed on/off pattern of SCORED_LABELS. The first two are those of an exam with no slice on.
_PATTERNS = np.array(
    [
        (1, 0, 0, 0, 0, 0, 0, 0, 0),
        (0, 1, 0, 0, 0, 0, 0, 0, 0),
        *(
            (0, 0, *ratio, *location, *chronic)
            for ratio in ((1, 0), (0, 1))
            for location in itertools.product((0, 1), repeat=3)
            for chronic in ((0, 0), (1, 0), (0, 1))
            if any(location)
        ),
    ],
    bool,
)


@dataclass(frozen=True, eq=False)
class Exam:
    """The true labels of an exam and of its slices, or the probabilities that were predicted for them."""

    labels: NDArray[Any]  # in the order of SCORED_LABELS
    slices: NDArray[Any]

    @property
    def is_consistent(self) -> bool:
        allowed = _PATTERNS[2:] if (self.slices > _OFF).any() else _PATTERNS[:2]
        return bool((allowed == (self.labels > _OFF)).all(axis=1).any())


def exam_truths(rows: pa.Table, exams: Sequence[list[int]]) -> list[Exam | None]:
    if rows["label"].null_count == len(rows):
        return [None] * len(exams)
    truths = np.stack([rows[name].fill_null(-1).to_numpy() for name in ("label", *SCORED_LABELS)], axis=1)
    return [Exam(truths[own[0], 1:], truths[own, 0]) if truths[own[0], 0] >= 0 else None for own in exams]


def make_consistent(exam: Exam) -> Exam:
    """The probabilities that obey the rules at the least total absolute change."""
    labels = np.where(_PATTERNS, np.where(exam.labels > _OFF, exam.labels, _ON), np.minimum(exam.labels, _OFF))
    none_on, some_on = np.minimum(exam.slices, _OFF), exam.slices.astype(np.float64)
    if some_on.max() <= _OFF:
        some_on[some_on.argmax()] = _ON
    costs = np.abs(labels - exam.labels).sum(axis=1)
    costs[:2] += np.abs(none_on - exam.slices).sum()
    costs[2:] += np.abs(some_on - exam.slices).sum()
    best = int(costs.argmin())
    return Exam(labels[best], none_on if best < 2 else some_on)


def measure_exams(pairs: Iterable[tuple[Exam, Exam]]) -> Measure:
    """The weighted log loss of some exams, each given as its truth and its prediction."""
    sums = np.array([_loss_and_weight(*pair) for pair in pairs])
    return Measure(lambda weights: {"rsna_loss": ratio(*(weights @ sums))})


def rsna_loss(pairs: Sequence[tuple[Exam, Exam]]) -> float:
    return measure_exams(pairs).of(np.ones(len(pairs)))["rsna_loss"]


def _loss_and_weight(truth: Exam, predicted: Exam) -> tuple[float, float]:
    """One exam's summed terms. A slice weighs in proportion to its exam's share of positive slices."""
    weights, slice_weight = np.array(list(EXAM_WEIGHTS.values())), SLICE_WEIGHT * truth.slices.mean()
    loss = weights @ _losses(truth.labels, predicted.labels)
    loss += slice_weight * _losses(truth.slices, predicted.slices).sum()
    return loss, weights.sum() + slice_weight * len(truth.slices)


def _losses(truth: NDArray[Any], probability: NDArray[Any]) -> NDArray[np.float64]:
    """The organisers have not published where they clip a probability, so it is clipped as in our other metrics."""
    probability = probability.astype(np.float64)
    return log_loss(np.where(truth == 1, probability, 1 - probability))
