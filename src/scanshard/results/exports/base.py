"""What an exporter is given, and what it must offer."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from scanshard.fields.schema import Schema
from scanshard.prediction.ensemble import Member
from scanshard.prediction.inputs import Input
from scanshard.prediction.parts import Parts
from scanshard.prediction.results import Results
from scanshard.sources.base import Reject
from scanshard.support.config.options import PredictOptions, ScoreOptions


@dataclass(frozen=True)
class Request:
    """A prediction that was asked for."""

    members: Sequence[Member]
    input: Input
    options: PredictOptions
    out: str


class Exporter(Protocol):
    """Writes the models' outputs as one sort of result files, and can score such files."""

    def takes(self, schema: Schema) -> bool:
        """Whether it can write the outputs of a model that was trained on such data."""

    def check(self, request: Request) -> None:
        """Refuses what it could not write, before any model has run."""

    def needs_embeddings(self, request: Request) -> bool: ...

    def write(self, request: Request, parts: Parts, rows: Any, rejects: Sequence[Reject]) -> Results:
        """`rows` is a table of the index's columns and the outputs, for each record."""

    def score(self, truth: str, submission: str, options: ScoreOptions) -> dict[str, Any]: ...
