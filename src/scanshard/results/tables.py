"""Writes a row for each record, and for each unit of `--by`: its records' mean, or what attention pooling says."""

import io
import itertools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from scanshard.fields.base import Truth
from scanshard.fields.classes import Class
from scanshard.fields.labels import Labels
from scanshard.fields.numbers import Numbers
from scanshard.formats.tables import Spelled, write_columns
from scanshard.prediction.ensemble import Member
from scanshard.prediction.entries import STUDY
from scanshard.prediction.explaining import explain
from scanshard.prediction.inputs import Input
from scanshard.prediction.night import ARCHIVED
from scanshard.results import match_truth
from scanshard.results.base import Exporter, Predicted, Request, Results
from scanshard.results.files import (
    ATTENTION,
    EXPLANATIONS,
    PREDICTIONS,
    PROBABILITIES,
    SUBMISSION,
    UNITS,
    column_for,
)
from scanshard.results.reports.page import Section
from scanshard.results.reports.predictions import attention_sections, heat_sections, record_sections
from scanshard.results.scored import Scored, ScoredUnits
from scanshard.results.submissions import score_table
from scanshard.support import storage
from scanshard.support.config.options import ScoreOptions, UnitName
from scanshard.support.messages import counted, log
from scanshard.tasks.base import Outputs
from scanshard.tasks.units import Units, bags_of, require_unit
from scanshard.training.card import Embed

Column = tuple[str, Iterable[Any]]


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

    def unit_of(self, member: Member, input: Input) -> UnitName | None:
        """It is the unit that has the label. Input without labels follows the training data."""
        unit = (input.schema if input.schema.target.names else member.schema).label_unit
        return cast(UnitName, unit) if unit in input.schema.units else None

    def embed(self, request: Request) -> Embed:
        return "whole" if request.members[0].pooling else None

    def write(self, predicted: Predicted) -> Results:
        records, _, results = write_tables(predicted, predicted.outputs)
        answers = records.task.submitted(records.outputs, records.decision, self.probability_column)
        write_columns(predicted.path(SUBMISSION), ("id", records.rows["id"].to_pylist()), *_named(answers, records))
        return results

    def score(self, truth: str, submission: str, options: ScoreOptions) -> dict[str, Any]:
        return score_table(truth, submission, options, probabilities=bool(self.probability_column), shares=self.shares)


def write_tables(predicted: Predicted, outputs: Outputs) -> tuple[Scored, ScoredUnits | None, Results]:
    """Writes all but the submission."""
    task, decision = match_truth.record_task(predicted), match_truth.decision_for(predicted, "record")
    truth, ids = match_truth.truth_of(predicted), ("id", predicted.rows["id"].to_pylist())
    records = Scored("record", task, decision, predicted.rows, truth, outputs, predicted.input.schema.subgroups)
    answers, truth_cells = _named(task.columns(outputs, decision), records), _as_cells(truth, records.known)
    write_columns(predicted.path(PREDICTIONS), ids, *answers, ("truth", truth_cells), *predicted.origin(records.rows))
    if more := _classes(records):
        write_columns(predicted.path(PROBABILITIES), ids, *more)
    metrics, warnings = records.metrics, list(match_truth.warnings_about(predicted, records))
    if units := _write_units(predicted, records) if predicted.options.by else None:
        metrics = ({"units": _unit_metrics(records, units)} if units.scored.evaluation else {}) | metrics
        warnings += _unit_warnings(records, units)
    sections = itertools.chain(
        record_sections(predicted, records, units),
        attention_sections(predicted, records, units),
        _explained(predicted, records) if predicted.options.explain else (),
    )
    return records, units, Results(metrics, warnings, sections, decision)


def _named(columns: Mapping[str, Iterable[Any]], scored: Scored) -> list[Column]:
    """The columns of answers. One that has a label's name must not repeat a name of ours."""
    are_labels = list(columns) == scored.task.target.names
    return [(column_for(name) if are_labels else name, cells) for name, cells in columns.items()]


def _classes(scored: Scored) -> list[Column]:
    columns = scored.task.more_columns(scored.outputs, scored.decision)
    return [*columns[:1], *((column_for(name), cells) for name, cells in columns[1:])]


def _explained(predicted: Predicted, records: Scored) -> Iterator[Section]:
    """Explains the records that the report shows, and also writes their heat maps as numbers."""
    if ARCHIVED in records.rows.column_names:  # an explanation needs the image
        records = records.only(~records.rows[ARCHIVED].to_numpy())
    if not len(records.rows):
        return iter(())
    selections, names = list(records.extreme_examples()), records.task.target.names
    rows, content = records.rows.take(np.concatenate([each.rows for each in selections])), io.BytesIO()
    ids, found = rows["id"].to_pylist(), explain(predicted.members, predicted.runtime, predicted.input, rows)
    np.savez(content, ids=ids, names=names, heat=np.array([each.heat for each in found], np.float32))
    storage.write_bytes(predicted.path(EXPLANATIONS), content.getvalue())
    return heat_sections(names, selections, zip(ids, found, strict=True))


def _write_units(predicted: Predicted, records: Scored) -> ScoredUnits:
    unit, task, rows = str(predicted.options.by), match_truth.unit_task(predicted), predicted.rows
    units, decision = Units.of(rows, predicted.input.schema, unit), match_truth.decision_for(predicted, unit)
    truth, firsts = task.target.of_units(records.truth, units.numbers, decision.positive), rows.take(units.first_rows)
    outputs, attention = units.mean(records.outputs), None
    if cards := [member.pooling for member in predicted.members if member.pooling]:
        bags, attention = bags_of(rows, units, any(card.ordered for card in cards)), np.zeros_like(records.outputs)
        for number, answer in enumerate(predicted.pooled(bags)):
            outputs[number], attention[bags[number]] = answer
    scored = Scored(unit, task, decision, firsts, truth, outputs)
    write_columns(
        predicted.path(UNITS),
        ("first_id", firsts["id"].to_pylist()),
        ("records", units.sizes.tolist()),
        ("truth", _as_cells(truth, scored.known)),
        *_named(task.columns(outputs, decision), scored),
        *_classes(scored),
        *predicted.origin(_with_studies(firsts, rows, units)),
    )
    shown = None if attention is None else _write_attention(predicted, records, scored, units, attention)
    return ScoredUnits(scored, units, shown)


def _with_studies(firsts: pa.Table, rows: pa.Table, units: Units) -> pa.Table:
    """A patient's row names all of that patient's studies, joined by bars."""
    if STUDY not in rows.column_names:
        return firsts
    studies = [dict[str, None]() for _ in range(len(firsts))]
    for number, study in zip(units.numbers.tolist(), rows[STUDY].to_pylist(), strict=True):
        studies[number][study] = None
    return firsts.drop_columns(STUDY).append_column(STUDY, pa.array(["|".join(filter(None, own)) for own in studies]))


def _unit_metrics(records: Scored, units: ScoredUnits) -> dict[str, Any]:
    scored = units.scored
    found = scored.metrics | {"by": scored.unit}
    if units.attention is not None:
        found["mean_of_records"] = scored.task.validation_metrics(scored.truth, units.members.mean(records.outputs))
    return found


def _unit_warnings(records: Scored, units: ScoredUnits) -> Iterator[str]:
    unit, is_known, numbers = units.scored.unit, units.scored.known, units.members.numbers
    if mixed := ((np.bincount(numbers, records.known) > 0) & ~is_known).sum():
        yield f"The records of a {unit} differ in their class {mixed:,} times, so those have no truth."
    if strays := (~records.known & is_known[numbers]).sum():
        log.info("The answers that are scored by %s include %s without a label.", unit, counted(strays, "record"))


def _write_attention(
    predicted: Predicted, records: Scored, scored: Scored, units: Units, attention: NDArray[Any]
) -> Any:
    """Returns each record's attention for its unit's leading output."""
    task, ids = scored.task, records.rows["id"]
    shown = attention[np.arange(len(ids)), task.leading_outputs(scored.outputs)[units.numbers]]
    each = zip(task.target.names, attention.T, strict=True) if task.outputs > 1 else ()
    write_columns(
        predicted.path(ATTENTION),
        ("id", ids.to_pylist()),
        ("first_id", ids.take(units.first_rows[units.numbers]).to_pylist()),
        ("attention", Spelled(shown)),
        *((f"attention_{name}", Spelled(values)) for name, values in each),
    )
    return shown


def _as_cells(truth: Truth, known: Any) -> Iterator[str]:
    """Several values share one cell, joined by bars in the order of their columns. An unknown one is blank."""
    for values, is_known in zip(truth.reshape(len(truth), -1), known, strict=True):
        yield "|".join("" if np.isnan(value) else f"{value:.10g}" for value in values) if is_known else ""
