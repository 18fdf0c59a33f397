"""What `submit` gives to the service that runs a pipeline, and what it asks of that."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from typing import Any, NamedTuple, NoReturn, Protocol
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

import yaml

from scanshard.components.plumbing import failures_in
from scanshard.support import storage
from scanshard.support.errors import ScanshardError, one_line
from scanshard.support.vertex_api import NEEDS_EXTRA

POLL_SECONDS = 20.0


class Cron(NamedTuple):
    """When a run recurs."""

    fields: str  # five, from the minute to the day of the week
    zone: str | None
    first: datetime


def parse_schedule(text: str) -> Cron:
    """
    >>> parse_schedule("TZ=Europe/Paris 30 2  * * *")[:2]
    ('30 2 * * *', 'Europe/Paris')
    """
    try:
        from cronsim import CronSim, CronSimError
    except ImportError as error:
        raise ScanshardError(NEEDS_EXTRA) from error
    words = text.split()
    zone = words.pop(0).partition("=")[2] if words and re.match("(CRON_)?TZ=", words[0]) else None
    try:
        if len(words) != 5:
            raise ValueError("it needs five fields")
        return Cron(" ".join(words), zone, next(CronSim(" ".join(words), datetime.now(ZoneInfo(zone or "UTC")))))
    except (CronSimError, ValueError, StopIteration, ZoneInfoNotFoundError) as error:
        raise ScanshardError(
            f"--schedule cannot be '{text}' ({one_line(error)}). Write minute, hour, day, month and weekday in quotes, "
            "as in '0 2 * * *' for 02:00 UTC."
        ) from error


@dataclass(frozen=True)
class Run:
    """A compiled pipeline that is to be started."""

    name: str
    id: str
    package: str  # as `compile` writes it
    output: str
    cron: Cron | None

    @cached_property
    def documents(self) -> list[dict[str, Any]]:
        """The spec, and for Kubeflow what it asks of Kubernetes."""
        return list(yaml.load_all(self.package, yaml.CSafeLoader))

    @property
    def spec(self) -> dict[str, Any]:
        return self.documents[0]

    @property
    def parameters(self) -> dict[str, Any]:
        """The defaults are passed too, since an experiment shows only what a run was given."""
        declared = self.spec["root"]["inputDefinitions"]["parameters"]
        return {
            name: int(each["defaultValue"]) if each["parameterType"] == "NUMBER_INTEGER" else each["defaultValue"]
            for name, each in declared.items()
        }

    def fail(self, ending: str, reasons: Sequence[str], links: Sequence[str]) -> NoReturn:
        """Gives what the steps themselves said, or else the service's `reasons`."""
        own = failures_in(self.output) if storage.is_remote(self.output) else []
        raise ScanshardError("\n  ".join([f"The run {ending}.", *(own or reasons or ["No reason was given."]), *links]))


class Service(Protocol):
    """Vertex AI Pipelines, or Kubeflow Pipelines."""

    def request(self, run: Run) -> dict[str, Any]:
        """What starts the run or its schedule. This needs no network."""

    def start(self, run: Run) -> str:
        """Returns a link to the run."""

    def schedule(self, run: Run) -> str:
        """Replaces any schedule of the run's name, and returns a link."""

    def follow(self, run: Run, link: str) -> None:
        """Waits for the run that was started, and raises unless it succeeds."""
