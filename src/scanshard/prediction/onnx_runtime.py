"""The `Runtime` of packages, small networks and pretrained transformers on a CPU. It needs no TensorFlow or Keras."""

import os
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from scanshard.feeding.arrays import presented
from scanshard.models.running import Arrays, Forward
from scanshard.prediction.ensemble import Member
from scanshard.prediction.package import GRAPH
from scanshard.support import storage
from scanshard.support.errors import ScanshardError, one_line
from scanshard.support.threads import usable_cores
from scanshard.tasks.base import LOGITS
from scanshard.training.card import NETWORK, Embed
from scanshard.training.embeddings import COLUMN
from scanshard.training.encoders import Embedder

if TYPE_CHECKING:
    from scanshard.models.graph import Graph

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # or importing it starts to report to its maker over the network

import onnxruntime

_ONLY_FATAL = 4  # every other error is raised
_PROVIDERS = ["CPUExecutionProvider"]


class OnnxRuntime:
    """With `flips`, a model averages over its image's flips. Each call to a model uses so many `threads`."""

    host, hosts, precision, backend, pads = 0, 1, "float32", "onnx", False

    def __init__(self, batch_size: int | None = None, *, flips: bool = False, threads: int | None = None) -> None:
        self._batch_size, self._flips, self._threads = batch_size, flips, threads or usable_cores()

    def wait_for_hosts(self) -> None:
        pass

    def batch_size(self, for_each_replica: int) -> int:
        return self._batch_size or for_each_replica

    def predictor(self, member: Member, embed: Embed) -> Forward:
        graph, flips = self._opened(member, ""), member.schema.input.flipped_axes if self._flips else []

        def forward(batch: Arrays) -> Arrays:
            found = graph.run(seen := presented(batch), ["output", *(["embedding"] if embed else [])])
            output = member.task.with_flips(
                found["output"], lambda flipped: graph.run(flipped, ["output"])["output"], seen, flips, np
            )
            return found | {"output": output}

        return forward

    def embedder(self, embedder: Embedder) -> Forward:
        """Each core runs calls of its own, which is a third quicker than sharing every operation."""
        assert embedder.graph
        graph = _Graph.of(built := embedder.graph(), 1)

        def forward(batch: Arrays) -> Arrays:
            with ThreadPoolExecutor(self._threads) as pool:
                found = pool.map(lambda inputs: graph.run(inputs, [COLUMN])[COLUMN], built.calls(presented(batch)))
                return {COLUMN: np.concatenate(list(found))}

        return forward

    def logits(self, member: Member) -> Forward:
        graph = self._opened(member, "")
        return lambda batch: graph.run(presented(batch), [LOGITS])

    def second_stage(self, member: Member) -> Forward:
        graph = self._opened(member, f"{member.stage}/")
        return lambda batch: graph.run(batch["seen"], graph.outputs)

    def _opened(self, member: Member, inside: str) -> "_Graph":
        if not member.packaged:
            return _Graph.of(_translated(member), self._threads)
        folder = member.folder
        with ExitStack() as stack:
            if storage.is_remote(folder):
                folder = stack.enter_context(tempfile.TemporaryDirectory())
                for name in (name for name in member.packaged or () if name.startswith(inside + GRAPH)):
                    storage.write_bytes(storage.join(folder, name), storage.read_bytes(f"{member.folder}/{name}"))
            try:
                path = storage.join(folder, inside + GRAPH)
                return _Graph(onnxruntime.InferenceSession(path, _settings(self._threads), _PROVIDERS))
            except Exception as error:  # its errors share no other base
                raise ScanshardError(
                    f"onnxruntime cannot open {member.folder}/{inside}{GRAPH} ({one_line(error)}). "
                    "Upgrade onnxruntime, or run `scanshard package` again."
                ) from error


def _translated(member: Member) -> "Graph":
    from scanshard.models.convnet_graphs import network_graph

    member.require_intact()
    graph, logits = network_graph(storage.read_bytes(storage.join(member.folder, NETWORK)))
    graph.give({LOGITS: logits, "output": member.task.activate(logits, graph)})
    return graph


def _settings(threads: int) -> Any:
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads, settings.log_severity_level = threads, _ONLY_FATAL
    # A thread that spins while it waits would take its core from the reading of the next batch.
    settings.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return settings


class _Graph:
    def __init__(self, session: Any) -> None:
        self._session, self._inputs = session, [each.name for each in session.get_inputs()]
        self.outputs = [each.name for each in session.get_outputs()]

    @classmethod
    def of(cls, graph: "Graph", threads: int) -> Self:
        """The session copies the graph's weights, which the graph then forgets."""
        settings, arrays, graph.arrays = _settings(threads), graph.arrays, {}
        values = list(map(onnxruntime.OrtValue.ortvalue_from_numpy, arrays.values()))
        if arrays:
            settings.add_external_initializers(list(arrays), values)
        return cls(onnxruntime.InferenceSession(graph.serialised(), settings, _PROVIDERS))

    def run(self, inputs: Arrays, wanted: Sequence[str]) -> dict[str, Any]:
        """Several inputs are given by name or in order."""
        if not isinstance(inputs, dict):
            inputs = dict(zip(self._inputs, inputs if isinstance(inputs, list) else [inputs], strict=True))
        return dict(zip(wanted, self._session.run(wanted, inputs), strict=True))
