"""Writes and scores the predictions of a classifier."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from sklearn.metrics import confusion_matrix

from scanshard import storage
from scanshard.competitions.rsna import submission as rsna_submission
from scanshard.competitions.rsna.refinement import refine
from scanshard.competitions.rsna.sequences import ordered_exams
from scanshard.prediction.ensemble import Member
from scanshard.prediction.inputs import Input
from scanshard.prediction.parts import outputs_of
from scanshard.prediction.results import PREDICTIONS, PROBABILITIES, SUBMISSION, Results
from scanshard.sources.base import Reject
from scanshard.sources.classes import BINARY_CLASSES
from scanshard.support.console import log
from scanshard.support.errors import some_of
from scanshard.tables import write_table
from scanshard.tasks.metrics import area_under_roc, class_probabilities, classification_metrics
from scanshard.training.card import ModelCard


def write_classes(
    out: str, rows: pa.Table, rejects: Sequence[Reject], input: Input, members: Sequence[Member]
) -> Results:
    rows, card = rows.sort_by("id"), members[0].card
    ids, outputs, exams = rows["id"].to_pylist(), outputs_of(rows), None
    if input.kind == "rsna" and len(card.classes) == 2:
        exams, outputs = _whole_exams(rows, outputs, input, members)
    probabilities = class_probabilities(outputs)
    chosen = probabilities.argmax(axis=1)
    is_binary = len(card.classes) == 2
    shown = [f"{value:.7g}" for value in (probabilities[:, 1] if is_binary else probabilities.max(axis=1))]
    write_table(storage.join(out, PREDICTIONS), ("id", "label", "probability"), zip(ids, chosen, shown, strict=True))
    if card.classes != BINARY_CLASSES:
        write_table(
            storage.join(out, PROBABILITIES),
            ("id", "class", *card.classes),
            (
                (id, card.classes[each.argmax()], *(f"{p:.7g}" for p in each))
                for id, each in zip(ids, probabilities, strict=True)
            ),
        )

    labels = _labels_in_model_classes(rows, input, card)
    known = labels >= 0
    metrics: dict[str, Any] = {}
    if known.any():
        metrics = classification_metrics(labels[known], probabilities[known]) | {"records": int(known.sum())}
        classes = range(len(card.classes))
        metrics["confusion_matrix"] = confusion_matrix(labels[known], chosen[known], labels=classes).tolist()
        if "language" in rows.column_names:
            metrics["auc_by_language"] = _by_language(
                rows["language"].to_numpy()[known], labels[known], probabilities[known]
            )

    submission = storage.join(out, SUBMISSION)
    if exams is not None:
        if any(chunk.split == "test" for chunk in input.chunks):
            exams = rsna_submission.with_unreadable(exams, rejects, card)
        exams = rsna_submission.consistent(exams)
        write_table(submission, ("id", "label"), rsna_submission.submission_rows(exams))
        metrics |= rsna_submission.exam_metrics(exams, card)
    elif is_binary and input.kind in ("dicom", "text"):
        write_table(submission, ("id", "toxic" if input.kind == "text" else "label"), zip(ids, shown, strict=True))
    else:
        are_numbers = all(name.lstrip("-").isdecimal() for name in card.classes)
        answers = [card.classes[each] for each in chosen] if are_numbers else chosen
        write_table(submission, ("id", "label"), zip(ids, answers, strict=True))
    return Results(
        rows, metrics, labels, probabilities, [(exam.truth, exam.predicted) for exam in exams or () if exam.truth]
    )


def has_exam_stage(members: Sequence[Member], input: Input) -> bool:
    return input.kind == "rsna" and all(member.exams for member in members)


def _whole_exams(
    rows: pa.Table, outputs: NDArray[Any], input: Input, members: Sequence[Member]
) -> tuple[list[rsna_submission.PredictedExam], NDArray[Any]]:
    """The exams, and each slice's probability as the second stage leaves it."""
    ids, exams, slices = rows["id"].to_pylist(), ordered_exams(rows), outputs[:, :1].astype(np.float64)
    orders = list(exams.values())
    if has_exam_stage(members, input):
        predicted = refine(members, outputs[:, 1:], rows, orders, input.fingerprint)
    else:
        log.info("The exam labels are guessed from the slices. `scanshard train-exams` adds a model for them.")
        predicted = [rsna_submission.guess_from_slices(slices[own, 0], members[0].card) for own in orders]
    found = []
    for (study, own), exam, truth in zip(
        exams.items(), predicted, rsna_submission.exam_truths(rows, orders), strict=True
    ):
        slices[own, 0] = exam.slices
        found.append(rsna_submission.PredictedExam(study, [ids[row] for row in own], exam, truth))
    return found, slices


def _by_language(languages: NDArray[Any], labels: NDArray[Any], probabilities: NDArray[Any]) -> dict[str, float | None]:
    return {
        name: area_under_roc(labels[languages == name], probabilities[languages == name])
        for name in sorted(filter(None, set(languages)))
    }


def _labels_in_model_classes(rows: pa.Table, input: Input, card: ModelCard) -> NDArray[np.int64]:
    """Another dataset may number the same classes differently, so they are matched by name."""
    unknown = [name for name in input.classes if name not in card.classes]
    if unknown:
        log.warning("The model knows no class %s; those records are left out of the metrics.", some_of(unknown))
    renumbered = np.array([card.classes.index(name) if name in card.classes else -1 for name in input.classes] + [-1])
    return renumbered[rows["label"].cast(pa.int64()).fill_null(-1).to_numpy()]
