"""Chooses a model's `Runtime`. That of Keras imports TensorFlow only when something needs it."""

from collections.abc import Callable, Sequence
from importlib.util import find_spec
from typing import TYPE_CHECKING

from scanshard.models import SMALL_NETWORKS
from scanshard.models.running import Forward
from scanshard.prediction.ensemble import Member
from scanshard.prediction.runtime import Runtime
from scanshard.support.config.options import DeviceOptions, PredictOptions
from scanshard.support.threads import usable_cores
from scanshard.training import devices
from scanshard.training.card import Embed
from scanshard.training.encoders import Embedder

if TYPE_CHECKING:
    from scanshard.prediction.keras_runtime import KerasRuntime
    from scanshard.training.backends import Backend

_EMBEDDED_BY_A_CORE = 16  # in each batch


class LazyRuntime:
    """Until it is started, it counts as the only host."""

    host, hosts, backend, precision, pads = 0, 1, "", "", True

    def __init__(self, on_devices: DeviceOptions, options: PredictOptions) -> None:
        self._on_devices, self._options = on_devices, options
        self._started: KerasRuntime | None = None

    def start(self) -> "KerasRuntime":
        if not self._started:
            backend = devices.start(self._on_devices)
            from scanshard.prediction.keras_runtime import KerasRuntime

            own = self._started = KerasRuntime(backend, self._options, flips=self._options.flips)
            self.host, self.hosts, self.backend, self.precision = own.host, own.hosts, own.backend, own.precision
        return self._started

    def wait_for_hosts(self) -> None:
        if self._started:
            self._started.wait_for_hosts()

    def batch_size(self, for_each_replica: int) -> int:
        return self.start().batch_size(for_each_replica)

    def predictor(self, member: Member, embed: Embed) -> Forward:
        return self.start().predictor(member, embed)

    def embedder(self, embedder: Embedder) -> Forward:
        return self.start().embedder(embedder)

    def logits(self, member: Member) -> Forward:
        return self.start().logits(member)

    def second_stage(self, member: Member) -> Forward:
        return self.start().second_stage(member)


def runtime_for(
    members: Sequence[Member], options: PredictOptions, *, starts: bool = True, threads: int | None = None
) -> Runtime:
    on_devices = DeviceOptions(accelerator="cpu") if options.stage == "results" else options  # a second stage is small
    are_small = all(member.card.model.lower() in SMALL_NETWORKS and not member.stage for member in members)
    if members[0].packaged or (are_small and _may_skip_keras(on_devices)):
        from scanshard.prediction.onnx_runtime import OnnxRuntime

        return OnnxRuntime(options.batch_size, flips=options.flips, threads=threads)
    runtime = LazyRuntime(on_devices, options)
    if starts:
        runtime.start()
    return runtime


def embedding_runtime(embedder: Embedder, options: DeviceOptions, start: Callable[[], "Backend"]) -> Runtime:
    if embedder.graph and _may_skip_keras(options):
        from scanshard.prediction.onnx_runtime import OnnxRuntime

        return OnnxRuntime(options.batch_size or _EMBEDDED_BY_A_CORE * max(usable_cores(), 2))
    backend = start()
    from scanshard.prediction.keras_runtime import KerasRuntime

    return KerasRuntime(backend, options)


def _may_skip_keras(options: DeviceOptions) -> bool:
    """Whether the model is to run on this machine's CPU alone, and the options ask for nothing that only Keras has."""
    is_plain = not (options.backend or options.replicas or options.xla) and options.precision in ("auto", "float32")
    is_alone = devices.choose_accelerator(options) == "cpu" and not devices.may_have_other_hosts(options)
    return is_plain and is_alone and bool(find_spec("onnx"))  # the accelerators' images lack it
