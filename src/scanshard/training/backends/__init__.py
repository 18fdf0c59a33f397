"""All that differs between TensorFlow and JAX. `tf.data` feeds both."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
from numpy.typing import NDArray

from scanshard.models.running import Forward
from scanshard.support.errors import ScanshardError

Batches = Callable[[int], Any]  # from a batch size to this host's endless `tf.data.Dataset` of batches


class Backend:
    """The devices of a run, behind one of the two libraries. The defaults suit one device of one host."""

    name: str
    accelerator: str
    xla: bool
    tracing: Callable[[str], AbstractContextManager[Any]]  # profiles what runs inside it, into a folder
    replicas = 1  # over all hosts
    hosts = 1
    host = 0  # this one's number; host 0 writes the files

    def scope(self) -> AbstractContextManager[Any]:
        """Variables made inside are replicated."""
        return nullcontext()

    def of_this_host(self) -> "Backend":
        """This host's devices alone, for a model that never talks to the others."""
        return self

    def adapt(self, network: Any) -> None:
        """Makes a network quicker on these devices, without changing what it computes."""

    def distribute(self, batches: Batches, batch_size: int) -> Any:
        """What the training loop iterates, for a global batch size."""
        return batches(batch_size // self.hosts)

    def iterating(self) -> AbstractContextManager[Any]:
        """The loop that iterates those batches runs inside this."""
        return nullcontext()

    def forward(self, model: Any) -> Forward:
        """A compiled inference function over this host's devices."""
        return model.predict_on_batch

    def refresh_variables(self, model: Any) -> None:
        """Makes the model's variables current. In the middle of `fit`, JAX keeps their values elsewhere."""
        if self.name == "jax":
            model.jax_state_sync()

    def sum_over_hosts(self, values: NDArray[Any]) -> NDArray[Any]:
        """Returns once every host has called it."""
        return values

    def wait_for_hosts(self) -> None:
        self.sum_over_hosts(np.zeros(1, np.float32))


class SingleDevice(Backend):
    """The default device of another backend, for a model that is too small to be worth spreading."""

    def __init__(self, backend: Backend) -> None:
        self.name, self.accelerator, self.tracing = backend.name, backend.accelerator, backend.tracing
        self.xla = backend.name == "jax"


def first_devices(devices: list[Any], wanted: int | None, accelerator: str) -> list[Any]:
    if (wanted or 0) > len(devices):
        advice = "ask for fewer"
        if accelerator == "cpu":
            advice = "set them before the library starts, or use the command line"
        raise ScanshardError(
            f"--replicas {wanted} asks for more than the {len(devices)} {accelerator.upper()} devices here: {advice}."
        )
    return devices[:wanted]
