"""Scores the held-out split, exactly: every record counts once, and padding not at all."""

import keras
import numpy as np

from scanshard.feeding.batches import padded_batches, target_of
from scanshard.shards.verification import explain_mismatch
from scanshard.tasks.base import Outputs, RecordTask
from scanshard.tasks.units import Units
from scanshard.training.backends import Backend
from scanshard.training.examples import examples_to_score
from scanshard.training.frozen import Embedded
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
            self._batches, self._repeats = lambda: embedded.held_out(list(self._row_of)), 1
        else:
            examples, self._repeats = examples_to_score(plan, backend)
            size = batch_size // backend.hosts
            self._batches = lambda: iter(()) if examples is None else padded_batches(examples, size)
        self._score = backend.forward(Scorer(network, plan.task))

    def __call__(self) -> dict[str, float]:
        task = self._plan.task
        table = np.zeros((len(self._truth), 2 + task.validation_width), np.float32)
        for ids, batch in self._batches():
            if not self._row_of.keys() >= set(ids):
                explain_mismatch(self._plan.dataset, self._shards)
            rows = [self._row_of[id] for id in ids]
            scores = self._score({"inputs": batch["inputs"], "target": target_of(batch)})[: len(ids)]
            np.add.at(table, rows, np.column_stack([np.ones(len(ids), np.float32), scores]))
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
        """Chooses thresholds for single records and for each unit, whose mean scores are spread differently."""
        task, schema = self._plan.task, self._plan.dataset.schema
        if not isinstance(task, RecordTask) or not task.has_thresholds:
            return {}
        if weights_changed or self._values is None:
            self()
        assert self._values is not None
        found = {"record": task.thresholds(self._truth, self._values)}
        for name in schema.units:
            units = Units.of(self._index, schema, name)
            truth = task.target.of_units(self._truth, units.numbers, task.decide([], None, None).positive)
            found[name] = task.thresholds(truth, units.mean(self._values))
        return {name: chosen for name, chosen in found.items() if chosen}
