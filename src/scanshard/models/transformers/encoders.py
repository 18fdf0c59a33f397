"""Transformers as encoders of images and of text."""

from typing import Any

import keras
import numpy as np
from keras import layers, ops
from numpy.typing import NDArray
from PIL import Image

from scanshard.models import FeatureName, Features, ModelSpec
from scanshard.models.backbones import in_colour
from scanshard.models.transformers.blocks import Array, Blocks, Weights
from scanshard.models.transformers.files import Transformer, find_transformer

_TAPS = 4  # depths at which a mask's decoder reads the tokens
_DETAIL_FILTERS = (16, 32)  # at a half and a quarter of the image, where the tokens are too coarse
_TOKEN_FILTERS = 128
_SHARPNESS = -0.75  # of PyTorch's cubic kernel; Pillow and TensorFlow use -0.5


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
