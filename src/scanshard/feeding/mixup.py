"""Mixup: each image is blended with another of its batch, and is scored against both labels."""

from typing import Any

import tensorflow as tf

from scanshard.feeding.presentation import present


def mixed(examples: tf.data.Dataset, alpha: float, per_step: int, first: int, seed: int) -> tf.data.Dataset:
    """Each new target is one flat vector: the image's share of the blend, its own target, and its partner's.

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
