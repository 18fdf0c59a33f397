"""The `cloud:` section of a config."""

from dataclasses import dataclass, field
from typing import Annotated

from annotated_types import Ge, Gt, Le


@dataclass(frozen=True, kw_only=True)
class CloudOptions:
    """Where a pipeline runs, and the limits on what it may cost. docs/cloud.md explains each key."""

    project: str | None = None
    region: str | None = None
    service_account: str | None = None
    image: str | None = None  # runs the pipeline's steps, and training on CPU
    tpu_image: str | None = None
    tpu_tensorflow_image: str | None = None  # without it, `tpu_image` serves either backend
    gpu_image: str | None = None
    dataflow_image: str | None = None  # without it, conversion runs inside its step
    dataflow_above_gb: Annotated[float, Ge(0)] = 20.0  # less than this converts before Dataflow has started
    accelerator: str = "cpu"
    spot: bool = False
    flex_start: bool = False
    timeout_hours: Annotated[float, Gt(0), Le(168)] = 24.0  # of each step and each job
    max_workers: Annotated[int, Gt(0), Le(2000)] = 50  # of Dataflow
    step_cpus: Annotated[int, Gt(0), Le(96)] = 4
    step_memory_gb: Annotated[int, Gt(0), Le(624)] = 16
    network: str | None = None
    subnetwork: str | None = None
    private_ips: bool | None = None  # by default, if there is a subnetwork
    encryption_key: str | None = None
    billing_project: str | None = None  # pays for reading a requester-pays bucket
    env: dict[str, str] = field(default_factory=dict)
    disk_gb: Annotated[int, Gt(0)] = 200
    labels: dict[str, str] = field(default_factory=dict)
    api_endpoint: str | None = None  # for Private Service Connect
