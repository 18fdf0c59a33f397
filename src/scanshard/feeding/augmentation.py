"""Random changes to images in `tf.data`: moves, stains and mixup. Each depends only on a seed."""

from collections.abc import Callable
from typing import Any, cast

import numpy as np
import tensorflow as tf

from scanshard.feeding.arrays import present
from scanshard.feeding.decoding import Tensors
from scanshard.fields.base import Move
from scanshard.fields.image import Image, SlideForm
from scanshard.fields.schema import Schema

Change = Callable[[tf.Tensor], tf.Tensor]

_REACH = {"none": 0.1, "mirror": 0.15}  # of a side; scans are framed more alike than photos
# The optical density of haematoxylin, eosin and DAB in red, green and blue (Ruifrok and Johnston, 2001).
_STAINS = np.array([[0.65, 0.70, 0.29], [0.07, 0.99, 0.11], [0.27, 0.57, 0.78]], np.float32)
_DENSITY, _EACH_STAIN, _EACH_CHANNEL = 0.4, 0.2, 0.05  # logarithms of the most that each is multiplied by
_TINT = 0.04  # optical density that the glass gains or loses
_EXPOSURE = 0.4


def augment(example: Tensors, seed: tf.Tensor, schema: Schema, moves: bool = True) -> Tensors:
    """Changes an image in ways that leave its label true, and keeps its type. With `moves` it is zoomed and shifted."""
    field, target, draws = cast(Image, schema.input), schema.target, tf.random.stateless_uniform([4], seed)
    if field.flips == "any":
        change = _flip_and_turn(draws)
    else:
        change = _zoom_and_shift(draws, _REACH[field.flips] if moves else 0.0, mirror=field.flips == "mirror")
    example = example | {target.feature: target.moved(example[target.feature], Move(change))}
    pixels = change(example["inputs"]["pixels"])
    if field.slide:
        pixels = restained(pixels, example["inputs"]["window"][0, 1], field.slide, seed + 1)
    return example | {"inputs": example["inputs"] | {"pixels": pixels}}


def _flip_and_turn(draws: tf.Tensor) -> Change:
    def change(image: tf.Tensor) -> tf.Tensor:
        mirrored = tf.cond(draws[0] < 0.5, lambda: tf.reverse(image, [1]), lambda: image)
        flipped = tf.cond(draws[1] < 0.5, lambda: tf.reverse(mirrored, [0]), lambda: mirrored)
        if image.shape[0] != image.shape[1]:
            return flipped
        return tf.cond(draws[2] < 0.5, lambda: tf.transpose(flipped, [1, 0, 2]), lambda: flipped)

    return change


def _zoom_and_shift(draws: tf.Tensor, reach: float, mirror: bool) -> Change:
    """Zooms and shifts by picking whole rows and columns, so no value is invented. The edge is repeated."""
    zoom, down, right = (reach * (2 * draws[number] - 1) for number in range(3))

    def sources(length: int, shift: tf.Tensor) -> tf.Tensor:
        middle = (length - 1) / 2
        positions = (tf.range(length, dtype=tf.float32) - middle) * (1 + zoom) + middle + shift * length
        return tf.clip_by_value(tf.cast(tf.round(positions), tf.int32), 0, length - 1)

    def change(image: tf.Tensor) -> tf.Tensor:
        columns = sources(image.shape[1], right)
        if mirror:
            columns = tf.where(draws[3] < 0.5, columns[::-1], columns)
        moved = tf.gather(tf.gather(image, sources(image.shape[0], down)), columns, axis=1)
        return tf.ensure_shape(moved, image.shape)

    return change


def restained(pixels: tf.Tensor, white: tf.Tensor, form: SlideForm, seed: tf.Tensor) -> tf.Tensor:
    """Varies a stain as laboratories do. It scales the optical density, or a fluorescence image's values."""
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


def mixed(examples: tf.data.Dataset, alpha: float, per_step: int, first: int, seed: int) -> tf.data.Dataset:
    """Mixup: each image is blended with another of its batch, and is scored against both labels.

    Each new target is one flat vector: the image's share of the blend, its own target, and its partner's.
    A step's examples are paired before they are dealt to the replicas, so their count changes nothing.
    """

    def blend(step: tf.Tensor, batch: Any) -> tuple[dict[str, tf.Tensor], tf.Tensor]:
        images, targets = present(batch[0], tf), tf.reshape(tf.cast(batch[1], tf.float32), (per_step, -1))
        draws = tf.random.stateless_gamma((2, per_step), tf.stack([-1 - tf.constant(seed, tf.int64), step]), alpha)
        shares = tf.reduce_max(draws, 0) / tf.reduce_sum(draws, 0)  # the larger part of a draw from Beta
        weights = shares[:, None, None, None]
        blended = weights * images + (1 - weights) * tf.roll(images, 1, 0)
        return {"seen": blended}, tf.concat([shares[:, None], targets, tf.roll(targets, 1, 0)], 1)

    return examples.batch(per_step, drop_remainder=True).enumerate(first // per_step).map(blend).unbatch()
