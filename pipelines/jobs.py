"""The requests that start our containers: a job's command and machine, and Dataflow's options."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from scanshard.pipelines.accelerators import find_accelerator
from scanshard.support import storage
from scanshard.support.config.cloud import CloudOptions
from scanshard.support.config.validation import as_flags
from scanshard.support.host import GCS_READING
from scanshard.support.pseudonyms import KEY_VARIABLE
from scanshard.training.devices import POD_VARIABLE

STEP_RETRIES = 2
POD_RETRIES = 2  # Kubeflow cannot tell a pod that was preempted from one that failed
JAX_IMAGE = "scanshard-tpu"
# What Vertex AI documents for TensorFlow on v5e.
_V5E_TENSORFLOW = {"NEXT_PLUGGABLE_DEVICE_USE_C_API": "true", "TF_PLUGGABLE_DEVICE_LIBRARY_PATH": "/lib/libtpu.so"}


def stock_name(image: str | None) -> str | None:
    """The name of an image that `make image` built, which tells what it holds. None for any other.

    >>> stock_name("registry/scanshard-tpu@sha256:0"), stock_name("registry/mine@sha256:0")
    ('scanshard-tpu', None)
    """
    found = re.search(r"(?:^|/)(scanshard(-tpu|-tpu-tensorflow|-gpu|-dataflow|-serving)?)[@:]", image or "")
    return found[1] if found else None


def backend_of(cloud: CloudOptions, named: str | None) -> str:
    """TensorFlow, unless another is named, or the machine or its only image cannot run it."""
    accelerator = find_accelerator(cloud.accelerator)
    has_only_jax = (
        accelerator.device == "tpu" and not cloud.tpu_tensorflow_image and stock_name(cloud.tpu_image) == JAX_IMAGE
    )
    return named or ("tensorflow" if accelerator.runs_tensorflow and not has_only_jax else "jax")


def image_option(cloud: CloudOptions, backend: str) -> str:
    """Which option names the image that a job runs in."""
    device = find_accelerator(cloud.accelerator).device
    if device == "tpu" and backend == "tensorflow" and cloud.tpu_tensorflow_image:
        return "tpu_tensorflow_image"
    return {"cpu": "image", "gpu": "gpu_image", "tpu": "tpu_image"}[device]


def image_of(cloud: CloudOptions, options: Mapping[str, Any]) -> str:
    return str(getattr(cloud, image_option(cloud, backend_of(cloud, options.get("backend")))))


def environment(cloud: CloudOptions, output: str) -> dict[str, str]:
    """The variables of every step and job. A container keeps no key of its own."""
    billing = {storage.BILLING_VARIABLE: cloud.billing_project} if cloud.billing_project else {}
    return {KEY_VARIABLE: storage.join(output, "pseudonyms.key")} | billing | cloud.env


def timeout_seconds(cloud: CloudOptions) -> int:
    return math.ceil(cloud.timeout_hours * 3600)


def peered_network(cloud: CloudOptions) -> str:
    """Vertex AI takes only a full name, of a network that is peered with it. Dataflow takes any."""
    return cloud.network if cloud.network and cloud.network.startswith("projects/") else ""


def container_of(
    cloud: CloudOptions, command: Sequence[str], options: Mapping[str, Any], output: str
) -> dict[str, Any]:
    """The container that runs `scanshard COMMAND OPTIONS` on the cloud's accelerator."""
    accelerator, backend = find_accelerator(cloud.accelerator), backend_of(cloud, options.get("backend"))
    device = {
        "accelerator": accelerator.device,
        "backend": backend,
        "tpu": "local" if accelerator.device == "tpu" else None,
    }
    # A job uses all the replicas that it pays for. It may be restarted, and must not wipe its own checkpoints then.
    arguments = [*command, *as_flags({**options, **device, "replicas": None, "overwrite": None})]
    variables = GCS_READING | ({POD_VARIABLE: "1"} if accelerator.is_pod else {})
    variables |= _V5E_TENSORFLOW if backend == "tensorflow" and cloud.accelerator.lower().startswith("v5e") else {}
    return {
        "image_uri": image_of(cloud, options),
        "command": ["scanshard"],
        "args": arguments,
        "env": [{"name": name, "value": value} for name, value in (variables | environment(cloud, output)).items()],
    }


def worker_pool(cloud: CloudOptions, container: Mapping[str, Any]) -> dict[str, Any]:
    """Its replica count is 1 even for a TPU of many hosts."""
    accelerator = find_accelerator(cloud.accelerator)
    disk_type = {} if accelerator.device == "tpu" else {"boot_disk_type": "pd-ssd"}  # newer TPUs have another
    disk = disk_type | {"boot_disk_size_gb": cloud.disk_gb}
    return {"machine_spec": accelerator.machine, "replica_count": 1, "container_spec": container, "disk_spec": disk}


def dataflow_options(cloud: CloudOptions, name: str) -> list[str]:
    is_private = bool(cloud.subnetwork) if cloud.private_ips is None else cloud.private_ips
    subnetwork = cloud.subnetwork
    if subnetwork and "/" not in subnetwork:
        subnetwork = f"regions/{cloud.region}/subnetworks/{subnetwork}"
    elif subnetwork and subnetwork.startswith("projects/"):  # a Shared VPC's must be a whole URL
        subnetwork = f"https://www.googleapis.com/compute/v1/{subnetwork}"
    placing = {
        "network": cloud.network and cloud.network.rpartition("/")[2],
        "subnetwork": subnetwork,
        "dataflow_kms_key": cloud.encryption_key,
        "machine_type": cloud.worker_machine,
    }
    return [
        "--runner=DataflowRunner",
        f"--project={cloud.project}",
        f"--region={cloud.region}",
        f"--job_name={name}",
        f"--sdk_container_image={cloud.dataflow_image}",
        "--sdk_location=container",
        f"--service_account_email={cloud.service_account}",
        f"--max_num_workers={cloud.max_workers}",
        f"--dataflow_service_options=max_workflow_runtime_walltime_seconds={timeout_seconds(cloud)}",
        *(f"--{name}={value}" for name, value in placing.items() if value),
        *(["--no_use_public_ips"] if is_private else []),
        *(f"--labels={key}={value}" for key, value in cloud.labels.items()),
    ]


def beam_values(arguments: Sequence[str]) -> dict[str, str]:
    """
    >>> beam_values(["--a=1", "--b", "2", "--c"])
    {'a': '1', 'b': '2', 'c': ''}
    """
    return dict(re.findall(r"(?:^| )--(\w+)(?:[= ](?!--)(\S*))?", " ".join(arguments)))
