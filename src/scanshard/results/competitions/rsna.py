"""Writes and scores the competition's submission, which labels every slice and every exam."""

import dataclasses
from typing import Any

import numpy as np

from scanshard.fields.classes import Class
from scanshard.fields.schema import Schema
from scanshard.formats.tables import write_table
from scanshard.prediction.pooling import pool
from scanshard.results.base import Predicted, Request, Results
from scanshard.results.competitions import rsna_submission as rsna
from scanshard.results.files import SUBMISSION
from scanshard.results.submissions import ANSWER_COLUMNS, numbers_in, open_submission, require_same_ids
from scanshard.results.tables import TableExporter, write_tables
from scanshard.sources.rsna_tables import EXAM_LABELS, SliceRow, read_slices
from scanshard.support.config.options import ScoreOptions
from scanshard.support.errors import ScanshardError
from scanshard.support.messages import log
from scanshard.tasks.base import Outputs
from scanshard.tasks.exams import SCORED_LABELS, Exam, exam_truths, loss_and_weight, rsna_loss
from scanshard.tasks.intervals import middle, resampled_weights
from scanshard.training.bags import ordered_exams
from scanshard.training.stage_cards import Embed


class RsnaExporter(TableExporter):
    """The plain tables of the slices, and a submission of whole exams."""

    targets = (Class,)  # type: ignore[assignment]

    def takes(self, schema: Schema) -> bool:
        return super().takes(schema) and len(schema.target.names) == 2

    def check(self, request: Request) -> None:
        if request.members[0].pooling:
            raise ScanshardError(
                f"{request.members[0].folder} pools other data than RSNA's. Predict with --kind dicom."
            )
        super().check(request)

    def embed(self, request: Request) -> Embed:
        return "exam" if all(member.exams for member in request.members) else None

    def write(self, request: Request, predicted: Predicted) -> Results:
        card, (exams, slices) = request.members[0].card, self._whole_exams(request, predicted)
        records, _, results = write_tables(request, predicted, slices)
        if any(chunk.split == "test" for chunk in request.input.chunks):
            exams = rsna.with_unreadable(exams, predicted.rejects, card)
        exams = rsna.consistent(exams)
        write_table(request.path(SUBMISSION), ("id", "label"), rsna.submission_rows(exams))
        losses = rsna.exam_metrics(exams, card)
        if losses and (evaluation := records.evaluation):  # the report's sections are made later, and show this too
            sums = np.array([loss_and_weight(exam.truth, exam.predicted) for exam in exams if exam.truth])
            evaluation.values["rsna_loss"], evaluation.baseline["rsna_loss"] = losses.values()
            if ends := middle(np.divide(*(weights @ sums)) for weights in resampled_weights(np.arange(len(sums)))):
                evaluation.intervals["rsna_loss"] = ends
        return dataclasses.replace(results, metrics=results.metrics | losses)

    def _whole_exams(self, request: Request, predicted: Predicted) -> tuple[list[rsna.PredictedExam], Outputs]:
        """The exams, and each slice's probability as the second stage leaves it."""
        rows, members, exams = predicted.rows, request.members, ordered_exams(predicted.rows)
        ids, orders, slices = rows["id"].to_pylist(), list(exams.values()), predicted.parts.vectors(rows).astype(float)
        if self.embed(request):
            pooled = pool(members, predicted.runtime, request.input.fingerprints, predicted.parts, rows, orders)
            answers = [Exam(*own) for own in pooled]
        else:
            log.info("The exam labels are guessed from the slices. `scanshard train-exams` adds a model for them.")
            answers = [rsna.guess_from_slices(slices[own, 0], members[0].card) for own in orders]
        found = []
        for (study, own), exam, truth in zip(exams.items(), answers, exam_truths(rows, orders), strict=True):
            slices[own, 0] = exam.slices
            found.append(rsna.PredictedExam(study, [ids[row] for row in own], exam, truth))
        return found, slices

    def score(self, truth: str, submission: str, options: ScoreOptions) -> dict[str, Any]:
        table = open_submission(submission)
        given = numbers_in(table, [table.require(*ANSWER_COLUMNS)], probabilities=True)
        slices_of: dict[str, dict[str, SliceRow]] = {}
        for row in read_slices(truth, labelled=True):
            slices_of.setdefault(row.study, {})[row.image] = row
        ids_of = {study: [*(f"{study}_{name}" for name in SCORED_LABELS), *rows] for study, rows in slices_of.items()}
        if options.partial:  # whole exams may be left out, but no part of one
            ids_of = {study: ids for study, ids in ids_of.items() if any(id in given for id in ids)}
        require_same_ids(dict.fromkeys(id for ids in ids_of.values() for id in ids), given, truth, submission, False)

        truths, predictions = [], []
        for study, ids in ids_of.items():
            rows, values = list(slices_of[study].values()), np.array([given[id][0] for id in ids])
            labels = [rows[0].exam_labels[EXAM_LABELS.index(name)] for name in SCORED_LABELS]
            truths.append(Exam(np.array(labels), np.array([row.label for row in rows])))
            predictions.append(Exam(values[: len(labels)], values[len(labels) :]))
        label_shares, slice_share = (
            np.mean([each.labels for each in truths], axis=0),
            np.concatenate([each.slices for each in truths]).mean(),
        )
        constant = [Exam(label_shares, np.full(len(each.slices), slice_share)) for each in truths]
        return {
            "rsna_loss": rsna_loss(truths, predictions),
            "rsna_loss_baseline": rsna_loss(truths, constant),
            "exams": len(truths),
            "inconsistent_exams": sum(not each.is_consistent for each in predictions),
        }
