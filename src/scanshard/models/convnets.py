"""The 2-D networks that train from scratch: two classifiers, a U-Net, and a decoder for any encoder's pyramid."""

from collections.abc import Sequence
from typing import Any

import keras
from keras import layers

from scanshard.models import FeatureName, Features, ModelSpec

_CNN_FILTERS = (32, 64, 128)
_CNN_SIDE, _CNN_EXTRA_FILTERS = 64, 16  # each doubling of that side adds a narrow layer, to end on the same grid
_UNET_FILTERS, _BOTTOM_FILTERS = (8, 16, 32, 64), 72
DECODER_FILTERS = (16, 32, 64, 128, 256)  # from full size down


def cnn(spec: ModelSpec, feature: FeatureName) -> Features:
    """A small network for any image size.

    Group normalisation works alike at any batch size and replica count. The mean finds what is spread over
    the image, and the maximum what is in one spot.
    """
    image = keras.Input(spec.input_shape, name="image")
    x = layers.Rescaling(2, offset=-1)(image)
    extra = max((min(spec.input_shape[:2]) // _CNN_SIDE).bit_length() - 1, 0)
    for filters in (*[_CNN_EXTRA_FILTERS] * extra, *_CNN_FILTERS):
        x = layers.Conv2D(filters, 3, strides=2, padding="same", use_bias=False)(x)
        x = layers.GroupNormalization(groups=1)(x)
        x = layers.ReLU()(x)
    x = layers.Concatenate()([layers.GlobalAveragePooling2D()(x), layers.GlobalMaxPooling2D()(x)])
    x = layers.Dropout(spec.dropout_or(0.2))(x)
    return Features("cnn", image, pooled=x)


def rsna_cnn(spec: ModelSpec, feature: FeatureName) -> Features:
    """The RSNA reference: four strided 5x5 convolutions."""
    x = image = keras.Input(spec.input_shape, name="image")
    for filters in (64, 128, 256, 512):
        x = layers.Conv2D(filters, 5, strides=2, padding="same")(x)
        x = layers.LeakyReLU()(x)
        x = layers.Dropout(spec.dropout_or(0.3))(x)
    return Features("rsna_cnn", image, pooled=layers.Flatten()(x), head_initializer="glorot_uniform")


def unet(spec: ModelSpec, feature: FeatureName) -> Features:
    """The HuBMAP reference, with its own decoder. Tiles are padded to a multiple of 16 inside, and cropped back."""
    image = keras.Input(spec.input_shape, name="image")
    margins = tuple((0, -side % 2 ** len(_UNET_FILTERS)) for side in spec.input_shape[:2])
    x = layers.ZeroPadding2D(margins)(layers.Rescaling(2, offset=-1)(image))
    skips = []
    for position, filters in enumerate(_UNET_FILTERS):
        skips.append(_convolution(x, filters, kernel=5 if position == 0 else 3, normalised=position % 2 == 0))
        x = layers.MaxPooling2D()(skips[-1])
    x = _convolution(x, _BOTTOM_FILTERS)
    for position, filters in enumerate(reversed(_UNET_FILTERS)):
        x = layers.Concatenate()([layers.UpSampling2D()(x), skips.pop()])
        x = _convolution(x, filters, normalised=position % 2 == 0)
    return Features("unet", image, pyramid=[layers.Cropping2D(margins)(x)])


def _convolution(x: Any, filters: int, kernel: int = 3, normalised: bool = False) -> Any:
    x = layers.Conv2D(filters, kernel, padding="same", kernel_initializer="he_normal")(x)
    return layers.GroupNormalization(groups=1)(x) if normalised else layers.ReLU()(x)


def decoded(pyramid: Sequence[Any]) -> Any:
    """Merges a pyramid of feature maps into one of the image's size, as a U-Net does."""
    *skips, x = pyramid
    for skip, filters in reversed(list(zip(skips, DECODER_FILTERS, strict=False))):
        x = layers.Concatenate()([_enlarged(x, skip), layers.GroupNormalization(groups=1)(skip)])
        x = layers.Conv2D(filters, 3, padding="same", use_bias=False)(x)
        x = layers.ReLU()(layers.GroupNormalization(groups=1)(x))
    return x


def _enlarged(x: Any, like: Any) -> Any:
    """Doubles, then pads or crops: some backbones round their sizes down and some up."""
    x = layers.UpSampling2D()(x)
    gaps = [wanted - present for wanted, present in zip(like.shape[1:3], x.shape[1:3], strict=True)]
    x = layers.ZeroPadding2D([(max(gap, 0) // 2, max(gap, 0) - max(gap, 0) // 2) for gap in gaps])(x)
    return layers.Cropping2D([(0, max(-gap, 0)) for gap in gaps])(x)
