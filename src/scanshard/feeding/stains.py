"""Varies a tile's stain, as laboratories, batches and scanners do."""

import numpy as np
import tensorflow as tf

from scanshard.fields.image import SlideForm

# The optical density of haematoxylin, eosin and DAB in red, green and blue (Ruifrok and Johnston, 2001).
_STAINS = np.array([[0.65, 0.70, 0.29], [0.07, 0.99, 0.11], [0.27, 0.57, 0.78]], np.float32)
_DENSITY, _EACH_STAIN, _EACH_CHANNEL = 0.4, 0.2, 0.05  # logarithms of the most that each is multiplied by
_TINT = 0.04  # optical density that the glass gains or loses
_EXPOSURE = 0.4


def restained(pixels: tf.Tensor, white: tf.Tensor, form: SlideForm, seed: tf.Tensor) -> tf.Tensor:
    """Scales the optical density, since a stain absorbs light. In a fluorescence image it scales the values."""
    channels = pixels.shape[2]
    draws = tf.random.stateless_uniform([4, channels], seed, -1, 1)
    values = tf.cast(pixels, tf.float32)
    if form.is_dark:
        values *= tf.exp(_EXPOSURE * draws[0])
    else:
        mixing = tf.linalg.diag(tf.exp(_DENSITY * draws[0, 0] + _EACH_CHANNEL * draws[1]))
        if channels == 3:
            mixing = (np.linalg.inv(_STAINS) * tf.exp(_EACH_STAIN * draws[2])) @ _STAINS @ mixing
        density = -tf.math.log(tf.maximum(values / white, 1 / 255))
        values = white * tf.exp(-tf.tensordot(density, mixing, 1) - _TINT * draws[3])
    return tf.saturate_cast(tf.round(values), pixels.dtype) if pixels.dtype.is_integer else values
