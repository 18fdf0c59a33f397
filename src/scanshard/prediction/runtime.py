"""What runs a model. All else in `prediction` and in `results` sees a model as a function of NumPy arrays."""

from importlib import import_module
from typing import Protocol

from scanshard.models.running import Forward
from scanshard.prediction.ensemble import Member
from scanshard.support.config.options import DeviceOptions
from scanshard.support.config.validation import flag, given
from scanshard.support.errors import ScanshardError
from scanshard.training.card import Embed
from scanshard.training.encoders import Embedder


class Runtime(Protocol):
    """Opens models on some devices. Each takes what its preprocessing's `arrays` gives, and gives named outputs."""

    host: int  # this one's number; host 0 writes the results
    hosts: int
    precision: str
    backend: str
    pads: bool  # whether each batch must be full, since every new shape would be compiled

    def wait_for_hosts(self) -> None: ...

    def batch_size(self, for_each_replica: int) -> int:
        """The examples that this host gives to a model at once."""

    def predictor(self, member: Member, embed: Embed) -> Forward:
        """Gives the `output` that the task decodes, and with `embed` the `embedding`."""

    def embedder(self, embedder: Embedder) -> Forward:
        """Gives the `embedding`."""

    def logits(self, member: Member) -> Forward:
        """Gives the `logits`, in full precision."""

    def second_stage(self, member: Member) -> Forward:
        """Gives what the member's head reads."""


def require_runnable(member: Member, options: DeviceOptions) -> None:
    """Refuses a model that cannot run here, or as the options ask."""
    if member.packaged:
        if member.schema.input.needs_scipy or member.schema.target.needs_scipy:
            import_module("scipy.ndimage")  # so that a light install says what it lacks before the long part
        asked = {name: value for name, value in given(options).items() if value not in ("cpu", "float32")}
        for name in sorted(asked.keys() & {"accelerator", "tpu", "precision", "embeddings"}):
            raise ScanshardError(
                f"A package runs whole, in float32 on the CPU. Leave out {flag(name)}, or name the model's folder."
            )
