"""The networks of `convnets.py` as ONNX graphs, read from their Keras files.

They are so small that starting TensorFlow would take longer than running them on thousands of images.
"""

import io
import json
import re
import zipfile
from collections import Counter
from collections.abc import Sequence
from typing import Any

import h5py
import numpy as np

from scanshard.models.graph import Graph, Tensor

_WEIGHTS = "model.weights.h5"
_WORD_START = re.compile("(?<=[a-z])(?=[A-Z])")


def network_graph(content: bytes) -> tuple[Graph, Tensor]:
    """Returns the graph and its logits. Inside it, an image's channels come first."""
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        (image, *layers), stored = json.loads(archive.read("config.json"))["config"]["layers"], archive.read(_WEIGHTS)
    graph, counts = Graph(), Counter[str]()
    tensors = {image["name"]: graph.node("Transpose", graph.input("input"), perm=[0, 3, 1, 2])}
    with h5py.File(io.BytesIO(stored)) as file:
        for layer in layers:
            kind, (given,) = layer["class_name"], layer["inbound_nodes"][0]["args"]
            inputs = [each["config"] for each in (given if isinstance(given, list) else [given])]
            # Keras files a layer's weights under its class, and counts the layers of each.
            place = f"layers/{_WORD_START.sub('_', kind).lower()}{f'_{counts[kind]}' if counts[kind] else ''}/vars"
            counts[kind] += 1
            weights, shape = [own[()] for own in file.get(place, {}).values()], inputs[0]["shape"][1:]
            own = [tensors[each["keras_history"][0]] for each in inputs]
            x = tensors[layer["name"]] = _layer(graph, kind, layer["config"], own, shape, weights)
    return graph, graph.node("Transpose", x, perm=[0, 2, 3, 1]) if shape[1:] else x


def _layer(
    graph: Graph, kind: str, config: dict[str, Any], inputs: Sequence[Tensor], shape: Sequence[int], weights: list[Any]
) -> Tensor:
    """It knows each layer only with the settings that those networks give it. `shape` is that of its input."""
    x, node = inputs[0], graph.node
    match kind:
        case "Rescaling":
            return x * config["scale"] + config["offset"]
        case "Conv2D" | "Dense" if shape[1:]:
            kernel, strides = np.array(weights[0], ndmin=4).transpose(3, 2, 0, 1), config.get("strides", [1, 1])
            return node("Conv", x, kernel, *weights[1:], strides=strides, auto_pad="SAME_UPPER")
        case "Dense":
            return node("Gemm", x, *weights)
        case "GroupNormalization":
            flat, ones = node("Reshape", x, [0, config["groups"], -1]), np.ones(config["groups"], np.float32)
            flat = node("InstanceNormalization", flat, ones, 0 * ones, epsilon=config["epsilon"])
            x = node("Reshape", flat, [0, shape[2], *shape[:2]])
            return x * weights[0][:, None, None] + weights[1][:, None, None]
        case "ReLU":
            return node("Relu", x)
        case "LeakyReLU":
            return node("LeakyRelu", x, alpha=config["negative_slope"])
        case "Dropout":
            return x
        case "Concatenate":
            return node("Concat", *inputs, axis=1)
        case "Flatten":
            return node("Flatten", node("Transpose", x, perm=[0, 2, 3, 1]))
        case "GlobalAveragePooling2D" | "GlobalMaxPooling2D":
            return node("Flatten", node(kind.removesuffix("ing2D"), x))
        case "MaxPooling2D":
            return node("MaxPool", x, kernel_shape=config["pool_size"], strides=config["strides"])
        case "UpSampling2D":
            scales = np.array([1, 1, *config["size"]], np.float32)
            return node("Resize", x, None, scales, coordinate_transformation_mode="asymmetric", nearest_mode="floor")
        case "ZeroPadding2D" | "Cropping2D":
            margins = np.transpose(config["padding"] if "padding" in config else np.negative(config["cropping"]))
            return node("Pad", x, np.pad(margins, [(0, 0), (2, 0)]).ravel()) if margins.any() else x
    raise LookupError(f"{kind} is no layer of the small networks")
