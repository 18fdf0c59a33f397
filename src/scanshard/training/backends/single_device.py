"""One device of one host, for a model that is too small to be worth spreading."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

from numpy.typing import NDArray

from scanshard.models.running import Forward
from scanshard.training.backends import Backend, Batches


class SingleDevice:
    """A `Backend` that trains on the default device only. It passes all other calls on to the real backend."""

    replicas, hosts, host = 1, 1, 0

    def __init__(self, backend: Backend) -> None:
        self._backend, self.xla = backend, backend.name == "jax"

    def scope(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def distribute(self, batches: Batches, batch_size: int) -> Any:
        return batches(batch_size)

    def forward(self, model: Any) -> Forward:
        return model.predict_on_batch

    def sum_over_hosts(self, values: NDArray[Any]) -> NDArray[Any]:
        return values

    def __getattr__(self, name: str) -> Any:
        return getattr(self._backend, name)
