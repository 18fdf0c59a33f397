"""Finds where in an image the evidence for each class lies, by covering one part after another.

This needs no gradients and no knowledge of the layers, so it is the same for every model, backend and ensemble. The
heat is a change of the logit, and so has a size: a model that has learnt nothing gives little.
"""

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from scanshard.feeding.images import ImagePreprocessing
from scanshard.formats.volumes.grid import Box
from scanshard.models.running import Forward, run_model
from scanshard.prediction.blending import box_at
from scanshard.prediction.ensemble import Member
from scanshard.prediction.exposure import telling_columns, voters
from scanshard.prediction.inputs import Input
from scanshard.prediction.runtime import Runtime
from scanshard.support.errors import ScanshardError
from scanshard.support.progress import progress
from scanshard.tasks.base import LOGITS, RecordTask

CELLS = 10  # along each side
_COVER = 2  # cells along each side of what is covered at once
_BATCH = 16


class Explanation(NamedTuple):
    """An image in grey, from 0 to 1, and a coarse map of the evidence for each of the target's names."""

    picture: NDArray[Any]
    heat: NDArray[Any]


def require_explainable(member: Member) -> tuple[RecordTask, ImagePreprocessing]:
    refusal = (
        f"--explain is for the classes, labels or numbers of 2-D images, and {member.folder} learnt none. Leave it out."
    )
    if not isinstance(form := member.card.preprocessing, ImagePreprocessing):
        raise ScanshardError(refusal)
    return member.task.of_records(refusal), form


def explain(members: Sequence[Member], runtime: Runtime, input: Input, rows: pa.Table) -> list[Explanation]:
    """Each record is explained by the models that voted on it."""
    votes = voters(members, input, telling_columns(rows), np.arange(len(rows))[:, None])
    records, heats, pictures = list(map(input.record, rows.to_pylist())), [0.0] * len(rows), {}
    with progress("Explaining", int(votes.sum()), "images") as show:
        done = itertools.count(1)
        for number in np.flatnonzero(votes.any(axis=1)).tolist():
            task, form = require_explainable(members[number])
            evidence = partial(_evidence, task, runtime.logits(members[number]))
            for at in np.flatnonzero(votes[number]).tolist():
                image = form.example(records[at], input.stored)["image"]
                heats[at] += heat_of(image, evidence) / votes[:, at].sum()
                is_photo = form.colour and not form.windows
                pictures[at] = image.mean(axis=2) if is_photo else image[..., form.shown_channel]
                show(next(done))
    return [Explanation(pictures[at], np.asarray(heat)) for at, heat in enumerate(heats)]


def _evidence(task: RecordTask, forward: Forward, images: NDArray[Any]) -> NDArray[Any]:
    return task.evidence(np.asarray(forward({"seen": images})[LOGITS], np.float64))


def heat_of(image: NDArray[Any], evidence: Callable[[NDArray[Any]], NDArray[Any]]) -> NDArray[np.float64]:
    """For each score and cell, how far the score falls on average when the cell is covered with the median colour."""
    rows, columns = (np.linspace(0, side, CELLS + 1).round().astype(int) for side in image.shape[:2])
    covers = [box_at(corner, (_COVER, _COVER)) for corner in itertools.product(range(CELLS - _COVER + 1), repeat=2)]
    filler, nothing = np.median(image, axis=(0, 1)), box_at((0, 0), (0, 0))

    def covered(cells: Box) -> NDArray[Any]:
        copy, (down, across) = image.copy(), cells
        copy[rows[down.start] : rows[down.stop], columns[across.start] : columns[across.stop]] = filler
        return copy

    (_, uncovered), *scores = run_model(evidence, [nothing, *covers], covered, _BATCH)
    total, count = np.zeros((len(uncovered), CELLS, CELLS)), np.zeros((CELLS, CELLS))
    for cells, score in scores:
        total[:, *cells] += (uncovered - score)[:, None, None]
        count[cells] += 1
    return total / count
