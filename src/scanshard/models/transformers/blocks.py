"""The layers of a transformer, each given its pretrained weights as it is made."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from keras import layers, ops

from scanshard.models.transformers.architectures import Architecture
from scanshard.models.transformers.weights import Array, Weights

_RANDOM_SCALE = 0.1  # of each half of a block, where there are no weights to give it


@dataclass(frozen=True)
class Blocks:
    """Builds the parts of one transformer. Without `weights` they start at random."""

    sizes: Architecture
    weights: Weights | None
    dropout: float

    def loaded(self, layer: Any, values: Callable[[Weights], Sequence[Array]], *inputs: Any, **keywords: Any) -> Any:
        output = layer(*inputs, **keywords)
        if self.weights:
            layer.set_weights(values(self.weights))
        return output

    def table(self, like: Any, rows: int, values: Callable[[Weights], Array]) -> Any:
        """Returns `rows` learnt vectors as a batch of one. Keras needs some input to attach them to: `like`."""
        layer = layers.Embedding(1, rows * self.sizes.width)
        first = ops.max(ops.zeros_like(like, dtype="int32"), axis=0, keepdims=True)
        flat = self.loaded(layer, lambda own: [values(own).reshape(1, -1)], first)
        return layers.Reshape((rows, self.sizes.width))(flat)

    def norm(self, x: Any, name: str) -> Any:
        layer, width = layers.LayerNormalization(epsilon=self.sizes.epsilon), self.sizes.width
        return self.loaded(layer, lambda own: [own.take(f"{name}.{part}", width) for part in ("weight", "bias")], x)

    def dropped(self, x: Any) -> Any:
        return layers.Dropout(self.dropout)(x) if self.dropout else x

    def block(self, x: Any, number: int, mask: Any = None) -> Any:
        """A model of images normalises before each half of a block, and a model of text after it."""
        family = self.sizes.family
        block, is_before = family.block.format(number), family.takes == "image"
        for half, norm in enumerate(f"{block}.{name}" for name in family.norms):
            change = self.norm(x, norm) if is_before else x
            change = self._feed_forward(change, block) if half else self._attention(change, block, mask)
            if family.scales:
                name = f"{block}.{family.scales[half]}"
                scale = self.weights.take(name, self.sizes.width).tolist() if self.weights else _RANDOM_SCALE
                change = layers.Rescaling(scale)(change)
            x = layers.Add()([x, self.dropped(change)])
            x = x if is_before else self.norm(x, norm)
        return x

    def _attention(self, x: Any, block: str, mask: Any) -> Any:
        width, heads = self.sizes.width, self.sizes.heads
        *inputs, output = (f"{block}.{name}" for name in self.sizes.family.attention)

        def values(own: Weights) -> list[Array]:
            found = []
            for name in inputs:
                bias = own.take(f"{name}.bias", width) if self.sizes.attention_bias else np.zeros(width, np.float32)
                found += [own.take(f"{name}.weight", width, width).T.reshape(width, heads, -1), bias.reshape(heads, -1)]
            kernel = own.take(f"{output}.weight", width, width).T.reshape(heads, -1, width)
            return [*found, kernel, own.take(f"{output}.bias", width)]

        return self.loaded(layers.MultiHeadAttention(heads, width // heads), values, x, x, attention_mask=mask)

    def _feed_forward(self, x: Any, block: str) -> Any:
        (first, second), inner, activation = self.sizes.family.dense, self.sizes.inner_width, self.sizes.activation
        x = self._dense(x, f"{block}.{first}", inner * (2 if activation == "swiglu" else 1))
        if activation == "swiglu":
            x = ops.silu(x[..., :inner]) * x[..., inner:]
        else:
            x = ops.relu(x) if activation == "relu" else ops.gelu(x, approximate=activation != "gelu")
        return self._dense(x, f"{block}.{second}", self.sizes.width)

    def _dense(self, x: Any, name: str, units: int) -> Any:
        def values(own: Weights) -> list[Array]:
            return [own.take(f"{name}.weight", units, x.shape[-1]).T, own.take(f"{name}.bias", units)]

        return self.loaded(layers.Dense(units), values, x)
