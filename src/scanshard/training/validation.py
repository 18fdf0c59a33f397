"""Scores the held-out split, exactly: every record counts once, and padding not at all."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from scanshard.feeding.batches import untuned
from scanshard.models.running import run_batches
from scanshard.shards.verification import explain_mismatch
from scanshard.tasks.base import Outputs
from scanshard.tasks.units import Units
from scanshard.training.backends import Backend
from scanshard.training.frozen import SCORED_AT_ONCE, Embedded
from scanshard.training.objectives import Scorer
from scanshard.training.plan import Plan


class Validator:
    """Computes the validation metrics. Every host calls it after each epoch."""

    def __init__(
        self, plan: Plan, backend: Backend, network: keras.Model, batch_size: int, embedded: Embedded | None = None
    ) -> None:
        assert plan.validation
        self._plan, self._backend, self._shards = plan, backend, plan.dataset.shards([plan.validation])
        self._index = plan.dataset.examples(
            ["id", *dict.fromkeys(plan.dataset.schema.units.values())], [plan.validation]
        )
        self._row_of = {id: row for row, id in enumerate(self._index["id"].to_pylist())}
        self._truth = plan.dataset.truth([plan.validation])
        self._values: Outputs | None = None  # from the latest call
        if embedded:
            self._batches: Any = partial(embedded.held_out, list(self._row_of))
            self._repeats, self._size = 1, min(len(self._row_of), SCORED_AT_ONCE)
        else:
            supply = plan.preprocessing.supply(plan.dataset, [plan.validation], plan.stored)
            examples, self._repeats = supply.validation(slice(backend.host, None, backend.hosts))
            self._size = batch_size // backend.hosts
            self._batches = list if examples is None else partial(_batches_of, examples, self._size)
        self._score = backend.forward(Scorer(network, plan.task))

    def __call__(self) -> dict[str, float]:
        task = self._plan.task
        table = np.zeros((len(self._truth), 2 + task.validation_width), np.float32)
        for id, found in run_batches(self._score, self._batches(), self._size):
            if id not in self._row_of:
                explain_mismatch(self._plan.dataset, self._shards)
            table[self._row_of[id]] += np.concatenate([(1, found["loss"]), found["values"]], dtype=np.float32)
        table = self._backend.sum_over_hosts(table) / self._repeats
        if not np.allclose(table[:, 0], 1):
            explain_mismatch(self._plan.dataset, self._shards)

        loss, values = float(table[:, 1].mean(dtype=np.float64)), table[:, 2:].astype(np.float64)
        self._values = values
        if not np.isfinite(values).all():
            return {"val_loss": float("nan")}
        found = task.validation_metrics(self._truth, values)
        return {"val_loss": loss} | {f"val_{name}": value for name, value in found.items()}

    def thresholds(self, *, weights_changed: bool) -> dict[str, list[float]]:
        """Chooses thresholds for single records and for each unit."""
        task, schema = self._plan.task, self._plan.dataset.schema
        if not task.has_thresholds:
            return {}
        if weights_changed or self._values is None:
            self()
        assert self._values is not None
        units = {name: Units.of(self._index, schema, name) for name in schema.units}
        return task.thresholds_by_unit(self._truth, self._values, units)


def _batches_of(examples: tf.data.Dataset, size: int) -> Iterator[tuple[list[str], dict[str, Any]]]:
    """The ids stay on the host, since a TPU takes no strings."""
    for batch in untuned(examples).batch(size).prefetch(2).as_numpy_iterator():
        yield [id.decode() for id in batch.pop("id")], batch
