"""The few records or units that a report shows: the most wrong and the most right."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from scanshard.tasks.base import Decision, Outputs, RecordTask
from scanshard.tasks.evaluation import Evaluation

_SHOWN = 6


@dataclass(frozen=True)
class Selection:
    """Some rows under a heading, with what is said about each."""

    heading: str
    rows: NDArray[np.int64]
    facts: Sequence[Mapping[str, str]]


def extremes(task: RecordTask, evaluation: Evaluation, rows: NDArray[np.int64]) -> Iterator[Selection]:
    """Yields the most wrong and the most right cases. `rows` gives the row of each evaluated case among all rows."""
    truth, outputs, decision = evaluation.truth, evaluation.outputs, evaluation.decision
    errors, is_wrong = task.errors(truth, outputs, decision)
    order = np.argsort(-errors, kind="stable")
    for heading, ordered in (("Most wrong", order[is_wrong[order]]), ("Most right", order[~is_wrong[order]][::-1])):
        if len(ordered):
            chosen = in_turn(ordered, truth)[:_SHOWN]
            facts = [
                {"true": task.target.spell(truth[at]), "predicted": task.say(outputs[at], decision)} for at in chosen
            ]
            yield Selection(heading, rows[chosen], facts)


def surest(task: RecordTask, outputs: Outputs, decision: Decision) -> Selection:
    """Picks the rows with the highest outputs, from each class in turn. This is for rows that have no truth."""
    scores = outputs if decision.positive else 1 - outputs
    chosen = in_turn(np.argsort(-scores.max(axis=1), kind="stable"), scores.argmax(axis=1))[:_SHOWN]
    return Selection("Highest outputs", chosen, [{"predicted": task.say(outputs[at], decision)} for at in chosen])


def in_turn(rows: NDArray[Any], labels: NDArray[Any]) -> NDArray[Any]:
    """The first row of each label, then the second of each, so that a common label does not hide the others.

    >>> in_turn(np.array([3, 2, 1, 0]), np.array([1, 0, 0, 0])).tolist()
    [3, 0, 2, 1]
    """
    codes = np.unique(np.nan_to_num(labels[rows].reshape(len(rows), -1)), axis=0, return_inverse=True)[1].ravel()
    order = np.argsort(codes, kind="stable")
    turns = np.empty(len(rows), int)
    turns[order] = np.arange(len(rows)) - np.searchsorted(codes[order], codes[order])
    return rows[np.argsort(turns, kind="stable")]
