"""Losses, and the thin models that put preprocessing and scoring on the device around a network."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from scanshard.feeding.presentation import present

_EMBEDDING_WIDTH = 256
_DICE_SMOOTHING = 0.01  # of a tile's pixels: makes an empty tile's Dice defined, and its gradient gentle


def example_losses(target: Any, logits: Any) -> Any:
    """One loss for each example, never for the batch, so that the count of replicas cannot change it."""
    if len(logits.shape) == 4:
        truth, pixels = ops.cast(target, "float32"), (1, 2, 3)
        found = ops.sigmoid(logits)
        overlap, sizes = ops.mean(found * truth, pixels), ops.mean(found + truth, pixels)
        dice = (2 * overlap + _DICE_SMOOTHING) / (sizes + _DICE_SMOOTHING)
        return 1 - dice + ops.mean(ops.binary_crossentropy(truth, logits, from_logits=True), pixels)
    target = ops.reshape(target, (-1,))
    if logits.shape[-1] == 1:
        return ops.binary_crossentropy(ops.cast(target, "float32"), logits[:, 0], from_logits=True)
    return ops.sparse_categorical_crossentropy(ops.cast(target, "int32"), logits, from_logits=True)


def probabilities(logits: Any) -> Any:
    return ops.sigmoid(logits) if logits.shape[-1] == 1 else ops.softmax(logits)


class _Around(keras.Model):
    def __init__(self, network: keras.Model) -> None:
        super().__init__(dtype="float32", autocast=False)
        self.network = network
        self.built = True

    def logits(self, seen: Any, training: bool = False) -> Any:
        return ops.cast(self.network(seen, training=training), "float32")


class Learner(_Around):
    """What is trained. `log_odds` says by how much each class is over-drawn.

    Adding it here makes the network itself learn the true prevalence, so nothing needs correcting later.
    """

    def __init__(self, network: keras.Model, log_odds: Sequence[float] | None) -> None:
        super().__init__(network)
        shift = np.array(log_odds or [0, 0], np.float32)
        self._shift = shift[1:] - shift[0] if len(shift) == 2 else shift

    def call(self, inputs: Any, training: bool = False) -> Any:
        return self.logits(present(inputs, ops), training) + self._shift


class Scorer(_Around):
    """For each example: its loss, then its probabilities, or for a mask its overlap and summed sizes."""

    def call(self, batch: Any, training: bool = False) -> Any:
        logits = self.logits(present(batch["inputs"], ops))
        if len(logits.shape) == 4:
            truth, found = ops.cast(batch["target"], "float32"), ops.cast(logits > 0, "float32")
            scores = ops.stack([ops.sum(truth * found, (1, 2, 3)), ops.sum(truth + found, (1, 2, 3))], axis=1)
        else:
            scores = probabilities(logits)
        return ops.concatenate([example_losses(batch["target"], logits)[:, None], scores], axis=1)


class Predictor(_Around):
    """Probabilities, averaged over the image flipped along each of `flips`' sets of axes.

    With `embed`, the logit and the embedding of the unflipped image follow them.
    """

    def __init__(self, network: keras.Model, flips: Sequence[tuple[int, ...]], embed: bool = False) -> None:
        super().__init__(network)
        self.embedder = _with_embedding(network) if embed else None
        self._flips = tuple(flips)

    def call(self, inputs: Any, training: bool = False) -> Any:
        seen = present(inputs, ops)
        if self.embedder is None:
            logits = self.logits(seen)
        else:
            logits, embedding = (ops.cast(each, "float32") for each in self.embedder(seen, training=False))
        total = probabilities(logits)
        for axes in self._flips:
            found = probabilities(self.logits(ops.flip(seen, axes)))
            total += ops.flip(found, axes) if len(found.shape) == 4 else found
        total /= 1 + len(self._flips)
        return total if self.embedder is None else ops.concatenate([total, logits, _narrowed(embedding)], axis=1)


def _with_embedding(network: keras.Model) -> keras.Model:
    """Also gives what the last layer sees; a flattened feature map is pooled instead."""
    flatten = next((layer for layer in network.layers[-2:] if isinstance(layer, keras.layers.Flatten)), None)
    embedding = network.layers[-1].input
    if flatten is not None and len(flatten.input.shape) == 4:
        embedding = ops.concatenate([ops.mean(flatten.input, (1, 2)), ops.max(flatten.input, (1, 2))], axis=1)
    return keras.Model(network.inputs[0], [network.outputs[0], embedding])


def _narrowed(embedding: Any) -> Any:
    """A fixed random projection keeps distances, and lets 1.8 million slices fit in memory."""
    width = embedding.shape[1]
    if width <= _EMBEDDING_WIDTH:
        return embedding
    # RandomState's stream is frozen across NumPy's releases, and stored exam stages rely on it.
    projection = np.random.RandomState(0).standard_normal((width, _EMBEDDING_WIDTH)) / np.sqrt(width)
    return ops.matmul(embedding, projection.astype(np.float32))
