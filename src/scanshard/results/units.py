"""Writes one answer for each series, study, patient or slide: its records' mean, or what attention pooling says."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from scanshard.fields.base import Truth
from scanshard.formats.tables import write_columns
from scanshard.prediction.pooling import pool
from scanshard.results import match_truth
from scanshard.results.base import Predicted, Request
from scanshard.results.files import ATTENTION, UNITS
from scanshard.results.scored import Scored, ScoredUnits
from scanshard.support.messages import counted
from scanshard.tasks.base import spelled
from scanshard.tasks.units import Units
from scanshard.training.bags import bags_of


def write_units(request: Request, predicted: Predicted, records: Scored) -> ScoredUnits:
    unit, task, rows = str(request.options.by), match_truth.unit_task(request), predicted.rows
    units, decision = Units.of(rows, request.input.schema, unit), match_truth.decision_for(request, unit)
    truth, firsts = task.target.of_units(records.truth, units.numbers, decision.positive), rows.take(units.first_rows)
    outputs, attention = units.mean(records.outputs), None
    if cards := [member.pooling for member in request.members if member.pooling]:
        bags, attention = bags_of(rows, units, any(card.ordered for card in cards)), np.zeros_like(records.outputs)
        pooled = pool(request.members, predicted.runtime, request.input.fingerprints, predicted.parts, rows, bags)
        for number, answer in enumerate(pooled):
            outputs[number], attention[bags[number]] = answer
    scored = Scored(unit, task, decision, firsts, truth, outputs)
    write_columns(
        request.path(UNITS),
        ("first_id", firsts["id"].to_pylist()),
        ("records", units.sizes.tolist()),
        ("truth", list(_as_cells(truth, scored.known))),
        *task.columns(outputs, decision).items(),
        *task.more_columns(outputs, decision),
    )
    shown = None if attention is None else _write_attention(request, records, scored, units, attention)
    return ScoredUnits(scored, units, shown)


def unit_metrics(records: Scored, units: ScoredUnits) -> dict[str, Any]:
    scored = units.scored
    found = scored.metrics | {"by": scored.unit}
    if units.attention is not None:
        found["mean_of_records"] = scored.task.validation_metrics(scored.truth, units.members.mean(records.outputs))
    return found


def unit_warnings(request: Request, records: Scored, units: ScoredUnits) -> Iterator[str]:
    unit, is_known, numbers = units.scored.unit, units.scored.known, units.members.numbers
    if mixed := ((np.bincount(numbers, records.known) > 0) & ~is_known).sum():
        yield f"The records of a {unit} differ in their class {mixed:,} times, so those have no truth."
    if strays := (~records.known & is_known[numbers]).sum():
        yield (
            f"The answers that are scored by {unit} include {counted(strays, 'record')} without a label. "
            "If those are scouts or other series, leave them out with --where."
        )
    if match_truth.asks_another_question(request, unit) and units.scored.decision.source == "default":
        yield (
            f"The model's threshold for a {unit} was chosen with the other class as the positive one, so 0.5 is used. "
            "Give your own with --threshold."
        )


def _write_attention(request: Request, records: Scored, scored: Scored, units: Units, attention: NDArray[Any]) -> Any:
    """Returns each record's attention for its unit's leading output."""
    task, ids = scored.task, records.rows["id"]
    shown = attention[np.arange(len(ids)), task.leading_outputs(scored.outputs)[units.numbers]]
    each = zip(task.target.names, attention.T, strict=True) if task.outputs > 1 else ()
    write_columns(
        request.path(ATTENTION),
        ("id", ids.to_pylist()),
        ("first_id", ids.take(units.first_rows[units.numbers]).to_pylist()),
        ("attention", spelled(shown)),
        *((f"attention_{name}", spelled(values)) for name, values in each),
    )
    return shown


def _as_cells(truth: Truth, known: Any) -> Iterator[str]:
    """Several values share one cell, joined by bars in the order of their columns. An unknown one is blank."""
    for values, is_known in zip(truth.reshape(len(truth), -1), known, strict=True):
        yield "|".join("" if np.isnan(value) else f"{value:.10g}" for value in values) if is_known else ""
