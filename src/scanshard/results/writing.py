"""Writes everything that a prediction gives, from the outputs that its models have stored."""

import json
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from scanshard.prediction.exposure import cautions
from scanshard.prediction.inputs import Input
from scanshard.prediction.runtime import Runtime
from scanshard.results.base import Exporter, Predicted, Request
from scanshard.results.files import METRICS, REPORT, delete_results, note_results
from scanshard.results.reports.page import Page
from scanshard.results.reports.summaries import describe_metrics, displayed_prediction, headcount
from scanshard.results.reports.training import provenance
from scanshard.shards.manifest import REJECTS
from scanshard.shards.summary import report_rejects
from scanshard.support import storage
from scanshard.support.errors import ScanshardError
from scanshard.support.messages import counted, log
from scanshard.tasks.evaluation import CLUSTER
from scanshard.training.chunk_store import Parts


def write_results(request: Request, exporter: Exporter, parts: Parts, runtime: Runtime) -> dict[str, Any]:
    """Returns the metrics."""
    members, input, card = request.members, request.input, request.card
    rows, rejects = parts.collect([chunk.name for chunk in input.chunks])
    rejects = input.all_rejects(rows, rejects)
    delete_results(request.out)  # only now that their successors are at hand
    if not input.dataset:
        report_rejects(request.path(REJECTS), rejects)
    if not len(rows):
        raise ScanshardError(f"Nothing in {input.name} could be read. {request.path(REJECTS)} gives each reason.")
    rows = rows.append_column(CLUSTER, _clusters(rows, input))
    found = exporter.write(Predicted(members, input, request.options, request.out, rows, rejects, parts, runtime))
    warnings = [*cautions(members, input, rows), *found.warnings]
    if found.metrics:
        storage.write_text(request.path(METRICS), json.dumps(found.metrics, indent=1) + "\n")
    groups_are = input.dataset.manifest.reading.get("Groups") if input.dataset else None
    Page(
        f"Predictions of {card.model}" + (f", {len(members)} models averaged" if len(members) > 1 else ""),
        f"{counted(len(rows), 'record')} from {headcount(rows, groups_are)}, in {input.name}."
        + ("" if found.metrics else " They have no labels, so there are no metrics."),
        [*found.sections, provenance(card)],
        warnings,
    ).write(request.path(REPORT))
    note_results(request.out)
    log.info("Wrote predictions for %s to %s.", counted(len(rows), exporter.noun), request.out)
    for line in describe_metrics(found.metrics, request.options.by):
        log.info("%s", line)
    if (own_task := card.options.get("task")) and found.metrics and not request.options.task:
        log.info("The model was trained with a task of your own. For any metrics that it has, add --task %s.", own_task)
    for warning in warnings:
        log.warning("%s", warning)
    return displayed_prediction(found.metrics, request.out, request.options.by)


def _clusters(rows: pa.Table, input: Input) -> pa.Array:
    """Intervals resample the groups in their order, which must not depend on the key that made their pseudonyms."""
    groups = rows["group"].combine_chunks()
    return groups if input.dataset and not input.dataset.manifest.is_keyed else pc.dictionary_encode(groups).indices
