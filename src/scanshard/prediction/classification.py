"""Writes and scores the predictions of a classifier."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from scanshard import storage
from scanshard.console import log
from scanshard.errors import some_of
from scanshard.prediction import rsna_submission
from scanshard.prediction.inputs import Input
from scanshard.prediction.parts import outputs_of
from scanshard.prediction.results import PREDICTIONS, PROBABILITIES, SUBMISSION, Results
from scanshard.sources.base import Reject
from scanshard.sources.classes import BINARY_CLASSES
from scanshard.tables import write_table
from scanshard.training.card import ModelCard
from scanshard.training.metrics import class_probabilities, classification_metrics


def write_classes(
    out: str, rows: pa.Table, rejects: Sequence[Reject], input: Input, card: ModelCard
) -> Results:
    rows = rows.sort_by("id")
    ids, probabilities = rows["id"].to_pylist(), class_probabilities(outputs_of(rows))
    chosen = probabilities.argmax(axis=1)
    is_binary = len(card.classes) == 2
    shown = [f"{value:.7g}" for value in (probabilities[:, 1] if is_binary else probabilities.max(axis=1))]
    write_table(
        storage.join(out, PREDICTIONS), ("id", "label", "probability"), zip(ids, chosen, shown, strict=True)
    )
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

    submission = storage.join(out, SUBMISSION)
    if input.kind == "rsna" and is_binary:
        exams = rsna_submission.exams_from_slices(rows, probabilities[:, 1], card)
        if any(chunk.split == "test" for chunk in input.chunks):
            exams = rsna_submission.with_unreadable(exams, rejects, card)
        exams = rsna_submission.consistent(exams)
        write_table(submission, ("id", "label"), rsna_submission.submission_rows(exams))
        metrics |= rsna_submission.exam_metrics(exams, card)
    elif is_binary and input.kind in ("dicom", "text"):
        write_table(
            submission, ("id", "toxic" if input.kind == "text" else "label"), zip(ids, shown, strict=True)
        )
    else:
        are_numbers = all(name.lstrip("-").isdecimal() for name in card.classes)
        answers = [card.classes[each] for each in chosen] if are_numbers else chosen
        write_table(submission, ("id", "label"), zip(ids, answers, strict=True))
    return Results(rows, metrics, labels, probabilities)


def _labels_in_model_classes(rows: pa.Table, input: Input, card: ModelCard) -> NDArray[np.int64]:
    """Another dataset may number the same classes differently, so they are matched by name."""
    unknown = [name for name in input.classes if name not in card.classes]
    if unknown:
        log.warning(
            "The model knows no class %s; those records are left out of the metrics.", some_of(unknown)
        )
    renumbered = np.array(
        [card.classes.index(name) if name in card.classes else -1 for name in input.classes] + [-1]
    )
    return renumbered[rows["label"].cast(pa.int64()).fill_null(-1).to_numpy()]
