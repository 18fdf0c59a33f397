"""From slice probabilities to whole exams: the RSNA submission and its loss."""

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from scanshard.sources.base import Reject
from scanshard.sources.rsna import image_id
from scanshard.support.errors import some_of
from scanshard.support.messages import counted, log
from scanshard.tasks.exams import DECIMALS, SCORED_LABELS, Exam, make_consistent, rsna_loss
from scanshard.training.card import ModelCard

_STRONGEST_SLICES = 3  # a clot spans several slices, and one alone is more often noise
_SURE = 0.99  # a guess from slices alone deserves no more


@dataclass(frozen=True)
class PredictedExam:
    """One exam's rows of the submission."""

    study: str
    images: list[str]
    predicted: Exam
    truth: Exam | None


def guess_from_slices(slices: NDArray[np.float64], card: ModelCard) -> Exam:
    """Guesses an exam's labels from its strongest slices, for a model that has no exam stage."""
    positive = float(np.clip(np.sort(slices)[-_STRONGEST_SLICES:].mean(), 1 - _SURE, _SURE))
    return Exam(_labels_given(positive, card), slices)


def _labels_given(positive: float, card: ModelCard) -> NDArray[np.float64]:
    """Shares an exam's probability of embolism out among the labels as the training exams do."""
    shares = _shares(card)
    without = shares[:2].sum()
    return np.clip(
        np.concatenate([shares[:2] * (1 - positive) / without, shares[2:] * positive / max(1 - without, 0.01)]),
        0.001,
        _SURE,
    )


def _shares(card: ModelCard) -> NDArray[np.float64]:
    return np.clip([card.exam_shares.get(name, 0.3) for name in SCORED_LABELS], 0.001, 0.999)


def with_unreadable(exams: list[PredictedExam], rejects: Sequence[Reject], card: ModelCard) -> list[PredictedExam]:
    """A submission needs a row for every test slice, so one that could not be read gets the prevalence."""
    lost = [reject.path for reject in rejects if reject.status == "rejected" and reject.path.startswith("test/")]
    fallback = min(card.class_shares[1], 0.5)
    by_study = {exam.study: exam for exam in exams}
    for path in lost:
        study = path.split("/")[1]
        exam = by_study.get(study) or PredictedExam(study, [], Exam(_shares(card), np.zeros(0)), None)
        predicted = Exam(exam.predicted.labels, np.append(exam.predicted.slices, fallback))
        by_study[study] = PredictedExam(study, [*exam.images, image_id(path)], predicted, None)
    if lost:
        log.warning(
            "%s could not be read, and got the training prevalence, %.4f, in submission.csv: %s.",
            counted(len(lost), "test slice"),
            fallback,
            some_of(lost),
        )
    return list(by_study.values())


def consistent(exams: Sequence[PredictedExam]) -> list[PredictedExam]:
    """Makes each exam obey the competition's rules. It rounds first, since they apply to the numbers as written."""

    def rounded(exam: Exam) -> Exam:
        return Exam(
            *(
                np.clip(values.round(DECIMALS), 10**-DECIMALS, 1 - 10**-DECIMALS)
                for values in (exam.labels, exam.slices)
            )
        )

    return [dataclasses.replace(exam, predicted=make_consistent(rounded(exam.predicted))) for exam in exams]


def submission_rows(exams: Sequence[PredictedExam]) -> Iterator[tuple[str, str]]:
    for exam in exams:
        ids = [*(f"{exam.study}_{name}" for name in SCORED_LABELS), *exam.images]
        for id, probability in zip(ids, [*exam.predicted.labels, *exam.predicted.slices], strict=True):
            yield id, f"{probability:.{DECIMALS}f}"


def exam_metrics(exams: Sequence[PredictedExam], card: ModelCard) -> dict[str, float]:
    """The loss, and that of always answering with the training prevalence."""
    truths = [exam.truth for exam in exams if exam.truth]
    if not truths:
        return {}
    constant = [Exam(_shares(card), np.full(len(truth.slices), card.class_shares[1])) for truth in truths]
    return {
        "rsna_loss": rsna_loss(truths, [exam.predicted for exam in exams if exam.truth]),
        "rsna_loss_baseline": rsna_loss(truths, constant),
    }
