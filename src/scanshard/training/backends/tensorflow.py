"""TensorFlow: a `tf.distribute` strategy."""

import json
import os
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from scanshard.feeding.reading import untuned
from scanshard.models.running import Forward
from scanshard.support.config.options import DeviceOptions
from scanshard.support.errors import ScanshardError, one_line
from scanshard.support.host import replaced
from scanshard.support.messages import log
from scanshard.training.backends import Backend, Batches, first_devices
from scanshard.training.backends.cpu_norms import quicken_norms
from scanshard.training.devices import remote_tpu


def start(accelerator: str, options: DeviceOptions) -> "TensorFlowBackend":
    if accelerator == "tpu":
        return TensorFlowBackend(_tpu_strategy(remote_tpu(options) or "local", options.replicas), "tpu", xla=False)
    if accelerator == "gpu" and not tf.config.list_physical_devices("GPU"):
        problem = 'TensorFlow finds no GPU. Check the driver and run: pip install "tensorflow[and-cuda]"'
        if options.accelerator == "gpu":
            raise ScanshardError(f"{problem}, or use --accelerator cpu.")
        log.warning("%s. Using the CPU.", problem)
        accelerator = "cpu"
    xla = accelerator == "gpu" if options.xla is None else options.xla
    if xla and accelerator == "cpu":
        _avoid_faulty_fusions()

    with suppress(RuntimeError):  # too late if TensorFlow has started; the count is checked below
        if accelerator == "cpu":
            tf.config.set_visible_devices([], "GPU")
            if options.replicas:
                virtual = [tf.config.LogicalDeviceConfiguration()] * options.replicas
                tf.config.set_logical_device_configuration(tf.config.list_physical_devices("CPU")[0], virtual)
    cluster = json.loads(os.environ.get("TF_CONFIG", "{}")).get("cluster", {})
    if sum(map(len, cluster.values())) > 1:
        return TensorFlowBackend(tf.distribute.MultiWorkerMirroredStrategy(), accelerator, xla)
    wanted = options.replicas or (1 if accelerator == "cpu" else None)
    devices = first_devices(tf.config.list_logical_devices(accelerator.upper()), wanted, accelerator)
    if len(devices) == 1:
        return TensorFlowBackend(tf.distribute.get_strategy(), accelerator, xla)
    reduction = tf.distribute.ReductionToOneDevice() if accelerator == "cpu" else None
    return TensorFlowBackend(tf.distribute.MirroredStrategy(devices, reduction), accelerator, xla)


def _avoid_faulty_fusions() -> None:
    """On CPU, TensorFlow 2.22's YNNPACK fusions turn chains of bfloat16 convolutions into garbage."""
    flag, flags = "--xla_cpu_experimental_ynn_fusion_type=", os.environ.get("XLA_FLAGS", "")
    if tf.__version__.startswith("2.22.") and flag not in flags:  # XLA aborts on a flag that it does not know
        os.environ["XLA_FLAGS"] = f"{flags} {flag}".strip()


def _tpu_strategy(name: str, replicas: int | None) -> Any:
    try:
        resolver = tf.distribute.cluster_resolver.TPUClusterResolver(tpu=name)
        if name != "local":
            tf.config.experimental_connect_to_cluster(resolver)
        topology = tf.tpu.experimental.initialize_tpu_system(resolver)
        assignment = tf.tpu.experimental.DeviceAssignment.build(topology, num_replicas=replicas) if replicas else None
        return tf.distribute.TPUStrategy(resolver, experimental_device_assignment=assignment)
    except (tf.errors.OpError, ValueError, RuntimeError, ImportError, OSError) as error:
        raise ScanshardError(
            f"TensorFlow cannot start the TPU '{name}' ({one_line(error)}). "
            "Install tensorflow-tpu, or use --backend jax, which v6e and later need."
        ) from error


class TensorFlowBackend(Backend):
    """The `Backend` for TensorFlow, around one `tf.distribute` strategy."""

    name = "tensorflow"
    tracing = tf.profiler.experimental.Profile

    def __init__(self, strategy: Any, accelerator: str, xla: bool) -> None:
        self.strategy, self.accelerator, self.xla = strategy, accelerator, xla
        self.replicas = strategy.num_replicas_in_sync
        if isinstance(strategy, tf.distribute.MultiWorkerMirroredStrategy):
            resolver = strategy.cluster_resolver
            cluster = resolver.cluster_spec().as_dict()
            self.hosts = len(cluster.get("chief", [])) + len(cluster.get("worker", []))
            self.host = resolver.task_id + (len(cluster.get("chief", [])) if resolver.task_type == "worker" else 0)

    def scope(self) -> AbstractContextManager[Any]:
        return self.strategy.scope()

    def of_this_host(self) -> "TensorFlowBackend":
        if self.hosts == 1:
            return self
        devices = self.strategy.extended.worker_devices
        strategy = tf.distribute.MirroredStrategy(devices) if devices[1:] else tf.distribute.get_strategy()
        return TensorFlowBackend(strategy, self.accelerator, self.xla)

    def adapt(self, network: Any) -> None:
        if self.accelerator == "cpu" and not self.xla:
            quicken_norms(network)

    def distribute(self, batches: Batches, batch_size: int) -> Any:
        if self.replicas == 1 and self.accelerator != "tpu":
            return batches(batch_size)

        def per_worker(context: tf.distribute.InputContext) -> tf.data.Dataset:
            stream = batches(batch_size // self.replicas)
            if self.hosts == 1 and context.num_input_pipelines > 1:  # a TPU pod driven by this one process
                stream = stream.shard(context.num_input_pipelines, context.input_pipeline_id)
            return stream

        options = tf.distribute.InputOptions(experimental_fetch_to_device=self.accelerator != "cpu")
        return self.strategy.distribute_datasets_from_function(per_worker, options)

    def iterating(self) -> AbstractContextManager[Any]:
        """Turns off the autotuner of the iterator that TensorFlow gives each CPU replica.

        Freeing such an iterator can wait up to a minute for its autotuner to wake, and stalls the host program at
        whatever moment that happens. No public option reaches these iterators. Those on accelerators have no autotuner.
        """
        from tensorflow.python.data.ops import multi_device_iterator_ops as iterators

        create = getattr(iterators, "_create_device_dataset", None)
        if self.accelerator != "cpu" or self.replicas == 1 or create is None:
            return nullcontext()
        return replaced(iterators, "_create_device_dataset", lambda *arguments: untuned(create(*arguments)))

    def forward(self, model: Any) -> Forward:
        local = self.replicas // self.hosts
        infer = tf.function(lambda inputs: model(inputs, training=False), jit_compile=self.xla, autograph=False)

        @tf.function(autograph=False)
        def on_replicas(batch: Any) -> Any:
            def share(context: tf.distribute.experimental.ValueContext) -> Any:
                replica = context.replica_id_in_sync_group % local
                return tf.nest.map_structure(lambda values: tf.split(values, local)[replica], batch)

            shares = self.strategy.experimental_distribute_values_from_function(share) if self.replicas > 1 else batch
            found = self.strategy.experimental_local_results(self.strategy.run(lambda share: infer(share), (shares,)))
            return tf.nest.map_structure(lambda *parts: tf.concat(parts, 0), *found)

        def run(batch: Any) -> Any:
            found = on_replicas(tf.nest.map_structure(tf.convert_to_tensor, batch))
            return tf.nest.map_structure(lambda values: values.numpy(), found)

        return run

    def sum_over_hosts(self, values: NDArray[Any]) -> NDArray[Any]:
        if self.hosts == 1:
            return values
        share = tf.constant(values / (self.replicas // self.hosts))
        total = self.strategy.reduce("SUM", self.strategy.run(lambda: tf.identity(share)), axis=None)
        return np.asarray(total, values.dtype)
