"""Raw files as the input of a prediction, converted on the way."""

import dataclasses
from collections.abc import Iterator, Sequence
from contextlib import nullcontext

import pyarrow as pa

from scanshard import storage
from scanshard.config.options import ConvertOptions, PredictOptions
from scanshard.feeding.preprocessing import Stored
from scanshard.prediction.ensemble import Member
from scanshard.prediction.inputs import Chunk, Reading
from scanshard.shards.encoding import as_columns, encoded_items, probed
from scanshard.shards.inputs import Listing, catalogued, dataset_fingerprint
from scanshard.shards.receipts import Receipt
from scanshard.sources import KINDS, open_source
from scanshard.sources.base import Item, Reject, SettlesAfterSplit, UsesAttachments
from scanshard.sources.tokenizer import TOKENIZER
from scanshard.support.errors import RejectedInput, ScanshardError, SkippedInput, StorageError
from scanshard.support.threads import map_ahead, usable_cores

_RAW_CHUNK_RECORDS = 2000
# Options that shape a record carry over from the training data. Those that pick or label records do not.
_RECORD_OPTIONS = ("size", "neighbors", "tile", "overlap", "downscale", "region", "max_tokens", "text_column")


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
        self._attachments = catalog.attachments
        self.neighbors = convert_options.neighbors if self.kind == "rsna" else 0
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
