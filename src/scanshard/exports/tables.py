"""Writes a row for each record, and for each unit of `--by`, whatever the task."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from scanshard import storage
from scanshard.config.options import ScoreOptions
from scanshard.exports import judging
from scanshard.exports.base import Request
from scanshard.exports.table_scores import score_table
from scanshard.fields.base import Truth
from scanshard.fields.schema import Schema
from scanshard.prediction.parts import Parts, outputs_of
from scanshard.prediction.results import PREDICTIONS, PROBABILITIES, SUBMISSION, UNITS, Results
from scanshard.sources.base import Reject
from scanshard.support.errors import ScanshardError
from scanshard.tables import write_table
from scanshard.tasks.base import Outputs, RecordTask
from scanshard.tasks.evaluation import Evaluation, evaluate
from scanshard.tasks.units import Units


@dataclass(frozen=True)
class TableExporter:
    """`predictions.csv` and its companions, with a submission of one answer for each record."""

    probability_column: str | None = None  # if set, the submission answers two classes with a probability, there
    shares: bool = False  # whether a true label may be the share of raters who said yes

    def takes(self, schema: Schema) -> bool:
        return schema.target.feature == "label"

    def check(self, request: Request) -> None:
        unit, known = request.options.by, request.input.schema.units
        if unit and unit not in known:
            remedy = f"Give its table of labels a column {unit}_id" + f", or use --by {' or '.join(known)}" * bool(
                known
            )
            raise ScanshardError(f"{request.input.name} does not say which {unit} each record belongs to. {remedy}.")
        judging.require_truth(request)
        judging.decision_for(request, "record")

    def needs_embeddings(self, request: Request) -> bool:
        return False

    def write(self, request: Request, parts: Parts, rows: pa.Table, rejects: Sequence[Reject]) -> Results:
        rows = rows.sort_by("id")
        results = self.write_records(request, rows, outputs_of(rows).astype(np.float64))
        assert results.outputs is not None
        answers = self._answers(request, results.outputs)
        _write_columns(storage.join(request.out, SUBMISSION), ("id", rows["id"].to_pylist()), *answers.items())
        return results

    def write_records(self, request: Request, rows: pa.Table, outputs: Outputs) -> Results:
        """Writes all but the submission. The rows are in the order of their ids."""
        task, decision = judging.record_task(request), judging.decision_for(request, "record")
        ids, truth = ("id", rows["id"].to_pylist()), judging.truth_of(request, rows)
        _write_columns(storage.join(request.out, PREDICTIONS), ids, *task.columns(outputs, decision).items())
        if more := task.more_columns(outputs, decision):
            _write_columns(storage.join(request.out, PROBABILITIES), ids, *more)

        subgroups = {
            name: rows[name].to_numpy() for name in request.input.schema.subgroups if name in rows.column_names
        }
        of_records = evaluate(task, "record", truth, outputs, rows["group"].to_numpy(), decision, subgroups)
        warnings = list(judging.warnings_about(request, rows, of_records))
        of_units = _write_units(request, task, rows, truth, outputs, warnings) if request.options.by else None
        metrics = of_records.as_metrics() if of_records else {}
        if of_units:
            metrics["units"] = of_units.as_metrics() | {"by": of_units.unit}
        evaluations = [each for each in (of_records, of_units) if each]
        return Results(rows, metrics, warnings, outputs, task.target.is_known(truth), evaluations)

    def score(self, truth: str, submission: str, options: ScoreOptions) -> dict[str, Any]:
        return score_table(truth, submission, options, probabilities=bool(self.probability_column), shares=self.shares)

    def _answers(self, request: Request, outputs: Outputs) -> Mapping[str, Sequence[Any]]:
        task = judging.record_task(request)
        columns, names = task.columns(outputs, judging.decision_for(request, "record")), task.target.names
        if task.target.label_shape:
            return columns
        if self.probability_column and len(names) == 2:
            return {self.probability_column: columns["probability"]}
        are_numbers = all(name.lstrip("-").isdecimal() for name in names)
        return {"label": [names[each] for each in columns["label"]] if are_numbers else columns["label"]}


def _write_units(
    request: Request, task: RecordTask, rows: pa.Table, truth: Truth, outputs: Outputs, warnings: list[str]
) -> Evaluation | None:
    """A unit's output is the mean of its records' outputs."""
    unit, target = str(request.options.by), task.target
    units, decision = Units.of(rows, request.input.schema, unit), judging.decision_for(request, unit)
    pooled, means, firsts = (
        target.of_units(truth, units.numbers, decision.positive),
        units.mean(outputs),
        rows.take(units.first_rows),
    )
    labelled = np.bincount(units.numbers, target.is_known(truth)) > 0
    if mixed := (labelled & ~target.is_known(pooled)).sum():
        warnings.append(f"The records of a {unit} differ in their class {mixed:,} times, so those have no truth.")
    _write_columns(
        storage.join(request.out, UNITS),
        ("first_id", firsts["id"].to_pylist()),
        ("records", units.sizes.tolist()),
        ("truth", list(_as_cells(pooled, target.is_known(pooled)))),
        *task.columns(means, decision).items(),
        *task.more_columns(means, decision),
    )
    return evaluate(task, unit, pooled, means, firsts["group"].to_numpy(), decision, {})


def _as_cells(truth: Truth, known: Any) -> Iterator[str]:
    """Several values share one cell, joined by bars in the order of their columns. An unknown one is blank."""
    for values, is_known in zip(truth.reshape(len(truth), -1), known, strict=True):
        yield "|".join("" if np.isnan(value) else f"{value:.10g}" for value in values) if is_known else ""


def _write_columns(path: str, *columns: tuple[str, Sequence[Any]]) -> None:
    write_table(path, [name for name, _ in columns], zip(*(values for _, values in columns), strict=True))
