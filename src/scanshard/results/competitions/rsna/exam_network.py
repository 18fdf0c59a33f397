"""Attention pooling with the heads that the competition scores, and its use on ordered exams."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import layers, ops
from numpy.typing import NDArray
from scipy.special import expit

from scanshard.models.pooling import RECURRENT_UNITS, attention_over, in_context
from scanshard.models.text import masked_max_and_mean
from scanshard.results.competitions.rsna.rules import SCORED_LABELS, Exam
from scanshard.results.competitions.rsna.sequences import pooled, steps_of

_BATCH = 16
_LOGIT_SCALE = 4.0


def exam_network(length: int, features: int, label_logits: Sequence[float]) -> keras.Model:
    """Gives the exam labels' logits, then a correction to each step's logit. Untrained, it changes nothing."""
    slices, counts = keras.Input((length, features), name="slices"), keras.Input((length,), name="counts")
    mask, logit = ops.greater(counts, 0), ops.tanh(slices[..., :1] / _LOGIT_SCALE)
    x = layers.Dropout(0.3)(layers.LayerNormalization()(slices[..., 1:]))
    x = layers.Concatenate()([layers.Dense(RECURRENT_UNITS, activation="tanh")(x), logit * _LOGIT_SCALE])
    x = in_context(x, mask)
    attention = attention_over(layers.Dense(1)(x), mask)
    summary = [ops.sum(x * attention, axis=1), masked_max_and_mean(x, mask)[0], *masked_max_and_mean(logit, mask)]
    labels = layers.Dense(len(label_logits), kernel_initializer="zeros")(
        layers.Dropout(0.2)(layers.Concatenate()(summary))
    )
    corrections = layers.Dense(1, kernel_initializer="zeros")(x)[..., 0]
    outputs = layers.Concatenate()([layers.Rescaling(1.0, list(label_logits))(labels), corrections])
    return keras.Model([slices, counts], outputs, name="exams")


def predict_exams(network: keras.Model, features: NDArray[Any], exams: Sequence[Sequence[int]]) -> list[Exam]:
    """Probabilities for each exam, given as its rows of `features` in order."""
    length, labels = network.input_shape[0][1], len(SCORED_LABELS)
    found = []
    for start in range(0, len(exams), _BATCH):
        batch = list(exams[start : start + _BATCH])
        inputs = [pooled(features[list(rows)], length) for rows in (batch + batch[-1:] * _BATCH)[:_BATCH]]
        outputs = network.predict_on_batch([np.stack(side) for side in zip(*inputs, strict=True)]).astype(np.float64)
        for rows, output in zip(batch, outputs, strict=False):
            refined = features[list(rows), 0] + output[labels:][steps_of(len(rows), length)]
            found.append(Exam(expit(output[:labels]), expit(refined)))
    return found
