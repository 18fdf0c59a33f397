"""The requests that start our containers: a custom job's worker pool, and Dataflow's options."""

from collections.abc import Mapping, Sequence
from typing import Any

from scanshard import storage
from scanshard.cloud.accelerators import find_accelerator
from scanshard.config.cloud import CloudOptions
from scanshard.config.validation import flag

# What Vertex AI documents for TensorFlow on v5e.
_V5E_TENSORFLOW = {"NEXT_PLUGGABLE_DEVICE_USE_C_API": "true", "TF_PLUGGABLE_DEVICE_LIBRARY_PATH": "/lib/libtpu.so"}


def image_option(cloud: CloudOptions) -> str:
    """Which option names the image that trains."""
    return {"cpu": "image", "gpu": "gpu_image", "tpu": "tpu_image"}[find_accelerator(cloud.accelerator).kind]


def worker_pool(cloud: CloudOptions, command: Sequence[str], options: Mapping[str, Any]) -> dict[str, Any]:
    """A pool that runs `scanshard COMMAND OPTIONS`. Its replica count is 1 even for a TPU of many hosts."""
    accelerator = find_accelerator(cloud.accelerator)
    backend = options.get("backend") or ("tensorflow" if accelerator.runs_tensorflow else "jax")
    device = {
        "accelerator": accelerator.kind,
        "backend": backend,
        "tpu": "local" if accelerator.kind == "tpu" else None,
    }
    # A count of replicas in a config is for trying it on a laptop; a job uses all that it pays for.
    arguments = [*command, *as_flags({**options, **device, "replicas": None})]
    container: dict[str, Any] = {
        "image_uri": getattr(cloud, image_option(cloud)),
        "command": ["scanshard"],
        "args": arguments,
    }
    if backend == "tensorflow" and cloud.accelerator.lower().startswith("v5e"):
        container["env"] = [{"name": name, "value": value} for name, value in _V5E_TENSORFLOW.items()]
    pool = {"machine_spec": accelerator.machine, "replica_count": 1, "container_spec": container}
    return (
        pool
        if accelerator.kind == "tpu"
        else pool | {"disk_spec": {"boot_disk_type": "pd-ssd", "boot_disk_size_gb": cloud.disk_gb}}
    )


def as_flags(options: Mapping[str, Any]) -> list[str]:
    """
    >>> as_flags({"batch_size": 8, "freeze": True, "augment": False, "size": None})
    ['--batch-size=8', '--freeze', '--no-augment']
    """
    return [
        flag(name if value else f"no_{name}") if isinstance(value, bool) else f"{flag(name)}={value}"
        for name, value in options.items()
        if value is not None
    ]


def dataflow_options(cloud: CloudOptions, output: str, name: str) -> list[str]:
    return [
        "--runner=DataflowRunner",
        f"--project={cloud.project}",
        f"--region={cloud.region}",
        f"--job_name={name}",
        f"--temp_location={storage.join(output, '.dataflow')}",  # or Beam would create a bucket
        f"--sdk_container_image={cloud.dataflow_image}",
        "--sdk_location=container",
        f"--service_account_email={cloud.service_account}",
        *(f"--labels={key}={value}" for key, value in cloud.labels.items()),
    ]


def is_larger(source: str, gigabytes: float) -> bool:
    """Pipelines compiled by the first release import this."""
    return storage.total_bytes(source) > gigabytes * 1e9
