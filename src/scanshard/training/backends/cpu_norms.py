"""Group normalisation for TensorFlow on a CPU, where Keras's takes as long as a small network's convolutions.

Keras averages over a short last axis, which the CPU's kernels cannot vectorise. These are the same sums over long rows.
"""

import math
from functools import partial
from typing import Any

import keras
from keras import ops

_LEAST_VALUES = 2**17  # of an example; for fewer, tracing the further operations costs more than they save


def quicken_norms(network: keras.Model) -> None:
    """The layers are saved as they were."""
    for layer in network._flatten_layers():
        if type(layer) is keras.layers.GroupNormalization and layer.axis == -1 and layer.scale and layer.center:
            layer.call = partial(_normalised, layer)


def _normalised(layer: keras.layers.GroupNormalization, x: Any, **more: Any) -> Any:
    shape, is_masked = tuple(x.shape[1:]), any(each is not None for each in more.values())
    if is_masked or len(shape) < 2 or None in shape or math.prod(shape) < _LEAST_VALUES:
        return type(layer).call(layer, x, **more)
    width, each = shape[-2], shape[-1] // layer.groups
    rows = ops.reshape(x, (-1, math.prod(shape[:-2]), width * shape[-1]))

    def mean_for_each_channel(values: Any) -> Any:
        columns = ops.reshape(ops.mean(values, 1), (-1, width, layer.groups, each))
        return ops.reshape(ops.tile(ops.mean(columns, (1, 3))[..., None], (1, 1, each)), (-1, 1, shape[-1]))

    def along_row(channels: Any) -> Any:
        return ops.tile(channels, (1, 1, width))

    mean = mean_for_each_channel(rows)
    variance = mean_for_each_channel(ops.square(rows - along_row(ops.stop_gradient(mean))))
    factor = ops.rsqrt(variance + layer.epsilon) * layer.gamma
    return ops.reshape(rows * along_row(factor) + along_row(layer.beta - mean * factor), (-1, *shape))
