"""Decodes a serialised record into tensors of a fixed shape.

This part of preprocessing runs on the host, in `tf.data`. The rest runs on the device, and is in `presentation`.
"""

from typing import Any

import numpy as np
import tensorflow as tf

from scanshard.feeding.preprocessing import LUMINANCE, ImagePreprocessing, Preprocessing, Stored, TextPreprocessing
from scanshard.feeding.stored_pixels import stored_pixels
from scanshard.feeding.texts import tokenised_again
from scanshard.fields.classes import UNLABELLED
from scanshard.formats.hounsfield import AIR

Example = dict[str, Any]  # `id`, `label`, `inputs` (what reaches the device), and `mask` if there is one

_TOKEN_FEATURES = {"tokens": tf.io.FixedLenSequenceFeature([], tf.int64, allow_missing=True)}


def _number(default: int | None = None) -> Any:
    return tf.io.FixedLenFeature([], tf.int64, default)


def _bytes(default: bytes | None = None) -> Any:
    return tf.io.FixedLenFeature([], tf.string, default)


def class_of(element: tf.Tensor | Example, stored: Stored) -> tf.Tensor:
    """Returns the class of a record or an example. For a mask, that is 1 if it holds any structure, else 0."""
    shape = stored.target.label_shape if stored.target else ()
    label = (element if isinstance(element, dict) else tf.io.parse_single_example(element, {"label": _label(shape)}))[
        "label"
    ]
    return tf.cast(tf.reduce_max(label[1:]), tf.int32) if shape else label


def decode(record: tf.Tensor, preprocessing: Preprocessing, stored: Stored) -> Example:
    """Training, validation, prediction and `load` all read through this."""
    common = {"id": _bytes()} | ({} if stored.target is None else {"label": _label(stored.target.label_shape)})
    if isinstance(preprocessing, TextPreprocessing) and stored.tokenizer:
        features = tf.io.parse_single_example(record, common | {"text": _bytes()})
        example = {"inputs": {"tokens": tokenised_again(features["text"], preprocessing, stored.tokenizer)}}
    elif isinstance(preprocessing, TextPreprocessing):
        features = tf.io.parse_single_example(record, common | _TOKEN_FEATURES)
        example = {"inputs": {"tokens": _tokens(features, preprocessing.max_tokens)}}
    else:
        assert isinstance(preprocessing, ImagePreprocessing)  # volumes are read in NumPy
        features = tf.io.parse_single_example(record, common | _image_features())
        example = {"inputs": _image_inputs(features, preprocessing, stored)}
        example |= {"mask": _mask(features, preprocessing, stored)} if stored.masks else {}
    found = {name: features[name] for name in common}
    return example | {name: tf.cast(each, tf.int32) if each.dtype == tf.int64 else each for name, each in found.items()}


def _label(shape: tuple[int, ...]) -> Any:
    return tf.io.FixedLenFeature(shape, tf.float32, np.full(shape, np.nan)) if shape else _number(UNLABELLED)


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


def _tokens(features: Example, length: int) -> tf.Tensor:
    padded = tf.concat([tf.cast(features["tokens"], tf.int32), tf.zeros([length], tf.int32)], 0)[:length]
    return tf.ensure_shape(padded, [length])


def _image_inputs(features: Example, target: ImagePreprocessing, stored: Stored) -> Example:
    is_ct = tf.logical_and(features["hounsfield"] == 1, bool(target.windows))
    pixels = _without_padding(stored_pixels(features, stored), features)
    own_window = tf.cond(is_ct, lambda: tf.constant([0.0, 1.0]), lambda: _own_window(pixels, features))
    is_whole = ~tf.strings.regex_full_match(features["dtype"], "float.*")
    if stored.curves:
        has_curve = tf.size(features["window_curve"]) > 0
        pixels = tf.cond(has_curve, lambda: _along_curve(pixels, own_window, features["window_curve"]), lambda: pixels)
        own_window = tf.where(has_curve, [0.0, 1.0], own_window)
        is_whole &= ~has_curve

    shape = (target.height, target.width, target.planes)
    if not stored.are_all(shape):
        values = _with_planes(_resized(tf.cast(pixels, tf.float32), target), target.planes)
        # Rounding follows the record's own type, so its neighbours in a dataset cannot change its input.
        pixels = tf.cast(tf.where(is_whole, tf.round(values), values), pixels.dtype)

    window = tf.where(is_ct, target.ct_window, own_window)
    window = tf.where(features["inverted"] == 1, window[:, ::-1], window)  # swapping its ends inverts it
    return {"pixels": tf.ensure_shape(pixels, shape), "window": tf.ensure_shape(window, (target.channels, 2))}


def _without_padding(pixels: tf.Tensor, features: Example) -> tf.Tensor:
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


def _own_window(pixels: tf.Tensor, features: Example) -> tf.Tensor:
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


def _resized(values: tf.Tensor, target: ImagePreprocessing) -> tf.Tensor:
    return tf.image.resize(tf.ensure_shape(values, [None] * 3), (target.height, target.width), "area")


def _with_planes(values: tf.Tensor, planes: int) -> tf.Tensor:
    """Grey is repeated to fill colour's three planes, and colour becomes luminance for a grey model."""
    present = tf.shape(values)[2]
    if planes == 1 and values.shape[2] != 1:
        return tf.cond(present == 3, lambda: tf.tensordot(values, LUMINANCE, 1), lambda: values)
    return tf.tile(values, [1, 1, planes // present])


def _mask(features: Example, target: ImagePreprocessing, stored: Stored) -> tf.Tensor:
    shape = [features["height"], features["width"], 1]
    mask = tf.cond(
        features["mask"] == b"",
        lambda: tf.zeros(shape, tf.uint8),
        lambda: tf.reshape(tf.io.decode_raw(features["mask"], tf.uint8), shape),
    )
    is_sized = stored.are_all((target.height, target.width, target.planes))
    if not is_sized and stored.label_maps:
        for axis, side in enumerate(target.shape[:2]):  # the label under each new pixel's centre
            mask = tf.gather(mask, (2 * tf.range(side, dtype=tf.int64) + 1) * shape[axis] // (2 * side), axis=axis)
    elif not is_sized:
        mask = tf.cast(_resized(mask, target) >= 0.5, tf.uint8)
    return tf.ensure_shape(mask, (target.height, target.width, 1))
