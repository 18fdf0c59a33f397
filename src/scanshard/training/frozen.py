"""Trains only the head of a model whose frozen encoder has already embedded every record."""

from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from scanshard.feeding.drawn import numpy_batches, row_drawer
from scanshard.models.pooling import Centring, of_one_record
from scanshard.training.plan import Plan
from scanshard.training.seeding import seed_generators

SCORED_AT_ONCE = 1024


class Embedded:
    """Feeds a head with stored embeddings. They have a row for each example of the plan's splits, training first."""

    def __init__(self, plan: Plan, embeddings: NDArray[np.float32]) -> None:
        self._plan, self._embeddings, self._count = plan, embeddings, plan.records
        self._truth = plan.dataset.truth(plan.splits).astype(plan.task.target.label_dtype)
        self._centring = Centring.of(embeddings, np.arange(self._count))

    def head(self) -> keras.Model:
        features = of_one_record(self._centring, self._plan.spec.dropout_or(0.2))
        return keras.Model(features.inputs, self._plan.task.head(features), name=features.name)

    def batches(self, size: int, first_step: int) -> tf.data.Dataset:
        copies = self._plan.copies
        weights = np.take(copies, self._truth[: self._count]) if copies else None
        rows_at = row_drawer(self._count, size, self._plan.options.seed, weights)

        def batch_at(step: int) -> Any:
            rows = rows_at(step)
            return {"seen": self._embeddings[rows]}, self._truth[rows]

        return numpy_batches(batch_at, first_step)

    def held_out(self, ids: list[str]) -> Iterator[tuple[list[str], dict[str, Any]]]:
        for start in range(0, len(ids), SCORED_AT_ONCE):
            own = slice(self._count + start, self._count + start + SCORED_AT_ONCE)
            yield (
                ids[start : start + SCORED_AT_ONCE],
                {"inputs": {"seen": np.array(self._embeddings[own])}, "label": self._truth[own]},
            )

    def whole(self, head: keras.Model) -> keras.Model:
        """Returns the whole network: the frozen encoder with the trained head on top."""
        plan = self._plan
        seed_generators(plan.options.seed)
        network = plan.task.network(plan.recipe, plan.spec)
        network.layers[-1].set_weights(self._centring.folded_into(*head.layers[-1].get_weights()))
        return network
