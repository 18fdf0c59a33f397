"""Random changes that leave the label true. They keep the stored type, and follow only their seed."""

from collections.abc import Callable

import tensorflow as tf

from scanshard.feeding.decoding import Example

Change = Callable[[tf.Tensor], tf.Tensor]


def augment(example: Example, seed: tf.Tensor, kind: str) -> Example:
    if "pixels" not in example["inputs"]:
        return example
    draws = tf.random.stateless_uniform([4], seed)
    if "mask" in example:
        change = _flip_and_turn(draws)  # tissue on a slide has no up or left
        example = example | {"mask": change(example["mask"])}
    elif kind in ("dicom", "rsna"):
        change = _zoom_and_shift(draws, reach=0.1, mirror=False)  # a patient's left and right differ
    else:
        change = _zoom_and_shift(draws, reach=0.15, mirror=True)
    return example | {"inputs": example["inputs"] | {"pixels": change(example["inputs"]["pixels"])}}


def _flip_and_turn(draws: tf.Tensor) -> Change:
    def change(image: tf.Tensor) -> tf.Tensor:
        mirrored = tf.cond(draws[0] < 0.5, lambda: tf.reverse(image, [1]), lambda: image)
        flipped = tf.cond(draws[1] < 0.5, lambda: tf.reverse(mirrored, [0]), lambda: mirrored)
        if image.shape[0] != image.shape[1]:
            return flipped
        return tf.cond(draws[2] < 0.5, lambda: tf.transpose(flipped, [1, 0, 2]), lambda: flipped)

    return change


def _zoom_and_shift(draws: tf.Tensor, reach: float, mirror: bool) -> Change:
    """Picks whole rows and columns, so no value is invented; past the edge it repeats the last one."""
    zoom, down, right = (reach * (2 * draws[number] - 1) for number in range(3))

    def picks(length: int, shift: tf.Tensor) -> tf.Tensor:
        middle = (length - 1) / 2
        positions = (tf.range(length, dtype=tf.float32) - middle) * (1 + zoom) + middle + shift * length
        return tf.clip_by_value(tf.cast(tf.round(positions), tf.int32), 0, length - 1)

    def change(image: tf.Tensor) -> tf.Tensor:
        columns = picks(image.shape[1], right)
        if mirror:
            columns = tf.where(draws[3] < 0.5, columns[::-1], columns)
        moved = tf.gather(tf.gather(image, picks(image.shape[0], down)), columns, axis=1)
        return tf.ensure_shape(moved, image.shape)

    return change
