"""Writes a Keras network as ONNX."""

import logging
import os
import warnings
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import onnx
import tensorflow as tf
import tf2onnx
from keras.src.export.tf2onnx_lib import patch_tf2onnx

from scanshard.support.errors import ScanshardError, one_line
from scanshard.support.host import on_leaving
from scanshard.support.messages import is_verbose
from scanshard.tasks.base import Task
from scanshard.training.networks import Plain

_OPSET = 18
_BYTES_INSIDE = 2**24  # more weights lie beside the graph, from where they load in half the memory
_MOST_BYTES = 2**31 - 2**26  # of weights that tf2onnx can keep in its graph, since protobuf stops at 2 GiB


def write_onnx(network: keras.Model, task: Task | None, path: str, weights_name: str, source: str) -> None:
    """The graph takes a batch of any size. It gives the network's outputs, and the `output` that a `task` decodes.

    Large weights go beside the file, as `weights_name`. `source` names the network in a message.
    """
    names = ["input"] if len(network.inputs) == 1 else [each.name for each in network.inputs]
    specs = [tf.TensorSpec(each.shape, each.dtype, name) for each, name in zip(network.inputs, names, strict=True)]

    def outputs(*inputs: Any) -> dict[str, Any]:
        found = Plain(network).named_outputs(
            keras.tree.pack_sequence_as(network.input, inputs) if inputs[1:] else inputs[0]
        )
        return found | ({"output": task.decode(found)} if task else {})

    size = 4 * network.count_params()
    try:
        graph, weights = _converted(outputs, specs, size > _MOST_BYTES)
    except Exception as error:
        raise ScanshardError(
            f"{source} cannot be written as ONNX ({one_line(error)}). Build it from layers that tf2onnx knows."
        ) from error
    if unknown := sorted({node.op_type for node in graph.graph.node if not onnx.defs.has(node.op_type)}):
        raise ScanshardError(f"{source} uses {', '.join(unknown)}, which ONNX lacks. Build it from other layers.")
    for tensor in onnx.external_data_helper._get_all_tensors(graph):
        if onnx.external_data_helper.uses_external_data(tensor):
            tensor.raw_data = weights[tensor.external_data[0].value]
            tensor.ClearField("external_data")
            tensor.ClearField("data_location")
    os.makedirs(os.path.dirname(path), exist_ok=True)
    onnx.save(graph, path, save_as_external_data=size > min(_BYTES_INSIDE, _MOST_BYTES), location=weights_name)


def _converted(function: Callable[..., Any], specs: list[Any], is_large: bool) -> tuple[Any, dict[str, bytes]]:
    """Returns the graph, and apart from it the weights of a large one."""
    logger = logging.getLogger("tf2onnx")
    on_leaving(logger.setLevel, logger.level)
    logger.setLevel(logging.INFO if is_verbose() else logging.CRITICAL)
    with warnings.catch_warnings(action="ignore"):
        patch_tf2onnx()  # for NumPy 2
    traced, handlers = tf.function(function, autograph=False), {"Erfc": (_erfc, ())}
    graph, apart = tf2onnx.convert.from_function(
        traced, specs, _OPSET, custom_op_handlers=handlers, large_model=is_large
    )
    # A layer's constant tensors, such as a normalisation's mean, come out as further inputs.
    captured = {inner.name: value for value, inner in traced.get_concrete_function(*specs).graph.captures}
    for extra in [each for each in graph.graph.input if each.name in captured]:
        graph.graph.initializer.append(onnx.numpy_helper.from_array(captured[extra.name].numpy(), extra.name))
        graph.graph.input.remove(extra)
    return graph, apart.name_to_tensor_data if apart else {}


def _erfc(graph: Any, node: Any, name: str, args: Any) -> None:
    """TensorFlow's GELU uses the complement of the error function, and ONNX has only that function itself."""
    one = graph.make_const(tf2onnx.utils.make_name("one"), np.array(1, np.float32))
    erf = graph.make_node("Erf", node.input)
    node.type = "Sub"
    graph.replace_inputs(node, [one.output[0], erf.output[0]])
