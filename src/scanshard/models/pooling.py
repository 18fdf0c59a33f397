"""Networks on embeddings: a plain head for one record, and attention over all the records of a unit."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import keras
import numpy as np
from keras import layers, ops
from numpy.typing import NDArray

from scanshard.models import Features
from scanshard.models.text import masked_max_and_mean

ATTENTION = "attention"  # the layer whose output says how much each record counts
_RECURRENT_UNITS = 64

_HIDDEN, _GATE = 128, 64
_LOGIT_SCALE = 4.0
_SAMPLE = 20_000  # rows that are enough to find a mean and a spread
_LENGTH = 8.0  # of a usual vector once it is scaled, so that one learning rate suits encoders of any width


@dataclass(frozen=True)
class Centring:
    """Subtracts the mean of the embeddings, and scales them to a standard length."""

    factor: float
    offset: NDArray[np.float32]

    @classmethod
    def of(cls, embeddings: NDArray[Any], rows: NDArray[np.int64]) -> Self:
        sample = embeddings[rows[:: -(-len(rows) // _SAMPLE)]]
        factor = _LENGTH / (float(np.sqrt(sample.var(axis=0, dtype=np.float64).sum())) or 1.0)
        return cls(factor, (-factor * sample.mean(axis=0, dtype=np.float64)).astype(np.float32))

    def __call__(self, x: Any) -> Any:
        return layers.Rescaling(self.factor, self.offset.tolist())(x)

    def folded_into(self, kernel: NDArray[Any], bias: NDArray[Any]) -> list[NDArray[Any]]:
        """Folds the centring into a dense layer's weights, so that the layer can take uncentred embeddings."""
        return [kernel * self.factor, bias + self.offset @ kernel]

    def taken_out_of(self, kernel: NDArray[Any], bias: NDArray[Any]) -> list[NDArray[Any]]:
        """The way back."""
        return [kernel / self.factor, bias - self.offset @ kernel / self.factor]


def of_one_record(centring: Centring, dropout: float) -> Features:
    embedding = keras.Input((len(centring.offset),))
    return Features("head", embedding, pooled=layers.Dropout(dropout)(centring(embedding)))


def of_each_record(centring: Centring, ordered: bool, dropout: float) -> Features:
    """Gives a vector for each record of a unit. If they are `ordered`, it also depends on the other records."""
    embeddings = keras.Input((None, len(centring.offset)), name="embeddings")
    is_record = keras.Input((None,), dtype="bool", name="is_record")  # False for padding
    x = layers.Dense(_HIDDEN, activation="relu")(layers.Dropout(dropout)(centring(embeddings)))
    x = layers.Concatenate()([x, _in_context(x, is_record)]) if ordered else x
    return Features("pooling", {"embeddings": embeddings, "is_record": is_record}, pooled=x)


def pooled_by_attention(features: Features, logits: Any) -> keras.Model:
    """Averages the records' own `logits`, with a gated attention for each output. It starts out even."""
    gates = [layers.Dense(_GATE, activation=name)(features.pooled) for name in ("tanh", "sigmoid")]
    scores = layers.Dense(logits.shape[-1], kernel_initializer="zeros")(gates[0] * gates[1])
    answer = ops.sum(_attention_over(scores, features.inputs["is_record"]) * logits, axis=1)
    return keras.Model(features.inputs, answer, name=features.name)


def _in_context(x: Any, is_record: Any) -> Any:
    """Reads ordered records in both directions."""
    return layers.Bidirectional(layers.GRU(_RECURRENT_UNITS, return_sequences=True, use_cudnn=False))(x, mask=is_record)


def _attention_over(scores: Any, is_record: Any) -> Any:
    """Weights that add up to 1 over a unit's records, and leave out its padding."""
    return layers.Activation("linear", name=ATTENTION)(
        ops.softmax(ops.where(ops.expand_dims(is_record, -1), scores, -1e9), axis=1)
    )


def exam_network(
    length: int, features: int, label_logits: Sequence[float], dropout: float | None = None
) -> keras.Model:
    """RSNA's head: the exam labels' logits, then a correction to each step's logit. Untrained, it changes nothing."""
    slices, counts = keras.Input((length, features), name="slices"), keras.Input((length,), name="counts")
    mask, logit = ops.greater(counts, 0), ops.tanh(slices[..., :1] / _LOGIT_SCALE)
    x = layers.Dropout(0.3 if dropout is None else dropout)(layers.LayerNormalization()(slices[..., 1:]))
    x = layers.Concatenate()([layers.Dense(_RECURRENT_UNITS, activation="tanh")(x), logit * _LOGIT_SCALE])
    x = _in_context(x, mask)
    attention = _attention_over(layers.Dense(1)(x), mask)
    summary = [ops.sum(x * attention, axis=1), masked_max_and_mean(x, mask)[0], *masked_max_and_mean(logit, mask)]
    labels = layers.Dense(len(label_logits), kernel_initializer="zeros")(
        layers.Dropout(0.2)(layers.Concatenate()(summary))
    )
    corrections = layers.Dense(1, kernel_initializer="zeros")(x)[..., 0]
    outputs = layers.Concatenate()([layers.Rescaling(1.0, list(label_logits))(labels), corrections])
    return keras.Model([slices, counts], outputs, name="exams")
