"""Finds where in an image the evidence for each class lies, by covering one part after another.

This needs no gradients and no knowledge of the layers, so it is the same for every model, backend and ensemble. The
heat is a change of the logit, and so has a size: a model that has learnt nothing gives little.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from scipy.special import logsumexp

from scanshard.feeding.arrays import presented_image
from scanshard.feeding.preprocessing import ImagePreprocessing
from scanshard.prediction.ensemble import Member, exposures, telling_columns
from scanshard.prediction.inputs import Input
from scanshard.prediction.results import Explanation
from scanshard.support.config.options import PredictOptions
from scanshard.support.errors import ScanshardError
from scanshard.support.progress import progress
from scanshard.training.card import schema_of, task_of

CELLS = 10  # along each side
_COVER = 2  # cells along each side of what is covered at once
_BATCH = 16


def require_explainable(member: Member) -> None:
    schema = schema_of(member.card)
    if schema.input.type != "image" or schema.target.feature == "mask":
        raise ScanshardError(
            f"--explain is for the classes, labels or numbers of 2-D images, and {member.folder} learnt none. "
            "Leave it out."
        )


def explain(members: Sequence[Member], input: Input, rows: pa.Table, options: PredictOptions) -> dict[str, Explanation]:
    """Each record is explained by the models that voted on it."""
    from scanshard.prediction.inference import open_network

    known = exposures(members, input.fingerprints, telling_columns(rows))
    votes, records = known == known.min(axis=0), list(map(input.record, rows.to_pylist()))
    heats, pictures, done = [0.0] * len(rows), {}, itertools.count(1)
    with progress("Explaining", int(votes.sum()), "images") as show:
        for member, own in zip(members, votes, strict=True):
            form, network = member.card.preprocessing, open_network(member, options) if own.any() else None
            assert isinstance(form, ImagePreprocessing)
            for at in np.flatnonzero(own).tolist() if network else ():
                image = presented_image(records[at], form, input.stored)
                heats[at] += heat_of(image, _evidence_of(member, network)) / votes[:, at].sum()
                pictures[at] = (
                    image.mean(axis=2) if form.colour and not form.windows else image[..., form.shown_channel]
                )
                show(next(done))
    return {id: Explanation(pictures[at], np.asarray(heats[at])) for at, id in enumerate(rows["id"].to_pylist())}


def _evidence_of(member: Member, network: Any) -> Callable[[NDArray[Any]], NDArray[Any]]:
    """From images to a score for each of the target's names. A class's is its log-odds against all others."""
    task = task_of(member.card)

    def evidence(images: NDArray[Any]) -> NDArray[Any]:
        logits = np.asarray(network.predict_on_batch(images), np.float64)
        if task.name != "classify":
            return logits
        if logits.shape[1] == 1:
            return np.hstack([-logits, logits])
        return logits - logsumexp(np.where(np.eye(logits.shape[1], dtype=bool), -np.inf, logits[:, None]), axis=2)

    return evidence


def heat_of(image: NDArray[Any], evidence: Callable[[NDArray[Any]], NDArray[Any]]) -> NDArray[np.float64]:
    """For each score and cell, how far the score falls on average when the cell is covered with the median colour."""
    corners = list(itertools.product(range(CELLS - _COVER + 1), repeat=2))
    rows, columns = (np.linspace(0, side, CELLS + 1).round().astype(int) for side in image.shape[:2])
    filler, scores = np.median(image, axis=(0, 1)), list[NDArray[Any]]()
    for start in range(0, len(corners) + 1, _BATCH):  # what is left of the last batch stays uncovered
        batch = np.repeat(image[None], _BATCH, axis=0)
        for copy, (top, left) in zip(batch, corners[start : start + _BATCH], strict=False):
            copy[rows[top] : rows[top + _COVER], columns[left] : columns[left + _COVER]] = filler
        scores += list(evidence(batch))
    total, count = np.zeros((len(scores[0]), CELLS, CELLS)), np.zeros((CELLS, CELLS))
    for (top, left), score in zip(corners, scores, strict=False):
        total[:, top : top + _COVER, left : left + _COVER] += (scores[-1] - score)[:, None, None]
        count[top : top + _COVER, left : left + _COVER] += 1
    return total / count
