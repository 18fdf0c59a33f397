"""Thin Keras models that wrap a network, so that preprocessing and scoring also run on the device."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import keras
import numpy as np
from keras import ops

from scanshard.feeding.arrays import present
from scanshard.fields.base import Move
from scanshard.support.errors import ScanshardError
from scanshard.tasks.base import LOGITS, Task
from scanshard.training.card import Embed

_EMBEDDING_WIDTH = 256


class Plain(keras.Model):
    """A network's own outputs, in float32."""

    def __init__(self, network: keras.Model) -> None:
        super().__init__(dtype="float32", autocast=False)
        self.network, self.built = network, True

    def call(self, inputs: Any, training: bool = False) -> Any:
        return self.named_outputs(present(inputs, ops), training)

    def named_outputs(self, seen: Any, training: bool = False) -> dict[str, Any]:
        found = self.network(seen, training=training)
        named = found if isinstance(found, dict) else {LOGITS: found}
        return {name: ops.cast(values, "float32") for name, values in named.items()}


class Learner(Plain):
    """The model that is trained. `shift` is added to its logits."""

    def __init__(self, network: keras.Model, shift: Any = 0.0) -> None:
        super().__init__(network)
        self._shift = shift

    def call(self, inputs: Any, training: bool = False) -> Any:
        return super().call(inputs, training)[LOGITS] + self._shift


def training_losses(task: Task, smoothing: float | None, mixes: bool = False) -> Callable[[Any, Any], Any]:
    """The task's losses, with label smoothing, and against the pairs of targets that `feeding.mixup` makes."""

    def smoothed(target: Any, logits: Any) -> Any:
        found = task.losses(target, logits)
        return (1 - smoothing) * found + smoothing * task.even_losses(target, logits) if smoothing else found

    def mixed(packed: Any, logits: Any) -> Any:
        shape = task.target.array_for(logits.shape[1:])[0]
        shares, pair = packed[:, 0], ops.split(packed[:, 1:], 2, axis=1)
        own, other = (smoothed(ops.reshape(each, (-1, *shape)), logits) for each in pair)
        return shares * own + (1 - shares) * other

    return mixed if mixes else smoothed


class Scorer(Plain):
    """The model that validates. It gives each example's `loss`, and the task's validation `values`."""

    def __init__(self, network: keras.Model, task: Task) -> None:
        super().__init__(network)
        self.task = task

    def call(self, batch: Any, training: bool = False) -> Any:
        logits, target = super().call(batch["inputs"])[LOGITS], batch[self.task.target.feature]
        return {"loss": self.task.losses(target, logits), "values": self.task.validation_values(target, logits)}


class Predictor(Plain):
    """The model that predicts. Its `output` is what the task decodes, averaged over the image and each of its `flips`.

    The network's other outputs are passed on, as the unflipped image gives them.
    """

    def __init__(self, network: keras.Model, task: Task, flips: Sequence[tuple[int, ...]] = ()) -> None:
        super().__init__(network)
        self.task, self._flips = task, tuple(flips)

    def call(self, inputs: Any, training: bool = False) -> Any:
        seen = present(inputs, ops)
        outputs = self.named_outputs(seen)
        total = self.task.decode(outputs)
        for axes in self._flips:
            flip = partial(ops.flip, axis=axes)
            total += self.task.target.moved(self.task.decode(self.named_outputs(flip(seen))), Move(flip))
        others = {name: values for name, values in outputs.items() if name != LOGITS}
        return others | {"output": total / (1 + len(self._flips))}


def with_embedding(network: keras.Model, embed: Embed) -> keras.Model:
    """Adds the output `embedding`. For the exam stage, it begins with the logit and is narrowed."""
    if embed is None:
        return network
    logits, embedding = network.outputs[0], ops.cast(embedding_of(network), "float32")
    if embed == "exam":
        embedding = ops.concatenate([ops.cast(logits, "float32"), _narrowed(embedding)], 1)
    return keras.Model(network.inputs[0], {LOGITS: logits, "embedding": embedding})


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
