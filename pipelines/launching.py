"""Starts a command on an accelerator: as a custom job on Vertex AI, and as a pod on Kubeflow."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

from kfp import dsl, kubernetes

from scanshard.pipelines.accelerators import find_accelerator
from scanshard.pipelines.jobs import POD_RETRIES, container_of, peered_network, timeout_seconds, worker_pool
from scanshard.pipelines.work import Work, pipeline_name
from scanshard.support.config.cloud import CloudOptions, Target
from scanshard.support.config.file import Config
from scanshard.support.errors import ScanshardError
from scanshard.support.vertex_api import NEEDS_EXTRA

Launch = Callable[[Mapping[str, Any]], Any]  # from the values that a run decides to the task


def job_pipeline(work: Work, config: Config, target: Target) -> Any:
    """No task may wait for one that stands under a condition, but it may wait for a pipeline that holds it."""
    launch = _on_vertex(work, config) if target == "vertex" else _on_kubeflow(work, config)

    @dsl.pipeline(name=f"{work.name}-job")
    def pipeline(
        needed: str,
        error_file: str,
        dataset: str,
        destination: str,
        model: str = "",
        labels: str = "",
        embeddings: str = "",
        epochs: int = 0,
        learning_rate: float = 0.0,
        batch_size: int = 0,
        size: int = 0,
        seed: int = 0,
    ) -> None:
        values = dict(locals())
        with dsl.If(needed == "yes", name="needed"):
            assert work.cloud
            launch(values).set_caching_options(False).set_display_name(f"{work.name} on {work.cloud.accelerator}")

    return pipeline


def _container(work: Work, config: Config, values: Mapping[str, Any]) -> dict[str, Any]:
    assert work.cloud
    paths = ("dataset", "destination") if work.command == "train" else ("model", "dataset", "destination")
    options = work.job_options | {name: str(values[name]) for name in work.varying}
    options |= {"job": str(values["error_file"])} | ({"trial": True} if work.trial else {})
    return container_of(work.cloud, [work.command, *(str(values[name]) for name in paths)], options, config.output)


def _on_vertex(work: Work, config: Config) -> Launch:
    try:
        with warnings.catch_warnings(action="ignore"):
            from google_cloud_pipeline_components.v1.custom_job import CustomTrainingJobOp
    except ImportError as error:
        raise ScanshardError(NEEDS_EXTRA) from error

    def launch(values: Mapping[str, Any]) -> Any:
        cloud = work.cloud
        assert cloud
        # Vertex AI names `checkpoints/` and `logs/` in the base, just where a model keeps them. So no folds share one.
        board = {"tensorboard": cloud.tensorboard, "base_output_directory": values["destination"]}
        # Google's launcher reattaches after a restart, and cancels its job when the pipeline is cancelled.
        return CustomTrainingJobOp(
            project=cloud.project,
            location=cloud.region,
            display_name=f"{pipeline_name(config)}-{work.name}",
            worker_pool_specs=[worker_pool(cloud, _container(work, config, values))],
            service_account=cloud.service_account,
            labels=cloud.labels,
            strategy="SPOT" if cloud.spot else "FLEX_START" if cloud.flex_start else "STANDARD",
            timeout=f"{timeout_seconds(cloud)}s",
            network=peered_network(cloud),
            encryption_spec_key_name=cloud.encryption_key or "",
            **(board if cloud.tensorboard and work.command == "train" else {}),
        )

    return launch


def _on_kubeflow(work: Work, config: Config) -> Launch:
    """The images for accelerators have no kfp, so this is a container component."""

    def launch(values: Mapping[str, Any]) -> Any:
        cloud = work.cloud
        assert cloud
        container = _container(work, config, _OwnInputs())

        @dsl.container_component
        def job(
            error_file: str,
            dataset: str,
            destination: str,
            model: str,
            labels: str,
            embeddings: str,
            epochs: int,
            learning_rate: float,
            batch_size: int,
            size: int,
            seed: int,
        ) -> dsl.ContainerSpec:
            return dsl.ContainerSpec(container["image_uri"], container["command"], container["args"])

        job.component_spec.name = f"{work.name}-pod"
        task = job(**{name: values[name] for name in job.component_spec.inputs})
        for variable in container["env"]:
            task.set_env_variable(variable["name"], variable["value"])
        task.set_cpu_request(str(cloud.step_cpus)).set_memory_request(f"{cloud.step_memory_gb}G")
        task.set_retry(POD_RETRIES, backoff_duration="60s")
        kubernetes.set_timeout(task, timeout_seconds(cloud))
        _ask_for_accelerator(task, cloud)
        return place_on_cluster(task, cloud)

    return launch


class _OwnInputs(dict[str, str]):
    def __missing__(self, name: str) -> str:
        return f"{{{{$.inputs.parameters['{name}']}}}}"


def _ask_for_accelerator(task: Any, cloud: CloudOptions) -> None:
    accelerator = find_accelerator(cloud.accelerator)
    if resource := {"tpu": "google.com/tpu", "gpu": "nvidia.com/gpu"}.get(accelerator.device):
        task.set_accelerator_type(resource).set_accelerator_limit(accelerator.chips)
        kubernetes.add_toleration(task, key=resource, operator="Exists", effect="NoSchedule")
    terms = {"cloud.google.com/gke-spot": cloud.spot, "cloud.google.com/gke-flex-start": cloud.flex_start}
    for label in filter(terms.get, terms):
        kubernetes.add_node_selector(task, label, "true")
        kubernetes.add_toleration(task, key=label, operator="Exists", effect="NoSchedule")
    for label, value in accelerator.node_labels.items():
        kubernetes.add_node_selector(task, label, value)


def place_on_cluster(task: Any, cloud: CloudOptions) -> Any:
    for claim, path in cloud.volumes.items():
        kubernetes.mount_pvc(task, claim, path)
    for label, value in cloud.labels.items():
        kubernetes.add_pod_label(task, label, value)
    return task
