"""Decodes a serialised record into tensors of a fixed shape.

This part of preprocessing runs on the host, in `tf.data`. The rest runs on the device, and is `arrays.present`.
"""

from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

from scanshard.feeding.arrays import LUMINANCE
from scanshard.feeding.images import ImagePreprocessing
from scanshard.feeding.stored import Stored
from scanshard.feeding.targets import target_adapter
from scanshard.feeding.texts import TextPreprocessing
from scanshard.formats.packing import ROWS_AT_ONCE
from scanshard.formats.windows import AIR

Tensors = dict[str, Any]


def _number(default: int | None = None) -> Any:
    return tf.io.FixedLenFeature([], tf.int64, default)


def _bytes(default: bytes | None = None) -> Any:
    return tf.io.FixedLenFeature([], tf.string, default)


def class_of(element: tf.Tensor | Tensors, stored: Stored) -> tf.Tensor:
    """Returns the class that `--balance` counts a record or an example as."""
    example = element if isinstance(element, dict) else _parsed(element, stored, {})[0]
    return target_adapter(stored.target).class_of(example["label"])


def _parsed(record: tf.Tensor, stored: Stored, wanted: dict[str, Any]) -> tuple[Tensors, Tensors]:
    """Returns the record's id and label, and then the features that are `wanted`."""
    assert stored.target
    unknown = stored.target.stacked([None])[0]
    label = tf.io.FixedLenFeature(unknown.shape, tf.float32 if unknown.dtype.kind == "f" else tf.int64, unknown)
    features = tf.io.parse_single_example(record, {"id": _bytes(), "label": label} | wanted)
    return {"id": features["id"], "label": tf.cast(features["label"], stored.target.label_dtype)}, features


def text_tensors(record: tf.Tensor, form: TextPreprocessing, stored: Stored) -> Tensors:
    if tokenizer := stored.tokenizer:
        example, features = _parsed(record, stored, {"text": _bytes()})
        tokens = tf.numpy_function(partial(form.tokenised, tokenizer=tokenizer), [features["text"]], tf.int32, False)
    else:
        sequence = tf.io.FixedLenSequenceFeature([], tf.int64, allow_missing=True)
        example, features = _parsed(record, stored, {"tokens": sequence})
        tokens = tf.pad(tf.cast(features["tokens"], tf.int32), [(0, form.max_tokens)])[: form.max_tokens]
    return example | {"inputs": {"tokens": tf.ensure_shape(tokens, form.shape)}}


def image_tensors(record: tf.Tensor, form: ImagePreprocessing, stored: Stored) -> Tensors:
    example, features = _parsed(record, stored, _image_features())
    is_sized = stored.only_shape == (form.height, form.width, form.planes)
    example |= target_adapter(stored.target).tensors(features, form.shape[:2], is_sized=is_sized)
    return example | {"inputs": _image_inputs(features, form, stored)}


def _image_features() -> dict[str, Any]:
    return {
        "image": _bytes(),
        "encoding": _bytes(),
        "dtype": _bytes(),
        "mask": _bytes(b""),
        "rescale": _bytes(b""),
        **{name: _number() for name in ("height", "width", "channels")},
        **{name: _number(0) for name in ("inverted", "hounsfield")},
        **{name: tf.io.FixedLenFeature([2], tf.float32, [np.nan] * 2) for name in ("window", "padding")},
        "window_curve": tf.io.FixedLenSequenceFeature([], tf.float32, allow_missing=True),
    }


def _image_inputs(features: Tensors, form: ImagePreprocessing, stored: Stored) -> Tensors:
    is_ct = tf.logical_and(features["hounsfield"] == 1, bool(form.windows))
    pixels = _without_padding(_stored_pixels(features, stored), features)
    own_window = tf.cond(is_ct, lambda: tf.constant([0.0, 1.0]), lambda: _own_window(pixels, features))
    is_whole = ~tf.strings.regex_full_match(features["dtype"], "float.*")
    if stored.curves:
        has_curve = tf.size(features["window_curve"]) > 0
        pixels = tf.cond(has_curve, lambda: _along_curve(pixels, own_window, features["window_curve"]), lambda: pixels)
        own_window = tf.where(has_curve, [0.0, 1.0], own_window)
        is_whole &= ~has_curve

    shape = (form.height, form.width, form.planes)
    if stored.only_shape != shape:
        values = tf.image.resize(tf.ensure_shape(tf.cast(pixels, tf.float32), [None] * 3), shape[:2], "area")
        values = _with_planes(values, form.planes)
        # Rounding follows the record's own type, so its neighbours in a dataset cannot change its input.
        pixels = tf.cast(tf.where(is_whole, tf.round(values), values), pixels.dtype)

    window = tf.where(is_ct, form.ct_window, own_window)
    window = tf.where(features["inverted"] == 1, window[:, ::-1], window)  # swapping its ends inverts it
    return {"pixels": tf.ensure_shape(pixels, shape), "window": tf.ensure_shape(window, (form.channels, 2))}


def _without_padding(pixels: tf.Tensor, features: Tensors) -> tf.Tensor:
    """Padding becomes air or black, as it does in `convert --size`."""
    is_ct, padding = features["hounsfield"] == 1, features["padding"]

    def filled() -> tf.Tensor:
        values = tf.cast(pixels, tf.float32)
        outside = (values >= padding[0]) & (values <= padding[1])
        sign = tf.where(features["inverted"] == 1, -1.0, 1.0)
        black = sign * tf.reduce_min(tf.where(outside, np.inf, sign * values))
        air = 0.0 if pixels.dtype.is_unsigned else float(AIR)
        filler = tf.where(is_ct, air, tf.where(tf.math.is_finite(black), black, padding[0]))
        return tf.cast(tf.where(outside, filler, values), pixels.dtype)

    below_air = is_ct & (padding[1] <= AIR)  # the usual case, which the cheap clamp covers
    pixels = tf.cond(tf.math.is_nan(padding[0]) | below_air, lambda: pixels, filled)
    if pixels.dtype not in (tf.int16, tf.float32):
        return pixels
    return tf.cond(is_ct, lambda: tf.maximum(pixels, AIR), lambda: pixels)


def _own_window(pixels: tf.Tensor, features: Tensors) -> tf.Tensor:
    """Returns the file's window. Without one, it is 0 to 255 for 8-bit images, and else the image's own range."""

    def own_range() -> tf.Tensor:
        low, high = (tf.cast(extreme(pixels), tf.float32) for extreme in (tf.reduce_min, tf.reduce_max))
        return tf.stack([low, high])

    window = tf.cond(
        tf.math.is_nan(features["window"][0]),
        lambda: tf.cond(features["dtype"] == "uint8", lambda: tf.constant([0.0, 255.0]), own_range),
        lambda: features["window"],
    )
    # A blank image has no range to divide by.
    return tf.where(window[1] > window[0], window, window[0] + [0.0, 1.0] * tf.maximum(tf.abs(window[0]), 1.0))


def _along_curve(pixels: tf.Tensor, window: tf.Tensor, curve: tf.Tensor) -> tf.Tensor:
    last = tf.size(curve) - 1
    position = tf.clip_by_value((pixels - window[0]) / (window[1] - window[0]), 0, 1) * tf.cast(last, tf.float32)
    below = tf.cast(position, tf.int32)
    low, high = tf.gather(curve, below), tf.gather(curve, tf.minimum(below + 1, last))
    return low + (high - low) * (position - tf.floor(position))


def _with_planes(values: tf.Tensor, planes: int) -> tf.Tensor:
    """Grey is repeated to fill colour's three planes, and colour becomes luminance for a grey model."""
    present = tf.shape(values)[2]
    if planes == 1 and values.shape[2] != 1:
        return tf.cond(present == 3, lambda: tf.tensordot(values, LUMINANCE, 1), lambda: values)
    return tf.tile(values, [1, 1, planes // present])


def _stored_pixels(features: dict[str, Any], stored: Stored) -> tf.Tensor:
    """The image of a parsed record, as `Image.decode` gives it, in the type that goes to the device."""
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
