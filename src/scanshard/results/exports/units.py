"""Writes one answer for each series, study, patient or slide: its records' mean, or what attention pooling says."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from scanshard.fields.base import Truth
from scanshard.formats.tables import write_columns
from scanshard.prediction.results import ATTENTION, UNITS, Attention, Pooled
from scanshard.results.exports import match_truth
from scanshard.results.exports.base import Request
from scanshard.support import storage
from scanshard.support.messages import counted
from scanshard.tasks.base import Outputs, RecordTask, spelled
from scanshard.tasks.evaluation import Evaluation, evaluate
from scanshard.tasks.units import Units


@dataclass(frozen=True)
class UnitResults:
    """What was found about the units."""

    evaluation: Evaluation | None
    metrics: dict[str, Any]
    warnings: list[str]
    attention: Attention | None


def write_units(request: Request, rows: pa.Table, truth: Truth, outputs: Outputs, pooled: Pooled | None) -> UnitResults:
    unit, task = str(request.options.by), match_truth.unit_task(request)
    target, units, decision = (
        task.target,
        Units.of(rows, request.input.schema, unit),
        match_truth.decision_for(request, unit),
    )
    own_truth, firsts = target.of_units(truth, units.numbers, decision.positive), rows.take(units.first_rows)
    answers, is_known, warnings = pooled.units if pooled else units.mean(outputs), target.is_known(own_truth), []
    if mixed := ((np.bincount(units.numbers, target.is_known(truth)) > 0) & ~is_known).sum():
        warnings.append(f"The records of a {unit} differ in their class {mixed:,} times, so those have no truth.")
    if strays := (~target.is_known(truth) & is_known[units.numbers]).sum():
        warnings.append(
            f"The answers that are scored by {unit} include {counted(strays, 'record')} without a label. "
            "If those are scouts or other series, leave them out with --where."
        )
    if match_truth.asks_another_question(request, unit) and decision.source == "default":
        warnings.append(
            f"The model's threshold for a {unit} was chosen with the other class as the positive one, so 0.5 is used. "
            "Give your own with --threshold."
        )
    write_columns(
        storage.join(request.out, UNITS),
        ("first_id", firsts["id"].to_pylist()),
        ("records", units.sizes.tolist()),
        ("truth", list(_as_cells(own_truth, is_known))),
        *task.columns(answers, decision).items(),
        *task.more_columns(answers, decision),
    )
    evaluation = evaluate(task, unit, own_truth, answers, firsts["group"].to_numpy(), decision, {})
    metrics = evaluation.as_metrics() | {"by": unit} if evaluation else {}
    if not pooled:
        return UnitResults(evaluation, metrics, warnings, None)
    if evaluation:
        metrics["mean_of_records"] = task.validation_metrics(own_truth, units.mean(outputs))
    shown = _write_attention(request, task, rows, units, pooled)
    return UnitResults(evaluation, metrics, warnings, Attention(unit, units.numbers, shown, answers, is_known))


def _write_attention(request: Request, task: RecordTask, rows: pa.Table, units: Units, pooled: Pooled) -> Any:
    """Returns each record's attention for its unit's highest output, or for the first of several numbers."""
    highest = pooled.units.argmax(axis=1) * (task.name != "regression")
    shown = pooled.attention[np.arange(len(rows)), highest[units.numbers]]
    each = zip(task.target.names, pooled.attention.T, strict=True) if task.outputs > 1 else ()
    write_columns(
        storage.join(request.out, ATTENTION),
        ("id", rows["id"].to_pylist()),
        ("first_id", rows["id"].take(units.first_rows[units.numbers]).to_pylist()),
        ("attention", spelled(shown)),
        *((f"attention_{name}", spelled(values)) for name, values in each),
    )
    return shown


def _as_cells(truth: Truth, known: Any) -> Iterator[str]:
    """Several values share one cell, joined by bars in the order of their columns. An unknown one is blank."""
    for values, is_known in zip(truth.reshape(len(truth), -1), known, strict=True):
        yield "|".join("" if np.isnan(value) else f"{value:.10g}" for value in values) if is_known else ""
