"""Writes everything that a prediction gives, from the outputs that its models have stored."""

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from scanshard.feeding.likeness import differences
from scanshard.prediction.exposure import Standing, standing_of
from scanshard.prediction.inputs import Input
from scanshard.prediction.ledger import LEDGER
from scanshard.prediction.runtime import Runtime
from scanshard.results.about import SEEN, VALIDATED, write_about
from scanshard.results.base import Exporter, Predicted, Request
from scanshard.results.files import METRICS, REPORT, STAGED, publish_results
from scanshard.results.memos import Memos
from scanshard.results.reports.page import Page
from scanshard.results.reports.summaries import describe_metrics, displayed_prediction, headcount
from scanshard.results.reports.training import provenance
from scanshard.shards.drawings import HELD_OUT
from scanshard.shards.manifest import REJECTS
from scanshard.shards.summary import report_rejects
from scanshard.sources.base import Reject
from scanshard.support import masking, storage
from scanshard.support.errors import ScanshardError, some_of
from scanshard.support.messages import counted, log
from scanshard.tasks.evaluation import CLUSTER, SCORED
from scanshard.training.chunk_store import Parts


class Selected(NamedTuple):
    """The rows that get an answer, and the inputs that get none."""

    rows: pa.Table
    rejects: list[Reject]
    unlike: list[Reject]  # the training data


class Staged(NamedTuple):
    """Results that are whole, and not yet in place."""

    metrics: dict[str, Any]
    records: int


def write_results(request: Request, exporter: Exporter, parts: Parts, runtime: Runtime) -> dict[str, Any]:
    """Writes those of a dataset. Returns the metrics."""
    selected = select_rows(request, parts)
    if selected.unlike:
        report_rejects(request.path(f"{STAGED}/{REJECTS}"), selected.unlike)
    staged = stage_results(request, exporter, parts, runtime, selected, Memos())
    publish_results(request.out)
    storage.delete([request.path(LEDGER)])  # the answers of any earlier nights have gone to `previous/`
    return announce(request, exporter, staged)


def select_rows(request: Request, parts: Parts) -> Selected:
    rows, rejects = request.input.collect(parts)
    storage.delete_folder(request.path(STAGED))
    rows, unlike = (rows, []) if request.options.any_input or not len(rows) else _without_unlike(request, rows)
    return Selected(rows, rejects, unlike)


def require_answers(request: Request, selected: Selected) -> None:
    if (unlike := selected.unlike) and not _are_shown(request, selected.rows).any():
        asked = f"the test split of {request.input.name}" if len(selected.rows) else request.input.name
        raise ScanshardError(f"Nothing in {asked} can be predicted. For example, {unlike[0].path}: {unlike[0].reason}.")


def stage_results(
    request: Request, exporter: Exporter, parts: Parts, runtime: Runtime, selected: Selected, memos: Memos
) -> Staged:
    require_answers(request, selected)
    members, staged = request.members, request.path(STAGED)
    shown, is_labelled = _are_shown(request, selected.rows), _are_labelled(selected.rows)
    rows, (is_unseen, was_validated_on, notes) = _with_standing(request, exporter, selected, is_labelled)

    def write(folder: str, shown: Any, scored: Any, notes: Sequence[str], more: dict[str, Any]) -> dict[str, Any]:
        predicted = _predicted(replace(request, out=folder), rows, shown, scored, selected, parts, runtime, memos)
        return _write(predicted, exporter, notes, int((shown & is_labelled & ~is_unseen).sum()), more)

    # A test split and the folds answer different questions, so one score over both would answer neither.
    held_out, new, more = is_unseen & was_validated_on, is_unseen & ~was_validated_on, {}
    if (held_out & is_labelled).any() and ((new & is_labelled).any() or not shown.all()):
        name = "folds" if len({member.card.validated_on for member in members}) > 1 else "validation"
        more = {name: write(storage.join(staged, HELD_OUT), held_out, held_out, [], {})}
    return Staged(write(staged, shown, new if more else is_unseen, notes, more), int(shown.sum()))


def write_answers(request: Request, exporter: Exporter, parts: Parts, runtime: Runtime, selected: Selected) -> None:
    """Writes only the tables and the masks, and scores nothing."""
    every = np.ones(len(selected.rows), bool)
    rows, _ = _with_standing(request, exporter, selected, ~every)
    exporter.write(_predicted(request, rows, every, ~every, selected, parts, runtime, Memos()))


def _predicted(
    request: Request,
    rows: pa.Table,
    shown: Any,
    scored: Any,
    selected: Selected,
    parts: Parts,
    runtime: Runtime,
    memos: Memos,
) -> Predicted:
    own = rows.append_column(SCORED, pa.array(scored)).filter(shown)
    own = own.append_column(CLUSTER, _clusters(own, request.input))
    return Predicted(
        request.members, request.input, request.options, request.out, own, selected.rejects, parts, runtime, memos
    )


def announce(request: Request, exporter: Exporter, staged: Staged) -> dict[str, Any]:
    """Returns the metrics, as a notebook shows them."""
    log.info("Wrote predictions for %s to %s.", counted(staged.records, exporter.noun), request.out)
    for line in describe_metrics(staged.metrics):
        log.info("%s", line)
    if (own_task := request.card.options.get("task")) and staged.metrics and not request.options.task:
        log.info("The model was trained with a task of your own. For any metrics that it has, add --task %s.", own_task)
    return displayed_prediction(staged.metrics, request.out)


def _are_shown(request: Request, rows: pa.Table) -> Any:
    """Beside a test split, the folds are only scored."""
    dataset = request.input.dataset
    if dataset and request.options.split is None and "test" in dataset.manifest.splits:
        return pc.equal(rows["split"], "test").to_numpy()
    return np.ones(len(rows), bool)


def _with_standing(
    request: Request, exporter: Exporter, selected: Selected, is_labelled: Any
) -> tuple[pa.Table, Standing]:
    """Marks the rows that the models have seen, and says why some are not scored or not there."""
    input, rows = request.input, selected.rows
    is_unseen, was_validated_on, notes = standing_of(request.members, input, rows, is_labelled)
    if input.rivals:  # both get one score, of the same records
        is_unseen &= standing_of(input.rivals, input, rows, is_labelled).is_unseen
        was_validated_on[:] = False
    rows = rows.append_column(SEEN, pa.array(~is_unseen)).append_column(VALIDATED, pa.array(was_validated_on))
    if not input.dataset:  # raw files are in the split that the model had them in
        splits = np.where(was_validated_on, "validation", np.where(is_unseen, "test", "train"))
        rows = rows.drop_columns("split").append_column("split", pa.array(splits))
    if exporter.needs_all_tiles and (tiles := input.facts["tiles"]) in ("positive", "negative") and is_labelled.any():
        is_unseen[:] = False
        notes = [f"Nothing is scored, since the dataset has only {tiles} tiles. Predict on the slides themselves."]
    if unlike := [each.path for each in selected.unlike]:
        named = f"{counted(len(unlike), 'input')} ({some_of(unlike, 3)})"
        notes = [*notes, f"Not predicted, as unlike the training data: {named}."]
    return rows, Standing(is_unseen, was_validated_on, notes)


def _write(
    predicted: Predicted, exporter: Exporter, notes: Sequence[str], unscored: int, more: dict[str, Any]
) -> dict[str, Any]:
    """Writes one folder of results. `more` has the metrics of the folder inside it."""
    members, input, card, rows = predicted.members, predicted.input, predicted.card, predicted.rows
    found = exporter.write(predicted)
    metrics = found.metrics | ({"not_scored": unscored} if found.metrics and unscored else {}) | more
    write_about(predicted, found.decision)
    if metrics:
        storage.write_text(predicted.path(METRICS), json.dumps(metrics, indent=1) + "\n")
    groups_are = input.dataset.manifest.reading.get("Groups") if input.dataset else None
    Page(
        f"Predictions of {card.model}" + (f", {len(members)} models averaged" if len(members) > 1 else ""),
        f"{counted(len(rows), 'record')} from {headcount(rows, groups_are)}, in {masking.current()(input.name)}."
        + ("" if found.metrics or unscored else " They have no labels, so there are no metrics.")
        + "".join(f" {HELD_OUT}/{REPORT} scores the {name} apart." for name in more),
        [*found.sections, provenance(card)],
        [*notes, *found.warnings],
    ).write(predicted.path(REPORT))
    for note in notes:
        (log.info if metrics else log.warning)("%s", note)
    for warning in () if more and not found.metrics else found.warnings:
        log.warning("%s", warning)
    return metrics


def _without_unlike(request: Request, rows: pa.Table) -> tuple[pa.Table, list[Reject]]:
    """Leaves out each record, or whole slide, that is unlike the training data of every model."""
    each = [dict(differences(own.saw, own.card.preprocessing, request.input.schema, rows)) for own in request.members]
    names = rows["slide" if "slide" in rows.column_names else "id"]
    unlike = {names[at].as_py(): how for at, how in each[0].items() if all(at in other for other in each)}
    reason = "it is unlike the training data ({}); add --any-input to predict it anyway"
    rejects = [Reject(name, "skipped", reason.format(how)) for name, how in unlike.items()]
    return rows.filter(pc.invert(pc.is_in(names, pa.array(unlike, names.type)))) if unlike else rows, rejects


def _are_labelled(rows: pa.Table) -> Any:
    columns = [rows[name].is_valid().to_numpy() for name in ("label", "mask_pixels") if name in rows.column_names]
    return np.any([np.zeros(len(rows), bool), *columns], axis=0)


def _clusters(rows: pa.Table, input: Input) -> pa.Array:
    """Intervals resample the groups in their order, which must not depend on the key that made their pseudonyms."""
    groups = rows["group"].combine_chunks()
    return groups if input.dataset and not input.dataset.manifest.is_keyed else pc.dictionary_encode(groups).indices
