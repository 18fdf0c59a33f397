"""Random changes to an image that leave its label true. They keep the pixels' type, and depend only on a seed."""

from collections.abc import Callable
from dataclasses import dataclass

import tensorflow as tf

from scanshard.feeding.decoding import Tensors
from scanshard.feeding.stains import restained
from scanshard.fields.base import Move, Target
from scanshard.fields.image import Flips, SlideForm

Change = Callable[[tf.Tensor], tf.Tensor]

_REACH = {"none": 0.1, "mirror": 0.15}  # of a side; scans are framed more alike than photos


@dataclass(frozen=True)
class Variation:
    """The changes to an image that leave its label true."""

    flips: Flips
    target: Target
    moves: bool = True  # whether it may be zoomed and shifted
    slide: SlideForm | None = None  # if its stain may vary


def augment(example: Tensors, seed: tf.Tensor, variation: Variation) -> Tensors:
    draws = tf.random.stateless_uniform([4], seed)
    if variation.flips == "any":
        change = _flip_and_turn(draws)
    else:
        reach = _REACH[variation.flips] if variation.moves else 0.0
        change = _zoom_and_shift(draws, reach, mirror=variation.flips == "mirror")
    target = variation.target
    example = example | {target.feature: target.moved(example[target.feature], Move(change))}
    pixels = change(example["inputs"]["pixels"])
    if variation.slide:
        pixels = restained(pixels, example["inputs"]["window"][0, 1], variation.slide, seed + 1)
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
