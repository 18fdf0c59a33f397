"""`compile`: the pipeline as Vertex AI will run it."""

import os
import tempfile
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from scanshard import storage
from scanshard.cloud.jobs import worker_pool
from scanshard.config.file import Config, read_config
from scanshard.pipelines.cloud_checks import check_cloud_config
from scanshard.pipelines.definition import build_pipeline, pipeline_name
from scanshard.support.console import log
from scanshard.support.errors import ScanshardError
from scanshard.support.host import as_guest

NEEDS_EXTRA = 'The cloud needs Google\'s libraries. Install them with: pip install ".[cloud]"'


@as_guest()
def compile(config: storage.AnyPath, out: storage.AnyPath) -> None:
    """Write the config's pipeline as a KFP v2 spec. Needs no network."""
    path = storage.absolute(out)
    storage.write_text(path, compiled(read_config(config)))
    log.info("Wrote %s.", path)


def compiled(config: Config) -> str:
    from kfp import compiler

    cloud = check_cloud_config(config)
    try:
        with warnings.catch_warnings(action="ignore"):
            from google_cloud_pipeline_components.v1.custom_job import CustomTrainingJobOp
    except ImportError as error:
        raise ScanshardError(NEEDS_EXTRA) from error

    def launch(command: Sequence[str], options: Mapping[str, Any], after: Any) -> Any:
        # Google's launcher reattaches after a restart, and cancels its job when the pipeline is cancelled.
        job = CustomTrainingJobOp(
            project=cloud.project,
            location=cloud.region,
            display_name=f"{pipeline_name(config)}-{command[0]}",
            worker_pool_specs=[worker_pool(cloud, command, options)],
            service_account=cloud.service_account,
            labels=cloud.labels,
            strategy="SPOT" if cloud.spot else "STANDARD",
        )
        return job.after(after).set_caching_options(False).set_display_name(f"{command[0]} on {cloud.accelerator}")

    with tempfile.TemporaryDirectory() as scratch:
        path = os.path.join(scratch, "pipeline.yaml")
        compiler.Compiler().compile(build_pipeline(config, str(cloud.image), launch), path)
        return storage.read_bytes(path).decode()
