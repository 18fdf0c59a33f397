"""The heads of a second stage, in NumPy: how a unit's embeddings reach its network, and how its outputs are read."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from scanshard.models.running import Arrays, Forward, run_model, together
from scanshard.tasks.base import LOGITS
from scanshard.tasks.exams import SCORED_LABELS


class Answer(NamedTuple):
    """What a second stage says of one unit, and of each of its records."""

    unit: NDArray[Any]
    records: NDArray[Any]


class AttentionHead:
    """Gives the task's outputs for a unit, and each record's attention for each of them."""

    batch_size = 1  # since units differ in length

    def inputs_of(self, embeddings: NDArray[Any], longest: int = 0) -> Arrays:
        """Pads a unit to a power of two that holds the `longest` of its batch, so that few shapes are compiled."""
        length = 1 << (max(len(embeddings), longest, 16) - 1).bit_length()
        padded = np.pad(embeddings, ((0, length - len(embeddings)), (0, 0)))
        return {"seen": {"embeddings": padded, "is_record": np.arange(length) < len(embeddings)}}

    def answer(self, outputs: Arrays, embeddings: NDArray[Any]) -> Answer:
        return Answer(outputs["output"], outputs["attention"][: len(embeddings)])


@dataclass(frozen=True)
class ExamHead:
    """Gives the probabilities of RSNA's labels for an exam, and of each slice. It reads `length` steps of slices."""

    length: int

    batch_size = 16

    def inputs_of(self, embeddings: NDArray[Any]) -> Arrays:
        return {"seen": list(self.in_steps(embeddings))}

    def answer(self, outputs: Arrays, embeddings: NDArray[Any]) -> Answer:
        """A slice's embedding begins with its own logit, which the network corrects."""
        labels, corrections = np.split(outputs[LOGITS].astype(np.float64), [len(SCORED_LABELS)])
        return Answer(_sigmoid(labels), _sigmoid(embeddings[:, 0] + corrections[self.steps_of(len(embeddings))]))

    def steps_of(self, slices: int) -> NDArray[np.int64]:
        """The step that each slice falls in. Neighbours share one only in an exam longer than `length`.

        >>> ExamHead(3).steps_of(2).tolist(), ExamHead(3).steps_of(5).tolist()
        ([0, 1], [0, 0, 1, 1, 2])
        """
        return np.arange(slices) * min(slices, self.length) // slices

    def in_steps(self, values: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
        """The mean of each step's slices, padded with zeros, and how many slices each step has."""
        steps = self.steps_of(len(values))
        counts = np.bincount(steps, minlength=self.length).astype(np.float32)
        sums = np.zeros((self.length, values.shape[1]), np.float32)
        sums[: steps[-1] + 1] = np.add.reduceat(values, np.flatnonzero(np.diff(steps, prepend=-1)))
        return sums / np.maximum(counts, 1)[:, None], counts


def _sigmoid(logits: NDArray[Any]) -> NDArray[Any]:
    return np.exp(-np.logaddexp(0, -logits))


Head = AttentionHead | ExamHead


def answers(
    heads: Sequence[Head], forwards: Sequence[Forward], units: Iterable[Sequence[NDArray[Any]]]
) -> Iterator[list[Answer]]:
    """Yields each head's answer about each unit. A unit is given as its embeddings for each head."""

    def inputs_of(unit: Sequence[NDArray[Any]]) -> Arrays:
        return [head.inputs_of(own) for head, own in zip(heads, unit, strict=True)]

    for unit, outputs in run_model(together(forwards), units, inputs_of, heads[0].batch_size):
        yield [head.answer(*own) for head, *own in zip(heads, outputs, unit, strict=True)]
