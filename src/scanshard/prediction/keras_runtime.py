"""The `Runtime` of Keras models. It is the only module in `prediction` and `results` that needs Keras."""

from collections.abc import Iterator
from typing import Any

import keras

from scanshard.models.pooling import ATTENTION
from scanshard.models.running import Forward
from scanshard.prediction.ensemble import Member
from scanshard.support import plugins, storage
from scanshard.support.config.options import DeviceOptions
from scanshard.support.messages import log
from scanshard.tasks import task_for
from scanshard.tasks.base import LOGITS, Task
from scanshard.training.backends import Backend
from scanshard.training.card import Embed
from scanshard.training.encoders import Embedder
from scanshard.training.networks import (
    Plain,
    Predictor,
    last_layer_of,
    load_model,
    load_network,
    precision_policy,
    set_precision,
    with_embedding,
)
from scanshard.training.plan import fitted_batch_size


class KerasRuntime:
    """Runs Keras models on a backend that has been started. With `flips`, a model averages over its image's flips."""

    def __init__(self, backend: Backend, options: DeviceOptions, *, flips: bool = False) -> None:
        self._backend, self._options, self._flips = backend, options, flips
        self.host, self.hosts, self.backend, self.pads = backend.host, backend.hosts, backend.name, True
        self.wait_for_hosts = backend.wait_for_hosts
        self.precision = precision_policy(options, backend.accelerator)
        if options.import_module:  # so that Keras can load the layers that it defines
            plugins.resolve(f"{options.import_module}:__name__")

    def batch_size(self, for_each_replica: int) -> int:
        replicas = self._backend.replicas
        wanted = self._options.batch_size or for_each_replica * replicas
        if (size := fitted_batch_size(wanted, replicas, wanted)) != wanted:
            log.info("Using a batch size of %d, not %d, to divide among %d replicas.", size, wanted, replicas)
        return size // self.hosts

    def predictor(self, member: Member, embed: Embed) -> Forward:
        flips = member.schema.input.flipped_axes if self._flips else []
        part = last_layer_of if getattr(self._options, "embeddings", None) else lambda network: network
        return self._on_devices(
            lambda: part(load_model(member.folder, member.card)),
            lambda network: Predictor(with_embedding(network, embed), member.task, flips),
        )

    def embedder(self, embedder: Embedder) -> Forward:
        return self._on_devices(embedder.network, Plain)

    def logits(self, member: Member) -> Forward:
        return Plain(load_model(member.folder, member.card)).predict_on_batch

    def second_stage(self, member: Member) -> Forward:
        network, task = _second_stage(member)
        return (Predictor(network, task) if task else Plain(network)).predict_on_batch

    def _on_devices(self, build: Any, wrap: Any) -> Forward:
        own = self._backend.of_this_host()  # another host may have fewer shards or none, so nothing may wait for it
        with own.scope():
            set_precision(network := build(), self.precision)
            own.adapt(network)
            return own.forward(wrap(network))


def networks_of(member: Member) -> Iterator[tuple[str, keras.Model, Task | None]]:
    """Yields each network with its folder inside the model's, and the task that decodes it."""
    yield "", with_embedding(load_model(member.folder, member.card), member.embed), member.task
    if member.stage:
        yield member.stage, *_second_stage(member)


def _second_stage(member: Member) -> tuple[keras.Model, Task | None]:
    card = member.pooling or member.exams
    assert card
    network = load_network(storage.join(member.folder, member.stage), card.network_crc32c)
    if not member.pooling:
        return network, None
    outputs = {LOGITS: network.output, "attention": network.get_layer(ATTENTION).output}
    return keras.Model(network.input, outputs), task_for(member.schema.target, member.pooling.statistics)
