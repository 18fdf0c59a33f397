"""The `cloud:` section of a config."""

from dataclasses import dataclass
from typing import Annotated, Any

from annotated_types import Ge, Gt, Le

from scanshard.support.config.options.declaration import Topic, option


def _key(topic: Topic, default: Any, help: str) -> Any:
    return option(topic, default, "nothing", help, is_flag=False)


@dataclass(frozen=True, kw_only=True)
class CloudOptions:
    """Where a pipeline runs, and the limits on what it may cost."""

    project: str | None = _key(Topic.PROJECT, None, "The id of the Google Cloud project.")
    region: str | None = _key(Topic.PROJECT, None, "The region, such as us-central1.")
    service_account: str | None = _key(Topic.PROJECT, None, "The account that the steps and jobs run as.")
    image: str | None = _key(Topic.IMAGES, None, "Runs the pipeline's steps, and training on a CPU.")
    tpu_image: str | None = _key(Topic.IMAGES, None, "Runs JAX on a TPU.")
    tpu_tensorflow_image: str | None = _key(
        Topic.IMAGES, None, "Runs TensorFlow on a TPU. Without it, `tpu_image` serves either backend."
    )
    gpu_image: str | None = _key(Topic.IMAGES, None, "Runs TensorFlow on a GPU.")
    dataflow_image: str | None = _key(
        Topic.IMAGES, None, "Runs Dataflow's workers. Without it, data is converted and verified inside the step."
    )
    dataflow_above_gb: Annotated[float, Ge(0)] = _key(
        Topic.MACHINES, 20.0, "Use Dataflow only above this many gigabytes. Less is done before Dataflow has started."
    )
    accelerator: str = _key(
        Topic.MACHINES,
        "cpu",
        "A GPU (t4, l4, l4-4, a100, a100-8, h100-8), a TPU by its cores (v2-8, v3-8 and their pods), "
        "or a TPU by its chips (v5e-N, v6e-N, 7x-N).",
    )
    spot: bool = _key(Topic.MACHINES, False, "Use preemptible machines. TPUs of several hosts cannot.")
    flex_start: bool = _key(
        Topic.MACHINES,
        False,
        "Wait up to a day for a scarce accelerator. Vertex AI documents this for the L4, A100 and H100.",
    )
    timeout_hours: Annotated[float, Gt(0), Le(168)] = _key(
        Topic.MACHINES, 24.0, "The longest that a job, a Dataflow job or one try of a step may run."
    )
    max_workers: Annotated[int, Gt(0), Le(2000)] = _key(Topic.MACHINES, 50, "The most workers of a Dataflow job.")
    step_cpus: Annotated[int, Gt(0), Le(96)] = _key(
        Topic.MACHINES, 4, "The CPUs of the steps that convert, verify and write results."
    )
    step_memory_gb: Annotated[int, Gt(0), Le(624)] = _key(Topic.MACHINES, 16, "The memory of those steps.")
    network: str | None = _key(
        Topic.NETWORK,
        None,
        "Dataflow's network. Vertex AI's steps and jobs also join it if it is peered and is given as "
        "`projects/NUMBER/global/networks/NAME`.",
    )
    subnetwork: str | None = _key(
        Topic.NETWORK,
        None,
        "Dataflow's subnetwork, by name, or as `projects/ID/regions/REGION/subnetworks/NAME` in a Shared VPC.",
    )
    private_ips: bool | None = _key(
        Topic.NETWORK,
        None,
        "Give Dataflow's workers no public address. The subnetwork then needs Private Google Access.  "
        "[default: on with a subnetwork]",
    )
    encryption_key: str | None = _key(
        Topic.NETWORK,
        None,
        "A Cloud KMS key of the same region, for the pipeline, its jobs and Dataflow. "
        "Set the bucket's default key yourself.",
    )
    billing_project: str | None = _key(Topic.PROJECT, None, "The project that pays to read a requester-pays bucket.")
    env: dict[str, str] = _key(
        Topic.PROJECT, dict, 'Variables for every step and job, as in `{SCANSHARD_VERBOSE: "1"}`.'
    )
    disk_gb: Annotated[int, Gt(0)] = _key(Topic.MACHINES, 200, "The disk of a CPU or GPU job.")
    labels: dict[str, str] = _key(Topic.PROJECT, dict, "Labels for billing.")
    api_endpoint: str | None = _key(
        Topic.NETWORK, None, "A private endpoint of Vertex AI, for Private Service Connect."
    )
