"""Defines `Input`, which hands records to a model in named chunks, and implements it for a dataset."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import pyarrow as pa
import pyarrow.compute as pc

from scanshard.feeding.adapters import adapter_for
from scanshard.feeding.stored import Stored
from scanshard.fields.base import Parsed
from scanshard.fields.schema import Schema
from scanshard.prediction.ensemble import Member
from scanshard.shards.dataset import Dataset
from scanshard.shards.manifest import MANIFEST, WORK_FOLDER
from scanshard.shards.volumes import StoredCase
from scanshard.sources.base import Reject
from scanshard.support import storage
from scanshard.support.config import validation
from scanshard.support.config.options import DeviceOptions
from scanshard.support.errors import ScanshardError
from scanshard.support.hashing import fingerprint
from scanshard.support.messages import log


@dataclass(frozen=True)
class Chunk:
    """Records whose outputs are stored together, such as a shard's."""

    name: str
    split: str
    records: int  # expected


class Input(Protocol):
    """A dataset, or raw input."""

    name: str
    kind: str
    fingerprints: frozenset[str]  # by which a model may know it
    key: str  # changes whenever the records of any chunk could
    schema: Schema
    options: dict[str, Any]  # that it is converted with
    facts: dict[str, Any]
    rejects: list[Reject]
    stored: Stored
    chunks: list[Chunk]
    dataset: Dataset | None

    def cases(self, chunk: Chunk, rejects: list[Reject]) -> Iterator[StoredCase]:
        """Yields each text, image or whole volume, and adds to `rejects` those that cannot be read."""

    def table(self, chunk: Chunk, rows: Sequence[dict[str, Any]]) -> pa.Table:
        """The columns of a chunk whose cases began with these rows."""

    def record(self, row: dict[str, Any]) -> Parsed:
        """Reads the one record of a row again."""

    def attachment(self, name: str) -> bytes: ...


def is_dataset(path: str) -> bool:
    """Whether the path holds a dataset, finished or not, as against raw input."""
    return storage.exists(storage.join(path, MANIFEST)) or bool(storage.list_files(storage.join(path, WORK_FOLDER)))


def refuse_raw_options(options: DeviceOptions, names: Collection[str], dataset: str) -> None:
    """Stops if an option in `names`, which only raw input takes, was given with a dataset."""
    for name in validation.given(options).keys() & names:
        flag = validation.flag(name)
        raise ScanshardError(f"{flag} is for raw input, and {dataset} is a dataset. Give it to `convert` instead.")


def require_fit(member: Member, input: Input) -> None:
    """Refuses an input that the model cannot take."""
    member.schema.require_like(input.schema, member.folder, input.name)
    rule = member.card.dataset_options.get("where")
    if rule and input.dataset and not input.options.get("where"):
        log.warning(
            "%s was trained only on files that fit '%s', and %s was converted without --where. "
            "Its answers about any other series mean nothing.",
            *(member.folder, rule, input.name),
        )


class DatasetInput:
    """Some splits of a dataset, with a chunk for each shard, or for every few volumes."""

    def __init__(self, dataset: Dataset, splits: Sequence[str]) -> None:
        dataset.require_whole(splits)
        manifest = dataset.manifest
        self._dataset, self.name, self.kind = dataset, dataset.folder, manifest.kind
        self.dataset: Dataset | None = dataset
        self.fingerprints, self.schema, self.facts = manifest.fingerprints, dataset.schema, manifest.facts
        self.rejects, self.stored, self.options = dataset.rejects(), Stored.of(dataset), manifest.options
        self.key = fingerprint([manifest.fingerprint, [shard.model_dump() for shard in dataset.shards(splits)]])
        index = dataset.index(None, splits)
        self._portions = {
            Chunk(portion.name, split, len(portion.rows)): portion
            for split in splits
            for portion in adapter_for(self.schema).portions(dataset, split, index.filter(pc.field("split") == split))
        }
        self.chunks = list(self._portions)

    def cases(self, chunk: Chunk, rejects: list[Reject]) -> Iterator[StoredCase]:
        return self._portions[chunk].cases()

    def table(self, chunk: Chunk, rows: Sequence[dict[str, Any]]) -> pa.Table:
        return self._portions[chunk].rows

    def record(self, row: dict[str, Any]) -> Parsed:
        return self._dataset.record(row)

    def attachment(self, name: str) -> bytes:
        return self._dataset.attachment(name)
