"""Thin Keras models that wrap a network, so that preprocessing and scoring also run on the device."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

import keras
import numpy as np
from keras import ops

from scanshard.feeding.presentation import present
from scanshard.support.errors import ScanshardError
from scanshard.tasks.base import Task

Embed = Literal["whole", "exam"] | None

_EMBEDDING_WIDTH = 256


class Plain(keras.Model):
    """A network's own outputs, in float32."""

    def __init__(self, network: keras.Model) -> None:
        super().__init__(dtype="float32", autocast=False)
        self.network, self.built = network, True

    def call(self, inputs: Any, training: bool = False) -> Any:
        return self.logits(present(inputs, ops), training)

    def logits(self, seen: Any, training: bool = False) -> Any:
        return ops.cast(self.network(seen, training=training), "float32")


class _Around(Plain):
    def __init__(self, network: keras.Model, task: Task) -> None:
        super().__init__(network)
        self.task = task


class Learner(_Around):
    """The model that is trained. `drawn` says how many records of each class an epoch draws."""

    def __init__(self, network: keras.Model, task: Task, drawn: Sequence[float]) -> None:
        super().__init__(network, task)
        self._shift = task.logit_shift(drawn)

    def call(self, inputs: Any, training: bool = False) -> Any:
        return self.logits(present(inputs, ops), training) + self._shift


def training_losses(task: Task, smoothing: float | None, mixes: bool = False) -> Callable[[Any, Any], Any]:
    """The task's losses, with label smoothing, and against the pairs of targets that `feeding.mixup` makes."""

    def smoothed(target: Any, logits: Any) -> Any:
        found = task.losses(target, logits)
        return (1 - smoothing) * found + smoothing * task.even_losses(target, logits) if smoothing else found

    def mixed(packed: Any, logits: Any) -> Any:
        shape = (*logits.shape[1:-1], 1) if task.feature == "pyramid" else task.target.label_shape
        shares, pair = packed[:, 0], ops.split(packed[:, 1:], 2, axis=1)
        own, other = (smoothed(ops.reshape(each, (-1, *shape)), logits) for each in pair)
        return shares * own + (1 - shares) * other

    return mixed if mixes else smoothed


class Scorer(_Around):
    """The model that validates. For each example it gives the loss, and then the task's validation values."""

    def call(self, batch: Any, training: bool = False) -> Any:
        logits = self.logits(present(batch["inputs"], ops))
        losses, values = self.task.losses(batch["target"], logits), self.task.validation_values(batch["target"], logits)
        return ops.concatenate([losses[:, None], values], axis=1)


class Predictor(_Around):
    """The model that predicts. It averages the activated outputs over the image and each of its `flips`.

    With `embed`, the embedding of the unflipped image follows the outputs. For the exam stage, the logit comes first
    and the embedding is narrowed.
    """

    def __init__(self, network: keras.Model, task: Task, flips: Sequence[tuple[int, ...]], embed: Embed = None) -> None:
        super().__init__(network, task)
        self.embedder = keras.Model(network.inputs[0], [network.outputs[0], embedding_of(network)]) if embed else None
        self._flips, self._embed = tuple(flips), embed

    def call(self, inputs: Any, training: bool = False) -> Any:
        seen = present(inputs, ops)
        if self.embedder is None:
            logits = self.logits(seen)
        else:
            logits, embedding = (ops.cast(each, "float32") for each in self.embedder(seen, training=False))
        total = self.task.activate(logits)
        for axes in self._flips:
            found = self.task.activate(self.logits(ops.flip(seen, axes)))
            total += ops.flip(found, axes) if self.task.feature == "pyramid" else found
        total /= 1 + len(self._flips)
        if self.embedder is None:
            return total
        return ops.concatenate([total, *([logits, _narrowed(embedding)] if self._embed == "exam" else [embedding])], 1)


def embedding_of(network: keras.Model) -> Any:
    """Returns the input of the network's last layer. If that is a flattened feature map, the map is pooled instead."""
    flatten = next((layer for layer in network.layers[-2:] if isinstance(layer, keras.layers.Flatten)), None)
    if flatten is not None and len(flatten.input.shape) == 4:
        return ops.concatenate([ops.mean(flatten.input, (1, 2)), ops.max(flatten.input, (1, 2))], axis=1)
    embedding = network.layers[-1].input
    if len(getattr(embedding, "shape", ())) != 2:
        raise ScanshardError(f"The model '{network.name}' has no embedding. End it in a Dense layer on one vector.")
    return embedding


def _narrowed(embedding: Any) -> Any:
    """Narrows an embedding by a fixed random projection, which keeps distances. RSNA's slices then fit in memory."""
    width = embedding.shape[1]
    if width <= _EMBEDDING_WIDTH:
        return embedding
    # RandomState's stream is frozen across NumPy's releases, and stored exam stages rely on it.
    projection = np.random.RandomState(0).standard_normal((width, _EMBEDDING_WIDTH)) / np.sqrt(width)
    return ops.matmul(embedding, projection.astype(np.float32))
