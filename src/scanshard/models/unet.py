"""The HuBMAP reference U-Net."""

from typing import Any

import keras
from keras import layers

from scanshard.models import ModelSpec
from scanshard.models.features import FeatureName, Features

_FILTERS, _BOTTOM_FILTERS = (8, 16, 32, 64), 72


def unet(spec: ModelSpec, feature: FeatureName) -> Features:
    """Tiles of any size are padded to a multiple of 16 inside, and cropped back. It has its own decoder."""
    image = keras.Input(spec.input_shape, name="image")
    margins = tuple((0, -side % 2 ** len(_FILTERS)) for side in spec.input_shape[:2])
    x = layers.ZeroPadding2D(margins)(layers.Rescaling(2, offset=-1)(image))
    skips = []
    for position, filters in enumerate(_FILTERS):
        skips.append(_convolution(x, filters, kernel=5 if position == 0 else 3, normalised=position % 2 == 0))
        x = layers.MaxPooling2D()(skips[-1])
    x = _convolution(x, _BOTTOM_FILTERS)
    for position, filters in enumerate(reversed(_FILTERS)):
        x = layers.Concatenate()([layers.UpSampling2D()(x), skips.pop()])
        x = _convolution(x, filters, normalised=position % 2 == 0)
    return Features("unet", image, pyramid=[layers.Cropping2D(margins)(x)])


def _convolution(x: Any, filters: int, kernel: int = 3, normalised: bool = False) -> Any:
    x = layers.Conv2D(filters, kernel, padding="same", kernel_initializer="he_normal")(x)
    return layers.GroupNormalization(groups=1)(x) if normalised else layers.ReLU()(x)
