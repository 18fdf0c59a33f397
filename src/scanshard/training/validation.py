"""Scores the held-out split, exactly: every record counts once, and padding not at all."""

from collections.abc import Sequence

import keras
import numpy as np

from scanshard.feeding.batches import Feed, padded_batches, target_of
from scanshard.shards.dataset import REPAIR
from scanshard.shards.manifest import Shard
from scanshard.support.errors import ScanshardError
from scanshard.tasks.metrics import class_probabilities, classification_metrics, dice
from scanshard.training.backends import Backend
from scanshard.training.objectives import Scorer
from scanshard.training.plan import Plan

_REPORTED = ("auc", "accuracy", "macro_f1")


def host_shards(shards: Sequence[Shard], backend: Backend) -> Sequence[Shard]:
    return shards[backend.host :: backend.hosts]


class Validator:
    def __init__(self, plan: Plan, backend: Backend, network: keras.Model, batch_size: int) -> None:
        assert plan.validation
        self._plan, self._backend, self._batch_size = plan, backend, batch_size // backend.hosts
        index = plan.dataset.index(["id", "label"], [plan.validation])
        self._row_of = {id: row for row, id in enumerate(index["id"].to_pylist())}
        self._labels = index["label"].to_numpy()
        shards = host_shards(plan.dataset.shards([plan.validation]), backend)
        self._examples = Feed(plan.dataset, shards, plan.preprocessing, plan.stored).in_order() if shards else None
        self._score = backend.forward(Scorer(network))

    def __call__(self) -> dict[str, float]:
        segments = self._plan.spec.task == "segment"
        table = np.zeros((len(self._labels), 2 + (2 if segments else self._plan.spec.outputs)), np.float32)
        for ids, batch in padded_batches(self._examples, self._batch_size) if self._examples is not None else ():
            rows = [self._row_of[id] for id in ids]
            table[rows, 0] += 1
            table[rows, 1:] = self._score({"inputs": batch["inputs"], "target": target_of(batch)})[: len(ids)]
        table = self._backend.sum_over_hosts(table).astype(np.float64)
        if not np.allclose(table[:, 0], 1):
            raise ScanshardError(f"The shards of {self._plan.dataset.folder} do not match its index. {REPAIR}")

        loss, scores = float(table[:, 1].mean()), table[:, 2:]
        if segments:
            return {"val_loss": loss, "val_dice": dice(*scores.sum(axis=0))}
        if not np.isfinite(scores).all():
            return {"val_loss": float("nan")}
        found = classification_metrics(self._labels, class_probabilities(scores))
        return {"val_loss": loss} | {f"val_{name}": found[name] for name in _REPORTED if name in found}
