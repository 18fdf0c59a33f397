"""Transformers as encoders of images and of text. Each layer is given its pretrained weights as it is made."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
from keras import layers, ops
from numpy.typing import NDArray
from PIL import Image

from scanshard.models import FeatureName, Features, ModelSpec
from scanshard.models.backbones import in_colour
from scanshard.models.transformers.files import CONFIG, Architecture, Transformer, find_transformer
from scanshard.support.errors import ScanshardError, one_line

Array = NDArray[np.float32]

_FIRST_WEIGHTS = ("embeddings.cls_token", "embeddings.word_embeddings.weight")
_RANDOM_SCALE = 0.1  # of each half of a block, where there are no weights to give it
_TAPS = 4  # depths at which a mask's decoder reads the tokens
_DETAIL_FILTERS = (16, 32)  # at a half and a quarter of the image, where the tokens are too coarse
_TOKEN_FILTERS = 128
_SHARPNESS = -0.75  # of PyTorch's cubic kernel; Pillow and TensorFlow use -0.5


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


def _opened(spec: ModelSpec) -> tuple[Transformer, Blocks]:
    transformer = find_transformer(spec.name, spec.weights)
    assert transformer
    sizes, weights = transformer.architecture, None if spec.weights == "none" else Weights(transformer)
    return transformer, Blocks(sizes, weights, 0.0 if spec.freeze else sizes.dropout)


def of_images(spec: ModelSpec, feature: FeatureName) -> Features:
    """The pooled feature is the class token. An image is first resized to a whole number of patches."""
    transformer, blocks = _opened(spec)
    image, patch = keras.Input(spec.input_shape, name="image"), blocks.sizes.patch
    scaled = layers.Rescaling(*transformer.scaling, name="scaled")(in_colour(image))
    rows, columns = (max(round(side / patch), 1) for side in spec.input_shape[:2])
    sides = rows * patch, columns * patch
    x = scaled if sides == spec.input_shape[:2] else layers.Resizing(*sides)(scaled)
    encoder = _image_encoder(blocks, rows, columns, feature)
    encoder.trainable = not spec.freeze
    if feature == "pooled":
        return Features("transformer", image, pooled=layers.Dropout(spec.dropout_or(0.2))(encoder(x)))
    return Features("transformer_unet", image, pyramid=_pyramid(scaled, encoder(x)))


def _image_encoder(blocks: Blocks, rows: int, columns: int, feature: FeatureName) -> keras.Model:
    sizes, width, patch = blocks.sizes, blocks.sizes.width, blocks.sizes.patch
    pixels, leading = keras.Input((rows * patch, columns * patch, 3)), 1 + sizes.registers

    def projection(own: Weights) -> list[Array]:
        name = "embeddings.patch_embeddings.projection"
        kernel = own.take(f"{name}.weight", width, 3, patch, patch)
        return [kernel.transpose(2, 3, 1, 0), own.take(f"{name}.bias", width)]

    def places(own: Weights) -> Array:
        """The class token and the registers are constants too, so they lie in one table with the positions."""
        side = sizes.side // patch
        (positions,) = own.take("embeddings.position_embeddings", 1, 1 + side**2, width)
        grid = resampled_positions(positions[1:].reshape(side, side, width), rows, columns, sizes.smooths_positions)
        registers = list(own.take("embeddings.register_tokens", 1, sizes.registers, width)) if sizes.registers else []
        first = own.take("embeddings.cls_token", 1, 1, width)[0] + positions[:1]
        return np.concatenate([first, *registers, grid.reshape(-1, width)])

    x = blocks.loaded(layers.Conv2D(width, patch, strides=patch), projection, pixels)
    x = layers.ZeroPadding1D((leading, 0))(layers.Reshape((rows * columns, width))(x))
    x = blocks.dropped(x + blocks.table(pixels[:, 0, 0, 0], x.shape[1], places))
    depths = []
    for number in range(sizes.blocks):
        depths.append(x := blocks.block(x, number))
    if feature == "pooled":
        return keras.Model(pixels, blocks.norm(x, "layernorm")[:, 0], name="encoder")
    taps = depths[:: -max(sizes.blocks // _TAPS, 1)][:_TAPS]
    x = layers.Concatenate()([layers.LayerNormalization(center=False, scale=False)(each) for each in taps])
    return keras.Model(pixels, layers.Reshape((rows, columns, -1))(x[:, leading:]), name="encoder")


def _pyramid(image: Any, tokens: Any) -> list[Any]:
    """Returns feature maps for a mask's decoder: two small convolutions for fine edges, and then the tokens."""
    maps = [image]
    for filters in _DETAIL_FILTERS:
        x = layers.Conv2D(filters, 3, strides=2, padding="same", use_bias=False)(maps[-1])
        maps.append(layers.ReLU()(layers.GroupNormalization(groups=1)(x)))
    x = layers.ReLU()(layers.GroupNormalization(groups=1)(layers.Dense(_TOKEN_FILTERS)(tokens)))
    return [*maps, layers.Resizing(*(-(-side // 2) for side in maps[-1].shape[1:3]))(x)]


def of_text(spec: ModelSpec, feature: FeatureName) -> Features:
    """The pooled feature is the mean of the tokens' last states. A negative token is padding."""
    tokens = keras.Input(spec.input_shape, dtype="int32", name="tokens")
    encoder = _text_encoder(_opened(spec)[1], spec.input_shape[0])
    encoder.trainable = not spec.freeze
    return Features("transformer", tokens, pooled=layers.Dropout(spec.dropout_or(0.1))(encoder(tokens)))


def _text_encoder(blocks: Blocks, length: int) -> keras.Model:
    sizes, width, first = blocks.sizes, blocks.sizes.width, blocks.sizes.first_position
    tokens = keras.Input((length,), dtype="int32")
    is_token = ops.greater_equal(tokens, 0)

    def words(own: Weights) -> list[Array]:
        return [own.take("embeddings.word_embeddings.weight", sizes.vocabulary, width)]

    def places(own: Weights) -> Array:
        """A single text is all of the first type, whose vector is added to the positions once."""
        found = own.take("embeddings.position_embeddings.weight", first + sizes.most_tokens, width)
        if sizes.token_types:
            found = found + own.take("embeddings.token_type_embeddings.weight", sizes.token_types, width)[0]
        return found[first : first + length]

    x = blocks.loaded(layers.Embedding(sizes.vocabulary, width), words, ops.maximum(tokens, 0))
    x = x + blocks.table(tokens[:, 0], length, places)
    x, mask = blocks.dropped(blocks.norm(x, "embeddings.LayerNorm")), ops.expand_dims(is_token, 1)
    for number in range(sizes.blocks):
        x = blocks.block(x, number, mask)
    counted = ops.expand_dims(ops.cast(is_token, "float32"), -1)
    mean = ops.sum(ops.cast(x, "float32") * counted, axis=1) / ops.maximum(ops.sum(counted, axis=1), 1.0)
    return keras.Model(tokens, mean, name="encoder")


def resampled_positions(grid: Array, rows: int, columns: int, smooth: bool) -> Array:
    """Resizes a square grid of vectors with the cubic kernel that `transformers` uses."""
    down, across = (_cubic_matrix(len(grid), side, smooth) for side in (rows, columns))
    return np.einsum("ry,cx,yxw->rcw", down, across, grid, optimize=True).astype(np.float32)


def _cubic_matrix(old: int, new: int, smooth: bool) -> NDArray[Any]:
    """
    >>> _cubic_matrix(2, 2, False).tolist(), _cubic_matrix(4, 1, False).tolist()
    ([[1.0, 0.0], [0.0, 1.0]], [[-0.09375, 0.59375, 0.59375, -0.09375]])
    """
    if smooth:
        return np.asarray(Image.fromarray(np.eye(old, dtype=np.float32)).resize((old, new), Image.Resampling.BICUBIC))
    centres, matrix = (np.arange(new) + 0.5) * old / new - 0.5, np.zeros((new, old))
    for offset in (-1, 0, 1, 2):
        taps = np.floor(centres) + offset
        away = np.abs(centres - taps)
        near = ((_SHARPNESS + 2) * away - (_SHARPNESS + 3)) * away**2 + 1
        far = (((away - 5) * away + 8) * away - 4) * _SHARPNESS
        np.add.at(matrix, (np.arange(new), taps.clip(0, old - 1).astype(int)), np.where(away <= 1, near, far))
    return matrix
