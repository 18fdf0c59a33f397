"""Builds ONNX graphs, with which a CPU runs Scanshard's own networks without starting TensorFlow."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

_OPSET, _IR_VERSION = 23, 11
_BYTES_INSIDE = 1024  # a smaller array may be a shape, which has to be in the graph itself


@dataclass(frozen=True)
class Tensor:
    """A value in a graph."""

    graph: "Graph"
    name: str

    def __add__(self, other: Any) -> "Tensor":
        return self.graph.node("Add", self, _in_float32(other))

    def __mul__(self, other: Any) -> "Tensor":
        return self.graph.node("Mul", self, _in_float32(other))


def _in_float32(value: Any) -> Any:
    return value if isinstance(value, Tensor) else np.asarray(value, np.float32)


class Graph:
    """The weights stay apart in `arrays`, since they may be too large for a protobuf."""

    def __init__(self) -> None:
        self.arrays: dict[str, NDArray[Any]] = {}
        self._inputs, self._outputs, self._nodes, self._constants = (list[Any]() for _ in range(4))

    def input(self, name: str, dtype: str = "float32") -> Tensor:
        self._inputs.append(helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), None))
        return Tensor(self, name)

    def give(self, outputs: Mapping[str, Tensor]) -> None:
        for name, tensor in outputs.items():
            self._nodes.append(helper.make_node("Identity", [tensor.name], [name]))
            self._outputs.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, None))

    def node(self, operation: str, *inputs: Any, **attributes: Any) -> Tensor:
        """An input is a tensor, an array, or None where it is left out."""
        names = [each.name if isinstance(each, Tensor) else self._constant(each) for each in inputs]
        self._nodes.append(helper.make_node(operation, names, [name := f"node{len(self._nodes)}"], **attributes))
        return Tensor(self, name)

    def sigmoid(self, x: Tensor) -> Tensor:
        return self.node("Sigmoid", x)

    def softmax(self, x: Tensor) -> Tensor:
        return self.node("Softmax", x)

    def serialised(self) -> bytes:
        graph = helper.make_graph(self._nodes, "network", self._inputs, self._outputs, self._constants)
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", _OPSET)], ir_version=_IR_VERSION)
        return bytes(model.SerializeToString())

    def _constant(self, given: Any) -> str:
        if given is None:
            return ""
        name, values = f"constant{len(self._constants)}", np.asarray(given, order="C")
        if values.nbytes < _BYTES_INSIDE:
            self._constants.append(numpy_helper.from_array(values, name))
            return name
        tensor = TensorProto(name=name, dims=values.shape, data_type=TensorProto.FLOAT, data_location="EXTERNAL")
        tensor.external_data.add(key="location", value=name)
        self._constants.append(tensor)
        self.arrays[name] = values
        return name
