"""Image encoders that train from scratch."""

import keras
from keras import layers

from scanshard.models import ModelSpec
from scanshard.models.features import FeatureName, Features

_CNN_FILTERS = (32, 64, 128)
_CNN_SIDE, _CNN_EXTRA_FILTERS = 64, 16  # each doubling of that side adds a narrow layer, to end on the same grid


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
