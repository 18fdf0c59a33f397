"""All that differs between TensorFlow and JAX. `tf.data` feeds both."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from scanshard.models.running import Forward
from scanshard.support.errors import ScanshardError

Batches = Callable[[int], Any]  # from a batch size to this host's endless `tf.data.Dataset` of batches


class Backend(Protocol):
    """The devices of a run, behind one of the two libraries."""

    name: str
    accelerator: str
    replicas: int  # over all hosts
    hosts: int
    host: int  # this one's number; host 0 writes the files
    xla: bool

    def scope(self) -> AbstractContextManager[Any]:
        """Variables made inside are replicated."""

    def of_this_host(self) -> "Backend":
        """This host's devices alone, for a model that never talks to the others."""

    def distribute(self, batches: Batches, batch_size: int) -> Any:
        """What `fit` or the custom loop iterates, for a global batch size."""

    def iterating(self) -> AbstractContextManager[Any]:
        """The loop that iterates those batches runs inside this."""

    def forward(self, model: Any) -> Forward:
        """A compiled inference function over this host's devices."""

    def refresh_variables(self, model: Any) -> None:
        """Make the model's variables current, in the middle of `fit`."""

    def sum_over_hosts(self, values: NDArray[Any]) -> NDArray[Any]:
        """Returns once every host has called it."""

    def start_trace(self, folder: str) -> None: ...

    def stop_trace(self) -> None: ...


def wait_for_hosts(backend: Backend) -> None:
    backend.sum_over_hosts(np.zeros(1, np.float32))


def first_devices(devices: list[Any], wanted: int | None, accelerator: str) -> list[Any]:
    if (wanted or 0) > len(devices):
        advice = (
            "set them before the library starts, or use the command line" if accelerator == "cpu" else "ask for fewer"
        )
        raise ScanshardError(
            f"--replicas {wanted} asks for more than the {len(devices)} {accelerator.upper()} devices here: {advice}."
        )
    return devices[:wanted]
