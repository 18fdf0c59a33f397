"""The part of a pipeline that starts a Vertex AI custom job, if the step before has found that one is needed."""

import warnings
from collections.abc import Mapping
from typing import Any

from kfp import dsl
from kfp.dsl.pipeline_context import Pipeline

from scanshard.pipelines.jobs import peered_network, timeout_seconds, worker_pool
from scanshard.support.config.cloud import CloudOptions
from scanshard.support.errors import ScanshardError
from scanshard.support.host import replaced

NEEDS_EXTRA = 'The cloud needs Google\'s libraries. Install them with: pip install ".[cloud]"'


def job_pipeline(cloud: CloudOptions, name: str, command: str, options: Mapping[str, Any], path_count: int) -> Any:
    """A small pipeline that ends when the job has, or at once if `needed` is "no"."""
    try:
        with warnings.catch_warnings(action="ignore"):
            from google_cloud_pipeline_components.v1.custom_job import CustomTrainingJobOp
    except ImportError as error:
        raise ScanshardError(NEEDS_EXTRA) from error

    # No task may wait for one that stands under a condition, but it may wait for a pipeline that holds it.
    def if_needed(needed: str, error_file: str, first: str, second: str, third: str = "", embeddings: str = "") -> None:
        arguments = [command, *map(str, (first, second, third)[:path_count])]
        # A path may hold a parameter of the outer pipeline, which reaches this one only as an argument.
        flags = {**options, "embeddings": str(embeddings)} if "embeddings" in options else options
        with dsl.If(needed == "yes", name="needed"):
            # Google's launcher reattaches after a restart, and cancels its job when the pipeline is cancelled.
            job = CustomTrainingJobOp(
                project=cloud.project,
                location=cloud.region,
                display_name=f"{name}-{command}",
                worker_pool_specs=[worker_pool(cloud, arguments, flags, str(error_file))],
                service_account=cloud.service_account,
                labels=cloud.labels,
                strategy="SPOT" if cloud.spot else "FLEX_START" if cloud.flex_start else "STANDARD",
                timeout=f"{timeout_seconds(cloud)}s",
                network=peered_network(cloud),
                encryption_spec_key_name=cloud.encryption_key or "",
            )
            job.set_caching_options(False).set_display_name(f"{command} on {cloud.accelerator}")

    # kfp builds one pipeline at a time, and the outer one is still open.
    with replaced(Pipeline, "_default_pipeline", None), replaced(dsl.PipelineTask, "_register_task_handler", None):
        return dsl.pipeline(if_needed, name=f"{command}-job")
