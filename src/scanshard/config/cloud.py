"""The `cloud:` section of a config."""

from dataclasses import dataclass, field
from typing import Annotated

from annotated_types import Ge, Gt


@dataclass(frozen=True, kw_only=True)
class CloudOptions:
    project: str | None = None
    region: str | None = None
    service_account: str | None = None
    image: str | None = None  # runs the pipeline's steps, and training on CPU
    tpu_image: str | None = None
    gpu_image: str | None = None
    dataflow_image: str | None = None  # without it, conversion runs inside its step
    dataflow_above_gb: Annotated[float, Ge(0)] = 20.0  # less than this converts before Dataflow has started
    accelerator: str = "cpu"
    spot: bool = False
    disk_gb: Annotated[int, Gt(0)] = 200
    labels: dict[str, str] = field(default_factory=dict)
    api_endpoint: str | None = None  # for Private Service Connect
