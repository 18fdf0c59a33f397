"""Matches a prediction with its truth: which labels count, which thresholds apply, and what needs a warning."""

import dataclasses
from collections.abc import Iterator

import numpy as np

from scanshard.fields.base import Truth
from scanshard.prediction.exposure import telling_columns, were_validated_on
from scanshard.results.base import Predicted, Request
from scanshard.results.scored import Scored
from scanshard.support.errors import ScanshardError, some_of
from scanshard.tasks.base import Decision, RecordTask
from scanshard.tasks.own import with_own


def record_task(request: Request) -> RecordTask:
    return with_own(request.members[0].task, request.options.task).of_records("Masks have no table of outputs.")


def unit_task(request: Request) -> RecordTask:
    """Returns the task for scoring units. With pooling, its baseline comes from the training units' labels."""
    task, pooling = record_task(request), request.members[0].pooling
    return dataclasses.replace(task, statistics=pooling.statistics) if pooling else task


def decision_for(request: Request, unit: str) -> Decision:
    """Several models share the mean of their thresholds, as they share the mean of their outputs."""
    # A second stage changes the outputs that the first one's thresholds were chosen for.
    each = [own.card.thresholds[unit] for own in request.members if unit in own.card.thresholds and not own.exams]
    if unit != "record" and request.members[0].pooling:
        cards = (own.pooling for own in request.members if own.pooling)
        each = [card.thresholds for card in cards if card.thresholds and card.unit == unit]
    chosen = np.mean(each, axis=0).tolist() if each and not asks_another_question(request, unit) else []
    return record_task(request).decide(chosen, request.options.threshold, request.options.positive)


def asks_another_question(request: Request, unit: str) -> bool:
    """Whether --positive changes the truth of the units that the model's threshold was chosen on.

    A unit with records of both classes is positive whichever class that is, so its threshold cannot be mirrored.
    """
    task, positive = record_task(request), request.options.positive
    is_turned = task.decide([], None, positive).positive != task.decide([], None, None).positive
    return is_turned and unit != "record" and request.members[0].schema.label_unit not in (unit, "patient")


def names_in_model(request: Request) -> list[str]:
    """Returns the names under which the input's classes, labels or numbers are matched with the model's."""
    own, given = record_task(request).target, request.input.schema.target
    return own.names_for(given, in_order=bool(request.options.label_column))


def require_truth(request: Request) -> None:
    """Refuses `--labels` that match none of the model's names, since the user expects metrics from them."""
    own, given = record_task(request).target, request.input.schema.target
    is_wanted = request.options.labels or request.options.label_column
    if is_wanted and all(own.position_of(name) < 0 for name in names_in_model(request)):
        raise ScanshardError(
            f"{request.options.labels or request.input.name} gives {given.describe()}, and the model predicts "
            f"{own.describe()}. Use the model's names in the table, or choose other columns with --label-column."
        )


def truth_of(request: Predicted) -> Truth:
    """Another dataset may order the same classes or labels differently, so they are matched by name."""
    own, names = record_task(request).target, names_in_model(request)
    if not names:
        return own.stacked([None] * len(request.rows))
    return own.renamed(request.input.schema.target.stacked(request.rows["label"].to_pylist()), names)


def warnings_about(request: Predicted, records: Scored) -> Iterator[str]:
    own, schema, names = record_task(request).target, request.input.schema, names_in_model(request)
    if schema.target.names and not names:
        yield f"The data has labels for {schema.target.task}, and the model for {own.task}, so there are no metrics."
    if unknown := [name for name in names if own.position_of(name) < 0]:
        yield f"The model knows no {own.noun} {some_of(unknown)}, so that is left out of the metrics."
    if names and names != schema.target.names:
        pairs = [f"'{given}' for {name}" for given, name in zip(schema.target.names, names, strict=True)]
        yield f"The columns are taken in the model's order: {some_of(pairs)}. Check that this is what you mean."
    if (pooling := request.members[0].pooling) and pooling.unit != request.options.by:
        yield (
            f"The model learnt to pool the records of a {pooling.unit}, and here it pools those of a "
            f"{request.options.by}. Check its answers against labels before you trust them."
        )
    if not records.evaluation:
        return
    if absent := own.lacking_in(names):
        yield f"The data has no truth for {some_of(absent)}, so that is left out of the metrics."
    if schema.label_unit != "record" and not request.options.by:
        yield (
            f"Each label belongs to a whole {schema.label_unit}, and these metrics count single records, so a "
            f"{schema.label_unit} with many weighs more. Add --by {schema.label_unit} for metrics of each."
        )
    rows = telling_columns(records.rows)
    if records.decision.source == "validation" and were_validated_on(request.members, request.input, rows):
        yield (
            "The threshold was chosen on these same records, which flatters sensitivity, specificity and predictive "
            "values. Report those from a test split or from other data, or fix one with --threshold."
        )
