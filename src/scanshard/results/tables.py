"""Writes a row for each record, and for each unit of `--by`, whatever the task."""

import io
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from scanshard.fields.classes import Class
from scanshard.fields.labels import Labels
from scanshard.fields.numbers import Numbers
from scanshard.formats.tables import write_columns
from scanshard.prediction.explaining import explain
from scanshard.results import match_truth
from scanshard.results.base import Exporter, Predicted, Request, Results
from scanshard.results.files import EXPLANATIONS, PREDICTIONS, PROBABILITIES, SUBMISSION
from scanshard.results.reports.attention_sections import attention_sections, heat_sections
from scanshard.results.reports.page import Section
from scanshard.results.reports.predictions import record_sections
from scanshard.results.scored import Scored, ScoredUnits
from scanshard.results.table_scores import score_table
from scanshard.results.units import unit_metrics, unit_warnings, write_units
from scanshard.support import storage
from scanshard.support.config.options import ScoreOptions
from scanshard.tasks.units import require_unit
from scanshard.training.stage_cards import Embed


@dataclass(frozen=True)
class TableExporter(Exporter):
    """`predictions.csv` and its companions, with a submission of one answer for each record."""

    probability_column: str | None = None  # if set, the submission answers two classes with a probability, there
    shares: bool = False  # whether a true label may be the share of raters who said yes

    targets = Class, Labels, Numbers

    def check(self, request: Request) -> None:
        super().check(request)
        if request.options.by:
            require_unit(request.input.schema, request.options.by, request.input.name)
        match_truth.require_truth(request)
        match_truth.decision_for(request, "record")

    def embed(self, request: Request) -> Embed:
        return "whole" if request.members[0].pooling else None

    def write(self, request: Request, predicted: Predicted) -> Results:
        records, _, results = write_tables(request, predicted, predicted.parts.vectors(predicted.rows))
        answers = records.task.submitted(records.outputs, records.decision, self.probability_column)
        write_columns(request.path(SUBMISSION), ("id", records.rows["id"].to_pylist()), *answers.items())
        return results

    def score(self, truth: str, submission: str, options: ScoreOptions) -> dict[str, Any]:
        return score_table(truth, submission, options, probabilities=bool(self.probability_column), shares=self.shares)


def write_tables(request: Request, predicted: Predicted, outputs: Any) -> tuple[Scored, ScoredUnits | None, Results]:
    """Writes all but the submission."""
    task, decision, rows = match_truth.record_task(request), match_truth.decision_for(request, "record"), predicted.rows
    truth, subgroups = match_truth.truth_of(request, rows), request.input.schema.subgroups
    records, ids = (
        Scored("record", task, decision, rows, truth, outputs.astype(np.float64), subgroups),
        rows["id"].to_pylist(),
    )
    write_columns(request.path(PREDICTIONS), ("id", ids), *task.columns(records.outputs, decision).items())
    if more := task.more_columns(records.outputs, decision):
        write_columns(request.path(PROBABILITIES), ("id", ids), *more)
    metrics, warnings = records.metrics, list(match_truth.warnings_about(request, rows, records.evaluation))
    if units := write_units(request, predicted, records) if request.options.by else None:
        metrics |= {"units": unit_metrics(records, units)} if units.scored.evaluation else {}
        warnings += unit_warnings(request, records, units)
    sections = itertools.chain(
        record_sections(request, records, units),
        attention_sections(request, records, units),
        _explained(request, predicted, records) if request.options.explain else (),
    )
    return records, units, Results(metrics, warnings, sections)


def _explained(request: Request, predicted: Predicted, records: Scored) -> Iterator[Section]:
    """Explains the records that the report shows, and also writes their heat maps as numbers."""
    selections, names = records.selections(), records.task.target.names
    rows, content = records.rows.take(np.concatenate([each.rows for each in selections])), io.BytesIO()
    ids, found = rows["id"].to_pylist(), explain(request.members, predicted.runtime, request.input, rows)
    np.savez(content, ids=ids, names=names, heat=np.array([each.heat for each in found], np.float32))
    storage.write_bytes(request.path(EXPLANATIONS), content.getvalue())
    return heat_sections(names, selections, zip(ids, found, strict=True))
