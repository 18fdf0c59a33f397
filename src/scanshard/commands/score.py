"""`score`: a competition's metric, from a table of truth and a submission."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np

from scanshard import storage
from scanshard.competitions.rsna.rules import SCORED_LABELS, Exam, rsna_loss
from scanshard.imaging.runs import Runs
from scanshard.sources.classes import number_in
from scanshard.sources.hubmap_annotations import read_masks
from scanshard.sources.rsna_tables import EXAM_LABELS, SliceRow, read_slices
from scanshard.support.errors import ScanshardError, did_you_mean, some_of
from scanshard.tables import clean, read_table
from scanshard.tasks.metrics import area_under_roc, choice_metrics, class_probabilities, dice

_ID_COLUMNS = ("id", "file", "path")
_ANSWER_COLUMNS = ("label", "toxic", "class", "target")


def score(kind: str, truth: storage.AnyPath, submission: storage.AnyPath, *, partial: bool = False) -> dict[str, Any]:
    """The metrics of a submission. With `partial`, it may cover only some of the truth, such as a validation split."""
    if kind not in _SCORERS:
        raise ScanshardError(f"There is no metric for '{kind}'. {did_you_mean(kind, _SCORERS)}")
    return _SCORERS[kind](storage.absolute(truth), storage.absolute(submission), partial)


def slide_dice(truth: Runs, predicted: Runs) -> float:
    return dice(truth.overlap(predicted), truth.area + predicted.area)


def _require_same_ids(
    wanted: Collection[str], given: Collection[str], truth: str, submission: str, partial: bool
) -> None:
    if extra := [id for id in given if id not in wanted]:
        raise ScanshardError(
            f"{submission} has ids that {truth} lacks: {some_of(extra)}. Check that the two belong together."
        )
    missing = [id for id in wanted if id not in given]
    if not given or (missing and not partial):
        raise ScanshardError(
            f"{submission} has no row for {some_of(missing) or 'anything'}. "
            "Add the rows, or score the rest with --partial."
        )


def _score_hubmap(truth: str, submission: str, partial: bool) -> dict[str, Any]:
    true, predicted = read_masks(truth), read_masks(submission)
    _require_same_ids(true, predicted, truth, submission, partial)
    scores = {id: slide_dice(true[id], runs) for id, runs in predicted.items()}
    return {"dice": float(np.mean(list(scores.values()))), "dice_per_slide": scores}


def _answers(path: str) -> dict[str, str]:
    table = read_table(path, (*_ID_COLUMNS, *_ANSWER_COLUMNS))
    id_at, answer_at = table.require(*_ID_COLUMNS), table.require(*_ANSWER_COLUMNS)
    answers: dict[str, str] = {}
    for line, cells in table.rows():
        id, answer = clean(cells[id_at]), clean(cells[answer_at])
        if not answer or answers.setdefault(id, answer) != answer:
            raise ScanshardError(f"{path}, line {line}: '{id}' has no answer, or two. Give it one.")
    return answers


def _probabilities(path: str) -> dict[str, float]:
    numbers = {}
    for id, answer in _answers(path).items():
        number = number_in(answer)
        if number is None or not 0 <= number <= 1:
            raise ScanshardError(f"{path}: '{answer}' for '{id}' is not a number from 0 to 1. Correct it.")
        numbers[id] = number
    return numbers


def _score_rsna(truth: str, submission: str, partial: bool) -> dict[str, Any]:
    given = _probabilities(submission)
    slices_of: dict[str, dict[str, SliceRow]] = {}
    for row in read_slices(truth, labelled=True):
        slices_of.setdefault(row.study, {})[row.image] = row
    ids_of = {study: [*(f"{study}_{name}" for name in SCORED_LABELS), *rows] for study, rows in slices_of.items()}
    if partial:  # whole exams may be left out, but no part of one
        ids_of = {study: ids for study, ids in ids_of.items() if any(id in given for id in ids)}
    _require_same_ids(dict.fromkeys(id for ids in ids_of.values() for id in ids), given, truth, submission, False)

    truths, predictions = [], []
    for study, ids in ids_of.items():
        rows, values = list(slices_of[study].values()), np.array([given[id] for id in ids])
        labels = [rows[0].exam_labels[EXAM_LABELS.index(name)] for name in SCORED_LABELS]
        truths.append(Exam(np.array(labels), np.array([row.label for row in rows])))
        predictions.append(Exam(values[: len(labels)], values[len(labels) :]))
    shares = (
        np.mean([each.labels for each in truths], axis=0),
        np.concatenate([each.slices for each in truths]).mean(),
    )
    return {
        "rsna_loss": rsna_loss(truths, predictions),
        "rsna_loss_baseline": rsna_loss(
            truths, [Exam(shares[0], np.full(len(each.slices), shares[1])) for each in truths]
        ),
        "exams": len(truths),
        "inconsistent_exams": sum(not each.is_consistent for each in predictions),
    }


def _score_probabilities(truth: str, submission: str, partial: bool) -> dict[str, Any]:
    true, given = _probabilities(truth), _probabilities(submission)
    _require_same_ids(true, given, truth, submission, partial)
    labels = np.array([true[id] >= 0.5 for id in given], int)
    probabilities = class_probabilities(np.array(list(given.values()))[:, None])
    return {
        "auc": area_under_roc(labels, probabilities),
        **choice_metrics(labels, probabilities.argmax(axis=1)),
        "records": len(given),
    }


def _score_choices(truth: str, submission: str, partial: bool) -> dict[str, Any]:
    true, given = _answers(truth), _answers(submission)
    _require_same_ids(true, given, truth, submission, partial)

    def spelled_alike(answers: Mapping[str, str]) -> list[str]:
        return [answers[id] if (number := number_in(answers[id])) is None else f"{number:g}" for id in given]

    labels, chosen = spelled_alike(true), spelled_alike(given)
    # `predict` answers with numbers where the classes have names.
    if all(map(str.isdecimal, chosen)) and not any(map(str.isdecimal, labels)):
        names = sorted(set(true.values()))
        chosen = [names[int(each)] if int(each) < len(names) else each for each in chosen]
    return {**choice_metrics(np.array(labels), np.array(chosen)), "records": len(given)}


def _score_labels(truth: str, submission: str, partial: bool) -> dict[str, Any]:
    is_binary = all(number_in(answer) in (0, 1) for answer in _answers(truth).values())
    return (_score_probabilities if is_binary else _score_choices)(truth, submission, partial)


_SCORERS: dict[str, Callable[[str, str, bool], dict[str, Any]]] = {
    "dicom": _score_labels,
    "rsna": _score_rsna,
    "hubmap": _score_hubmap,
    "images": _score_choices,
    "text": _score_probabilities,
    "tfrecords": _score_labels,
}
