"""Transformers as encoders of images and of text. Each layer is given its pretrained weights as it is made."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import keras
from keras import layers, ops

from scanshard.models import FeatureName, Features, ModelSpec
from scanshard.models.backbones import in_colour
from scanshard.models.transformers.blocks import Blocks
from scanshard.models.transformers.files import Architecture, Transformer, find_transformer
from scanshard.models.transformers.weights import Array, Weights

_RANDOM_SCALE = 0.1  # of each half of a block, where there are no weights to give it
_TAPS = 4  # depths at which a mask's decoder reads the tokens
_DETAIL_FILTERS = (16, 32)  # at a half and a quarter of the image, where the tokens are too coarse
_TOKEN_FILTERS = 128


@dataclass(frozen=True)
class KerasBlocks(Blocks):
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

    def first(self, x: Any) -> Any:
        return layers.Cropping1D((0, x.shape[1] - 1))(x)

    def add(self, x: Any, change: Any) -> Any:
        return layers.Add()([x, change])

    def dropped(self, x: Any) -> Any:
        return layers.Dropout(self.dropout)(x) if self.dropout else x

    def activated(self, x: Any) -> Any:
        inner, activation = self.sizes.inner_width, self.sizes.activation
        if activation == "swiglu":
            return ops.silu(x[..., :inner]) * x[..., inner:]
        return ops.relu(x) if activation == "relu" else ops.gelu(x, approximate=activation != "gelu")

    def norm(self, x: Any, name: str) -> Any:
        return self.loaded(layers.LayerNormalization(epsilon=self.sizes.epsilon), lambda own: own.norm(name), x)

    def scaled(self, x: Any, name: str) -> Any:
        scale = self.weights.take(name, self.sizes.width).tolist() if self.weights else _RANDOM_SCALE
        return layers.Rescaling(scale)(x)

    def dense(self, x: Any, name: str, inputs: int, units: int) -> Any:
        return self.loaded(layers.Dense(units), lambda own: own.dense(name, inputs, units), x)

    def attention(self, queries: Any, x: Any, block: str, mask: Any) -> Any:
        layer = layers.MultiHeadAttention(self.sizes.heads, self.sizes.width // self.sizes.heads)

        def values(own: Weights) -> list[Array]:
            found = itertools.chain(*own.attention(block))
            return [each.reshape(variable.shape) for each, variable in zip(found, layer.weights, strict=True)]

        return self.loaded(layer, values, queries, x, attention_mask=mask)


def _opened(spec: ModelSpec) -> tuple[Transformer, KerasBlocks]:
    transformer = find_transformer(spec.name, spec.weights)
    assert transformer
    sizes, weights = transformer.architecture, None if spec.weights == "none" else Weights(transformer)
    return transformer, KerasBlocks(sizes, weights, 0.0 if spec.freeze else sizes.dropout)


def of_images(spec: ModelSpec, feature: FeatureName) -> Features:
    """The pooled feature is the class token."""
    transformer, blocks = _opened(spec)
    image, patch = keras.Input(spec.input_shape, name="image"), blocks.sizes.patch
    scaled = layers.Rescaling(*transformer.scaling, name="scaled")(in_colour(image))
    rows, columns = blocks.patches_in(spec.input_shape)
    sides = rows * patch, columns * patch
    x = scaled if sides == spec.input_shape[:2] else layers.Resizing(*sides)(scaled)
    encoder = _image_encoder(blocks, rows, columns, feature)
    encoder.trainable = not spec.freeze
    if feature == "pooled":
        return Features("transformer", image, pooled=layers.Dropout(spec.dropout_or(0.2))(encoder(x)))
    return Features("transformer_unet", image, pyramid=_pyramid(scaled, encoder(x)))


def _image_encoder(blocks: KerasBlocks, rows: int, columns: int, feature: FeatureName) -> keras.Model:
    sizes, width, patch = blocks.sizes, blocks.sizes.width, blocks.sizes.patch
    pixels, leading = keras.Input((rows * patch, columns * patch, 3)), 1 + sizes.registers
    x = blocks.loaded(layers.Conv2D(width, patch, strides=patch), Weights.projection, pixels)
    x = layers.ZeroPadding1D((leading, 0))(layers.Reshape((rows * columns, width))(x))
    x = blocks.dropped(x + blocks.table(pixels[:, 0, 0, 0], x.shape[1], lambda own: own.image_places(rows, columns)))
    if feature == "pooled":
        return keras.Model(pixels, blocks.class_token(x)[:, 0], name="encoder")
    depths = list(itertools.accumulate(range(sizes.blocks), blocks.block, initial=x))[1:]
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


def _text_encoder(blocks: KerasBlocks, length: int) -> keras.Model:
    tokens = keras.Input((length,), dtype="int32")
    is_token, words = ops.greater_equal(tokens, 0), layers.Embedding(blocks.sizes.vocabulary, blocks.sizes.width)
    x = blocks.loaded(words, lambda own: [own.words()], ops.maximum(tokens, 0))
    x = x + blocks.table(tokens[:, 0], length, lambda own: own.text_places(length))
    x = blocks.last_states(x, ops.expand_dims(is_token, 1))
    counted = ops.expand_dims(ops.cast(is_token, "float32"), -1)
    mean = ops.sum(ops.cast(x, "float32") * counted, axis=1) / ops.maximum(ops.sum(counted, axis=1), 1.0)
    return keras.Model(tokens, mean, name="encoder")
