"""Chooses the records that a report shows, and explains them if that was asked for."""

import dataclasses
import io
from collections.abc import Iterator

import numpy as np

from scanshard.prediction.explaining import explain
from scanshard.prediction.results import EXPLANATIONS, Results
from scanshard.results.exports import match_truth
from scanshard.results.exports.base import Request
from scanshard.support import storage
from scanshard.tasks.extreme_examples import Selection, extremes, surest


def with_explanations(request: Request, results: Results) -> Results:
    """Also writes the heat maps as numbers."""
    selection = list(_picks(request, results))
    rows = results.rows.take(np.concatenate([each.rows for each in selection]))
    found, content = explain(request.members, request.input, rows, request.options), io.BytesIO()
    heats = np.array([each.heat for each in found.values()], np.float32)
    np.savez(content, ids=list(found), names=match_truth.record_task(request).target.names, heat=heats)
    storage.write_bytes(storage.join(request.out, EXPLANATIONS), content.getvalue())
    return dataclasses.replace(results, explained=selection, explanations=found)


def _picks(request: Request, results: Results) -> Iterator[Selection]:
    assert results.outputs is not None
    task = match_truth.record_task(request)
    if results.evaluations and results.known is not None:
        yield from extremes(task, results.evaluations[0], np.flatnonzero(results.known))
    else:
        yield surest(task, results.outputs, match_truth.decision_for(request, "record"))
