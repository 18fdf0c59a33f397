"""Writes a row for each record, and for each unit of `--by`, whatever the task."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from scanshard.fields.schema import Schema
from scanshard.formats.tables import write_columns
from scanshard.prediction.parts import Parts, outputs_of
from scanshard.prediction.results import PREDICTIONS, PROBABILITIES, SUBMISSION, Pooled, Results
from scanshard.results.exports import match_truth
from scanshard.results.exports.base import Request
from scanshard.results.exports.table_scores import score_table
from scanshard.results.exports.units import write_units
from scanshard.sources.base import Reject
from scanshard.support import storage
from scanshard.support.config.options import ScoreOptions
from scanshard.tasks.base import Outputs
from scanshard.tasks.evaluation import evaluate
from scanshard.tasks.units import Units, require_unit


@dataclass(frozen=True)
class TableExporter:
    """`predictions.csv` and its companions, with a submission of one answer for each record."""

    probability_column: str | None = None  # if set, the submission answers two classes with a probability, there
    shares: bool = False  # whether a true label may be the share of raters who said yes

    def takes(self, schema: Schema) -> bool:
        return schema.target.feature == "label"

    def check(self, request: Request) -> None:
        if request.options.by:
            require_unit(request.input.schema, request.options.by, request.input.name)
        match_truth.require_truth(request)
        match_truth.decision_for(request, "record")

    def needs_embeddings(self, request: Request) -> bool:
        return False

    def write(self, request: Request, parts: Parts, rows: pa.Table, rejects: Sequence[Reject]) -> Results:
        results = self.write_tables(request, parts, rows.sort_by("id"))
        rows = results.rows
        assert results.outputs is not None
        answers = self._answers(request, results.outputs)
        write_columns(storage.join(request.out, SUBMISSION), ("id", rows["id"].to_pylist()), *answers.items())
        return results

    def write_tables(self, request: Request, parts: Parts, rows: pa.Table) -> Results:
        """Writes all but the submission. The rows are in the order of their ids."""
        if not request.members[0].pooling:
            return self.write_records(request, rows, self.outputs_in(parts, rows))
        from scanshard.prediction.pooling import pool

        units = Units.of(rows, request.input.schema, str(request.options.by))
        pooled = pool(request.members, request.input.fingerprints, parts, rows, units)
        return self.write_records(request, rows, pooled.records, pooled)

    def outputs_in(self, parts: Parts, rows: pa.Table) -> Outputs:
        return outputs_of(rows).astype(np.float64)

    def write_records(
        self, request: Request, rows: pa.Table, outputs: Outputs, pooled: Pooled | None = None
    ) -> Results:
        task, decision = match_truth.record_task(request), match_truth.decision_for(request, "record")
        ids, truth = ("id", rows["id"].to_pylist()), match_truth.truth_of(request, rows)
        write_columns(storage.join(request.out, PREDICTIONS), ids, *task.columns(outputs, decision).items())
        if more := task.more_columns(outputs, decision):
            write_columns(storage.join(request.out, PROBABILITIES), ids, *more)

        subgroups = {
            name: rows[name].to_numpy() for name in request.input.schema.subgroups if name in rows.column_names
        }
        of_records = evaluate(task, "record", truth, outputs, rows["group"].to_numpy(), decision, subgroups)
        warnings = list(match_truth.warnings_about(request, rows, of_records))
        metrics, known = of_records.as_metrics() if of_records else {}, task.target.is_known(truth)
        if not request.options.by:
            return Results(rows, metrics, warnings, outputs, known, [of_records] if of_records else [])
        units = write_units(request, rows, truth, outputs, pooled)
        metrics |= {"units": units.metrics} if units.metrics else {}
        evaluations = [each for each in (of_records, units.evaluation) if each]
        return Results(rows, metrics, warnings + units.warnings, outputs, known, evaluations, attention=units.attention)

    def score(self, truth: str, submission: str, options: ScoreOptions) -> dict[str, Any]:
        return score_table(truth, submission, options, probabilities=bool(self.probability_column), shares=self.shares)

    def _answers(self, request: Request, outputs: Outputs) -> Mapping[str, Sequence[Any]]:
        task = match_truth.record_task(request)
        columns, names = task.columns(outputs, match_truth.decision_for(request, "record")), task.target.names
        if task.target.label_shape:
            return columns
        if self.probability_column and len(names) == 2:
            return {self.probability_column: columns["probability"]}
        are_numbers = all(name.lstrip("-").isdecimal() for name in names)
        return {"label": [names[each] for each in columns["label"]] if are_numbers else columns["label"]}
