"""What is predicted: a dataset's shards, or raw input converted on the way. Either comes in named chunks."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, Protocol

import google_crc32c
import pyarrow as pa
import pyarrow.compute as pc

from scanshard import storage
from scanshard.config.options import ConvertOptions, PredictOptions
from scanshard.console import log
from scanshard.errors import RejectedInput, ScanshardError, SkippedInput, StorageError
from scanshard.prediction.ensemble import Member, has_seen
from scanshard.shards.dataset import Dataset
from scanshard.shards.encoding import as_columns, encoded_items, probed
from scanshard.shards.inputs import Listing, catalogued, dataset_fingerprint
from scanshard.shards.manifest import MANIFEST, WORK_FOLDER
from scanshard.shards.receipts import Receipt
from scanshard.sources import KINDS, open_source
from scanshard.sources.base import Item, Reject, SettlesAfterSplit, UsesAttachments
from scanshard.sources.tfrecords import OPAQUE
from scanshard.sources.tokenizer import TOKENIZER
from scanshard.threads import map_ahead, usable_cores
from scanshard.training.preprocessing import Stored

_RAW_CHUNK_RECORDS = 2000
# Options that shape a record carry over from the training data. Those that pick or label records do not.
_RECORD_OPTIONS = ("size", "neighbors", "tile", "overlap", "downscale", "region", "max_tokens", "text_column")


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


def open_input(path: str, out: str, members: Sequence[Member], options: PredictOptions) -> Input:
    if storage.exists(storage.join(path, MANIFEST)) or storage.list_files(storage.join(path, WORK_FOLDER)):
        dataset = Dataset.open(path)
        return DatasetInput(dataset, _splits(dataset, members, options.split))
    return RawInput(path, out, members[0], options)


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


def _splits(dataset: Dataset, members: Sequence[Member], split: str | None) -> list[str]:
    present, fingerprint = list(dataset.manifest.splits), dataset.manifest.fingerprint
    held_out = [name for name in present if name in {member.card.validated_on for member in members}]
    if split is None:
        is_training_data = any(member.card.dataset_fingerprint == fingerprint for member in members)
        splits = ["test"] if "test" in present else held_out if held_out and is_training_data else present
    else:
        splits = present if split == "all" else held_out if split == "validation" and held_out else [split]
    for name in splits:
        if all(has_seen(member, fingerprint, name) for member in members):
            log.warning("The model was trained on the split '%s', so its metrics there flatter it.", name)
    return splits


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
        from scanshard.training import reading

        names = [chunk.name for chunk in chunks]
        shards = [shard for shard in self.dataset.manifest.shards if shard.path in names]
        return Reading(
            reading.records(self.dataset, shards),
            lambda: [Receipt([], [], self._index.filter(pc.field("shard") == name)) for name in names],
            reading.naming_damage(self.dataset, shards),
        )


class RawInput:
    """Reads with the same code as `convert`, in this process, and keeps nothing on disk."""

    chunks_at_once = 1

    def __init__(self, path: str, out: str, member: Member, options: PredictOptions) -> None:
        card = member.card
        self.name, self.kind = path, options.kind or card.kind
        if self.kind not in KINDS and not options.kind:  # a model's file must not choose what is imported
            raise ScanshardError(f"{member.folder} was trained on the custom kind '{card.kind}'. Name it with --kind.")
        shaping = {name: card.dataset_options[name] for name in _RECORD_OPTIONS if name in card.dataset_options}
        if card.dataset_options.get("tiles") == "all":
            shaping["tiles"] = "all"
        if card.preprocessing.input == "text":
            shaping["tokenizer"] = storage.join(member.folder, TOKENIZER)
        convert_options = dataclasses.replace(ConvertOptions(), **shaping)
        listing = Listing.of(path, out)
        self._ahead = max(usable_cores(), storage.requests_ahead(path))
        catalog = catalogued(
            self.kind,
            listing,
            convert_options,
            lambda function, files, _: map_ahead(
                lambda file: probed(function, listing.root, file.path), files, self._ahead
            ),
        )
        self.fingerprint = dataset_fingerprint(self.kind, listing, convert_options)
        self.classes, self.facts, self.rejects = catalog.classes, catalog.facts, catalog.rejects
        self._attachments, self.neighbors = (catalog.attachments, convert_options.neighbors * (self.kind == "rsna"))
        self._source = open_source(self.kind, listing.root, convert_options)
        if isinstance(self._source, SettlesAfterSplit):
            self._source.settle(catalog)
        if isinstance(self._source, UsesAttachments):
            self._source.use(catalog.attachments)
        self.stored = Stored(frozenset(), None) if TOKENIZER in catalog.attachments else Stored.anything()
        self._items = self._chunked(catalog.items, options.split)
        self.chunks = [
            Chunk(name, name.partition("-")[0], sum(item.records for item in items))
            for name, items in self._items.items()
        ]

    def attachment(self, name: str) -> bytes:
        return self._attachments[name]

    def _chunked(self, items: Sequence[Item], split: str | None) -> dict[str, list[Item]]:
        present = {item.split or "train" for item in items}
        wanted = present if split == "all" or (split is None and "test" not in present) else {split or "test"}
        if not wanted & present:
            raise ScanshardError(
                f"{self.name} has no '{split}' input. Choose a --split from: {', '.join(sorted(present))}."
            )
        chunks: dict[str, list[Item]] = {}
        records = 0
        for item in items:
            if (name := item.split or "train") in wanted:
                chunks.setdefault(f"{name}-{records // _RAW_CHUNK_RECORDS:05d}", []).append(item)
                records += item.records
        return chunks

    def read(self, chunks: Sequence[Chunk]) -> Reading:
        import tensorflow as tf

        (chunk,) = chunks
        rows, rejects, faults = [], [], []

        def payloads() -> Iterator[bytes]:
            try:
                for item, records in encoded_items(self._source, self._items[chunk.name], self._ahead):
                    try:
                        for row, payload in records:
                            rows.append(row | {"split": chunk.split})
                            yield payload
                    except (RejectedInput, SkippedInput) as error:
                        rejects.append(Reject.of(item.path, error))
            except StorageError as error:
                faults.append(error)  # TensorFlow would bury it in one of its own

        def contents() -> list[Receipt]:
            if faults:
                raise faults[0]
            return [Receipt([], rejects, pa.table(as_columns(rows)))]

        records = tf.data.Dataset.from_generator(payloads, output_signature=tf.TensorSpec([], tf.string))
        return Reading(records, contents, nullcontext())
