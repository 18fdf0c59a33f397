"""TensorFlow's decoders for each encoding of an image. They give what `Image.decode` gives."""

from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

from scanshard.feeding.stored import Stored
from scanshard.formats.packing import ROWS_AT_ONCE


def stored_pixels(features: dict[str, Any], stored: Stored) -> tf.Tensor:
    """The image of a parsed record, in the type that goes to the device."""
    forms = sorted(stored.forms)

    def read(encoding: str, dtype: str) -> tf.Tensor:
        if encoding == "jpeg":
            return tf.cast(tf.io.decode_jpeg(features["image"], dct_method="INTEGER_ACCURATE"), stored.device_dtype)
        shape = stored.only_shape or (features["height"], features["width"], features["channels"])
        if encoding == "packed" and dtype.startswith("float"):
            slope, intercept = tf.unstack(tf.io.decode_raw(features["rescale"], tf.float64), 2)
            whole = _unpacked(features["image"], "int16", shape)
            return tf.cast(tf.cast(whole, tf.float64) * slope + intercept, stored.device_dtype)
        # TensorFlow has few operations for unsigned types, so those are read as signed and reinterpreted.
        signed = dtype.removeprefix("u")
        if encoding == "packed":
            values = _unpacked(features["image"], signed, shape)
        else:
            values = tf.reshape(tf.io.decode_raw(features["image"], signed), shape)
        values = tf.cast(values if signed == dtype else tf.bitcast(values, dtype), stored.device_dtype)
        return _finite(values) if dtype.startswith("float") else values

    if len(forms) == 1:
        return read(*forms[0])
    encodings, dtypes = zip(*forms, strict=True)
    fits = tf.equal(features["encoding"], encodings) & tf.equal(features["dtype"], dtypes)
    return tf.switch_case(tf.argmax(fits, output_type=tf.int32), [partial(read, *form) for form in forms])


def _unpacked(content: tf.Tensor, dtype: str, shape: tuple[Any, ...]) -> tf.Tensor:
    size = np.dtype(dtype).itemsize
    planes = tf.reshape(tf.io.decode_raw(content, tf.int8), [size, *shape])
    *lower, values = tf.unstack(tf.cast(planes, dtype), size)
    for plane in reversed(lower):
        values = values * 256 + plane
    return _summed_down(values, *shape)


def _summed_down(values: tf.Tensor, height: Any, width: Any, channels: Any) -> tf.Tensor:
    """As `tf.cumsum`, which adds one number at a time. Adding whole rows is several times quicker."""
    missing = -height % ROWS_AT_ONCE
    is_padded = tf.is_tensor(missing) or missing
    values = tf.pad(values, [(0, missing), (0, 0), (0, 0)]) if is_padded else values
    rows = tf.unstack(tf.reshape(values, [-1, ROWS_AT_ONCE, width * channels]), ROWS_AT_ONCE, axis=1)
    sums = [tf.cumsum(tf.add_n(rows), exclusive=True)]
    for row in rows:
        sums.append(sums[-1] + row)
    values = tf.reshape(tf.stack(sums[1:], axis=1), [-1, width, channels])
    return values[:height] if is_padded else values


def _finite(values: tf.Tensor) -> tf.Tensor:
    """Parametric maps mark what was not measured with NaN; it becomes the darkest value."""
    finite = tf.math.is_finite(values)
    darkest = tf.reduce_min(tf.where(finite, values, np.inf))
    return tf.where(finite, values, tf.where(tf.math.is_finite(darkest), darkest, 0.0))
