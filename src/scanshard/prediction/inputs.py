"""Defines `Input`, which hands records to a model in named chunks, and implements it for a dataset."""

import shlex
from collections.abc import Callable, Collection, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from scanshard.feeding.adapters import adapter_for
from scanshard.feeding.preprocessing import Preprocessing
from scanshard.feeding.readers import Chunk
from scanshard.feeding.stored import Stored
from scanshard.fields.base import Parsed
from scanshard.fields.schema import Schema
from scanshard.models.running import Arrays
from scanshard.prediction.ensemble import Member
from scanshard.prediction.runtime import Runtime
from scanshard.shards.dataset import Dataset
from scanshard.shards.manifest import MANIFEST, WORK_FOLDER
from scanshard.shards.volumes import Row, StoredCase
from scanshard.sources.base import Reject
from scanshard.support import storage
from scanshard.support.config import validation
from scanshard.support.config.options import DeviceOptions
from scanshard.support.errors import ScanshardError
from scanshard.support.hashing import fingerprint
from scanshard.support.messages import counted, log
from scanshard.training.chunk_store import ChunkStore, Kept, Parts


class Input:
    """A dataset, or raw input."""

    name: str
    kind: str
    fingerprints: frozenset[str]  # by which a model may know it
    key: str  # changes whenever the records of any chunk could
    schema: Schema
    options: dict[str, Any]  # that it is converted with
    facts: dict[str, Any]
    rejects: list[Reject]  # that are known before any chunk is read
    stored: Stored
    chunks: list[Chunk]
    record: Callable[[Row], Parsed]  # reads the one record of a row again
    attachment: Callable[[str], bytes]
    dataset: Dataset | None = None
    embedded: Callable[[StoredCase], Arrays] | None = None  # gives a head its input, if the encoder has run already
    shares_ids = True  # whether a patient's id means the same person here as in a model's training data
    rivals: Sequence[Member] = ()  # other models, whose training data is not to be scored either

    def begin(self, parts: Parts, *, is_running: bool) -> None:
        """The first host calls this once it has the lock."""
        if is_running:
            parts.claim()
            parts.delete_others()

    def end(self) -> None:
        """The first host calls this once all have stored their share."""

    def expect(self, forms: Sequence[Preprocessing]) -> None:
        """Says how the cases will be preprocessed, so that whoever reads them can do that too."""

    def share(self, store: ChunkStore, runtime: Runtime) -> list[Chunk]:
        """The chunks that this host has yet to store."""
        if written := store.written():
            log.info("Resuming: %d of %s are finished.", len(written), counted(len(self.chunks), "shard"))
        return [own for own in self.chunks[runtime.host :: runtime.hosts] if store.file_of(own.name) not in written]

    def keep(self, store: ChunkStore, chunk: Chunk, rows: pa.Table, kept: Sequence[Kept]) -> None:
        store.write(chunk.name, rows, chunk.rejects, kept)

    def collect(self, parts: Parts) -> tuple[pa.Table, list[Reject]]:
        """The stored rows in the order of their ids, and every input that has none."""
        rows, failures = parts.collect([chunk.name for chunk in self.chunks])
        return rows, self.all_rejects(rows, failures)

    def all_rejects(self, rows: pa.Table, failures: Sequence[Reject]) -> list[Reject]:
        """Every input that gave no record, once the others' `rows` and the `failures` of reading are known."""
        return sorted([*self.rejects, *failures], key=lambda reject: reject.path)


def is_dataset(path: str) -> bool:
    """Whether the path holds a dataset, finished or not, as against raw input."""
    return storage.exists(storage.join(path, MANIFEST)) or bool(storage.list_files(storage.join(path, WORK_FOLDER)))


def refuse_raw_options(options: DeviceOptions, names: Collection[str], dataset: str) -> None:
    """Stops if an option in `names`, which only raw input takes, was given with a dataset."""
    for name in validation.given(options).keys() & names:
        flag = validation.flag(name)
        raise ScanshardError(f"{flag} is for raw input, and {dataset} is a dataset. Give it to `convert` instead.")


def require_fit(member: Member, input: Input, *, insists: bool = False) -> None:
    """Refuses an input that the model cannot take."""
    member.schema.require_like(input.schema, member.folder, input.name)
    rule = member.card.dataset_options.get("where")
    if rule and input.dataset and not input.options.get("where") and not insists:
        raise ScanshardError(
            f"{member.folder} was trained only on files that fit '{rule}', and {input.name} was converted without "
            f"--where. Convert it with --where {shlex.quote(rule)}, or add --any-input if it holds only such files."
        )


class DatasetInput(Input):
    """Some splits of a dataset, with a chunk for each shard, or for every few volumes."""

    def __init__(self, dataset: Dataset, splits: Sequence[str]) -> None:
        dataset.require_whole(splits)
        manifest, index = dataset.manifest, dataset.index(None, splits)
        self.dataset, self.name, self.kind = dataset, dataset.folder, manifest.kind
        self.fingerprints, self.schema, self.facts = manifest.fingerprints, dataset.schema, manifest.facts
        self.rejects, self.stored, self.options = dataset.rejects(), Stored.of(dataset), manifest.options
        self.record, self.attachment = dataset.record, dataset.attachment
        self.key = fingerprint([manifest.fingerprint, [shard.model_dump() for shard in dataset.shards(splits)]])
        self.chunks = [
            chunk
            for split in splits
            for chunk in adapter_for(self.schema).chunks(dataset, split, index.filter(pc.field("split") == split))
        ]
