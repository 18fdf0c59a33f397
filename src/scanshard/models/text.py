"""Text encoders. Token 0 is padding, and changes no result."""

from typing import Any

import keras
from keras import layers, ops

from scanshard.models import FeatureName, Features, ModelSpec


def bilstm(spec: ModelSpec, feature: FeatureName) -> Features:
    """The reference network for toxic comments: two bidirectional LSTMs and two residual layers."""
    return _network(spec, "bilstm", embedding=512, lstms=(256, 256), residuals=2)


def bilstm_small(spec: ModelSpec, feature: FeatureName) -> Features:
    return _network(spec, "bilstm_small", embedding=64, lstms=(32,), residuals=0)


def _network(spec: ModelSpec, name: str, embedding: int, lstms: tuple[int, ...], residuals: int) -> Features:
    tokens = keras.Input(spec.input_shape, dtype="int32", name="tokens")
    mask = ops.not_equal(tokens, 0)
    x = layers.SpatialDropout1D(spec.dropout_or(0.3))(layers.Embedding(spec.vocabulary, embedding)(tokens))
    for units in lstms:
        x = layers.Bidirectional(layers.LSTM(units, return_sequences=True, use_cudnn=False))(x, mask=mask)
    x = layers.Concatenate()(masked_max_and_mean(x, mask))
    for _ in range(residuals):
        x = layers.Add()([x, layers.Dense(x.shape[-1], activation="relu")(x)])
    return Features(name, tokens, pooled=x, head_initializer="glorot_uniform")


def masked_max_and_mean(states: Any, mask: Any) -> list[Any]:
    """Returns the maximum and the mean over the unmasked steps. The states must lie between -1 and 1."""
    present = ops.expand_dims(ops.cast(mask, "float32"), -1)
    states = ops.cast(states, "float32")
    return [
        ops.max((states + 1) * present, axis=1) - 1,
        ops.sum(states * present, axis=1) / ops.maximum(ops.sum(present, axis=1), 1.0),
    ]
