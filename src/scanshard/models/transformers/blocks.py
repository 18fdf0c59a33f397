"""A transformer's weights, and its layers, each of which is given its pretrained weights as it is made."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from keras import layers, ops
from numpy.typing import NDArray

from scanshard.models.transformers.architectures import Architecture
from scanshard.models.transformers.files import CONFIG, Transformer
from scanshard.support.errors import ScanshardError, one_line

Array = NDArray[np.float32]

_FIRST_WEIGHTS = ("embeddings.cls_token", "embeddings.word_embeddings.weight")
_RANDOM_SCALE = 0.1  # of each half of a block, where there are no weights to give it


class Weights:
    """A checkpoint's arrays, named as if the encoder had no head on it."""

    def __init__(self, transformer: Transformer) -> None:
        import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16)
        from safetensors import SafetensorError
        from safetensors.numpy import load_file

        self._place, found = transformer.place, dict[str, NDArray[Any]]()
        for name in transformer.weight_files:
            with transformer.local_weights(name) as path:
                try:
                    found |= load_file(path)
                except SafetensorError as error:
                    raise ScanshardError(
                        f"{self._place}/{name} is damaged ({one_line(error)}). Copy or download it again."
                    ) from error
        prefix = next((key.removesuffix(end) for key in found for end in _FIRST_WEIGHTS if key.endswith(end)), "")
        self._arrays = {
            key.removeprefix(prefix).replace("Norm.gamma", "Norm.weight").replace("Norm.beta", "Norm.bias"): array
            for key, array in found.items()
        }

    def take(self, name: str, *shape: int) -> Array:
        """Returns an array and forgets it, so that a large model is not held in memory twice."""
        array = self._arrays.pop(name, None)
        if array is None or array.shape != shape:
            found = "lack it" if array is None else f"have the shape {array.shape}"
            raise ScanshardError(
                f"The {CONFIG} of {self._place} needs {name} of shape {shape}, and the weights {found}. "
                "Take both files from one model."
            )
        return array.astype(np.float32, copy=False)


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
