"""What is predicted, in named chunks: the protocol, and a dataset's shards behind it."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol

import google_crc32c
import pyarrow.compute as pc

from scanshard import storage
from scanshard.feeding.preprocessing import Stored
from scanshard.prediction.ensemble import Member
from scanshard.shards.dataset import Dataset
from scanshard.shards.receipts import Receipt
from scanshard.sources.base import OPAQUE, Reject
from scanshard.sources.tokenizer import TOKENIZER
from scanshard.support.errors import ScanshardError
from scanshard.support.threads import usable_cores


@dataclass(frozen=True)
class Chunk:
    name: str
    split: str
    records: int  # expected


@dataclass(frozen=True)
class Reading:
    records: Any  # a `tf.data.Dataset` of serialised Examples
    contents: Callable[[], list[Receipt]]  # each chunk's rows and rejects, once the records have been read
    guard: AbstractContextManager[None]


class Input(Protocol):
    name: str
    kind: str
    fingerprint: str
    classes: list[str]
    facts: dict[str, Any]
    rejects: list[Reject]
    stored: Stored
    neighbors: int
    chunks: list[Chunk]
    chunks_at_once: int

    def read(self, chunks: Sequence[Chunk]) -> Reading: ...

    def attachment(self, name: str) -> bytes: ...


def require_fit(member: Member, input: Input) -> None:
    preprocessing = member.card.preprocessing
    if (preprocessing.input == "text") == bool(input.stored.dtypes) or input.facts.get("layout") == OPAQUE:
        raise ScanshardError(
            f"{member.folder} takes {preprocessing.input} records, and {input.name} has none. Check the two paths."
        )
    if preprocessing.input == "text":
        if google_crc32c.value(input.attachment(TOKENIZER)) != preprocessing.tokenizer_crc32c:
            raise ScanshardError(
                f"{input.name} was tokenised otherwise than the model's training data. "
                f"Convert it with --tokenizer {storage.join(member.folder, TOKENIZER)}, or predict on the table itself."
            )
        return
    if member.card.task == "segment" and "test_slides" not in input.facts:
        raise ScanshardError(f"{member.folder} draws masks on slides, and {input.name} has none. Use `convert hubmap`.")
    neighbors = member.card.dataset_options.get("neighbors", 0)
    if input.neighbors != neighbors:
        raise ScanshardError(
            f"{member.folder} and {input.name} differ in the slices beside each slice. "
            f"Convert it as rsna with --neighbors {neighbors}."
        )


class DatasetInput:
    def __init__(self, dataset: Dataset, splits: Sequence[str]) -> None:
        dataset.require_whole(splits)
        manifest = dataset.manifest
        self.dataset, self.name, self.kind = dataset, dataset.folder, manifest.kind
        self.fingerprint, self.classes, self.facts = manifest.fingerprint, manifest.classes, manifest.facts
        self.rejects, self.stored = dataset.rejects(), Stored.of(dataset)
        self.neighbors = manifest.options.get("neighbors", 0)
        self.chunks = [Chunk(shard.path, name, shard.records) for name in splits for shard in dataset.shards([name])]
        self.chunks_at_once = min(usable_cores(), 16)
        self._index = dataset.index(None, splits)

    def attachment(self, name: str) -> bytes:
        return self.dataset.attachment(name)

    def read(self, chunks: Sequence[Chunk]) -> Reading:
        from scanshard.feeding import reading

        names = [chunk.name for chunk in chunks]
        shards = [shard for shard in self.dataset.manifest.shards if shard.path in names]
        return Reading(
            reading.records(self.dataset, shards),
            lambda: [Receipt([], [], self._index.filter(pc.field("shard") == name)) for name in names],
            reading.naming_damage(self.dataset, shards),
        )
