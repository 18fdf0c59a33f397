"""Raw files as the input of a prediction, converted on the way."""

import dataclasses
import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from typing import Any, Self

import numpy as np
import pyarrow as pa

from scanshard.cases.catalog import with_pseudonyms
from scanshard.feeding.preprocessing import Preprocessing
from scanshard.feeding.readers import Chunk
from scanshard.feeding.stored import Stored
from scanshard.feeding.volumes import VOLUMES_A_CHUNK
from scanshard.fields.base import Parsed
from scanshard.fields.tokens import TOKENIZER
from scanshard.fields.volume import Volume
from scanshard.formats.records.example import decode_example
from scanshard.prediction.ensemble import Member
from scanshard.prediction.inputs import Input
from scanshard.prediction.raw_options import convert_options, kind_for
from scanshard.prediction.raw_reading import Read, Reader
from scanshard.shards.encoding import encoded_items
from scanshard.shards.identity import Loader, side_files
from scanshard.shards.inputs import Listing, Prober, catalogued, shaping_options, source_fingerprint
from scanshard.shards.item_batch import digest
from scanshard.shards.schemas import completed_schema
from scanshard.shards.source_files import hidden_sources
from scanshard.shards.summary import describe_reading
from scanshard.shards.volumes import Row, StoredCase
from scanshard.sources import open_source
from scanshard.sources.base import Reject, SettlesAfterSplit, UsesAttachments
from scanshard.sources.items import Item, each_item, items_of
from scanshard.support import masking
from scanshard.support.config.options import ConvertOptions, EmbedOptions
from scanshard.support.errors import RejectedInput, ScanshardError, SkippedInput
from scanshard.support.hashing import digests, fingerprint
from scanshard.support.messages import counted, log
from scanshard.support.pseudonyms import users_key
from scanshard.support.storage.files import Files

_RAW_CHUNK_RECORDS = 2000


def _in_memory(records: Sequence[Read]) -> StoredCase:
    features = {each.row["id"]: each.features for each in records}
    return StoredCase([each.row for each in records], lambda row: features[row["id"]](), prepared=records[0].prepared)


class RawInput(Input):
    """Reads with the same code as `convert`, and keeps nothing on disk."""

    @classmethod
    def for_model(
        cls, path: str, out: str, member: Member, options: EmbedOptions, is_output: Callable[[str], bool]
    ) -> Self:
        """Reads the files as the model's training data was read."""
        kind = kind_for(member, options)
        return cls(path, out, kind, convert_options(kind, member, options), options.split, is_output)

    def __init__(
        self,
        path: str,
        out: str,
        kind: str,
        options: ConvertOptions,
        split: str | None,
        is_output: Callable[[str], bool],
        *,
        listing: Listing | None = None,
        probe: Callable[..., Iterator[Any]] | None = None,
        threads: int | None = None,
    ) -> None:
        """`is_output` tells the files in `out` that are no input, in case that folder lies inside `path`.

        A `probe` is called as `Reader.probed` is, with that function before its arguments.
        """
        listing = self._listing = listing or Listing.of(path, out, is_output, options)
        self.name, self.root, self.kind, self.converting = path, listing.root, kind, options
        self._reader, self._forms = Reader(kind, listing.root, options, threads), list[Preprocessing]()
        catalog, self.table = catalogued(kind, listing, options, partial(self._probe, probe), is_split=False)
        self._masked, self._key = masking.current(), users_key()
        self.fingerprints = frozenset([source_fingerprint(self.kind, listing, options)])
        self.options, self.facts, self.rejects = shaping_options(options), catalog.facts, catalog.rejects
        self.attachments, self.why_empty = catalog.attachments, catalog.why_empty
        self.attachment, self.record = catalog.attachments.__getitem__, self._record
        self.schema = completed_schema(
            catalog.schema, catalog.classes, self.options, catalog.facts, catalog.attachments, None
        )
        is_guessed = catalog.reading.keys() & {"Labels", "Masks", "Cases", "Scale", "Ids"}
        if options.cases or options.labels or options.where or is_guessed:
            catalog.reading.pop("Splits", None)
            log.info("%s", describe_reading(self.kind, path, catalog))
        self.source = open_source(self.kind, listing.root, options)
        self.takes_labels = "labels" not in getattr(self.source, "applies", ["labels"])  # a user's kind, from a table
        if isinstance(self.source, SettlesAfterSplit):
            self.source.settle(catalog)
        if isinstance(self.source, UsesAttachments):
            self.source.use(catalog.attachments)
        self.stored = Stored(frozenset(), None) if TOKENIZER in catalog.attachments else Stored.anything()
        self.every = list(each_item(with_pseudonyms(kind, catalog.columns, self._key)))
        wanted = self._wanted(self.every, split or ("all" if options.labels or catalog.predicts_all else None))
        self._are_volumes = isinstance(self.schema.input, Volume)  # whose slabs are one example, and stay together
        by_case = itertools.groupby(wanted, lambda item: item.path)
        self.pieces = [list(own) for _, own in by_case] if self._are_volumes else [[item] for item in wanted]
        divided = list(self.divided(self.pieces))
        self.chunks, self._items = [chunk for chunk, _ in divided], {chunk.name: own for chunk, own in divided}
        self._sides = listing.files.take(side_files(self.kind, catalog, listing.files))
        self.side_files = self._sides.paths

    @cached_property
    def key(self) -> str:  # type: ignore[override]
        # Without the pseudonyms, since another machine may go on under another key.
        chosen = items_of(
            dataclasses.replace(item, group="", units={}) for items in self._items.values() for item in items
        )
        shared = [list(self._sides), digests(self.attachments)]
        load = Loader(self.kind, self.converting, chosen, self._listing.files, shared)
        rows = np.split(np.arange(len(chosen)), np.cumsum([len(items) for items in self._items.values()]))
        each = zip(self._items, rows, strict=False)
        return fingerprint({name: digest(load(own).as_json()) for name, own in each})

    def _probe(self, through: Any, function: Prober, files: Files, _: int | None, arguments: dict[str, Any]) -> Any:
        run = partial(through, self._reader.probed) if through else self._reader.probed
        return run(function, self.root, [file.path for file in files], arguments)

    def expect(self, forms: Sequence[Preprocessing]) -> None:
        self._forms = [form for at, form in enumerate(forms) if form.is_made_by_workers and form not in forms[:at]]

    def all_rejects(self, rows: pa.Table, failures: Sequence[Reject]) -> list[Reject]:
        """Adds the inputs that were read without a fault and gave nothing, as a slide of bare glass does."""
        known = {*(rows["input"].unique().to_pylist() if len(rows) else ()), *(each.path for each in failures)}
        paths = {self._masked(item.path) for items in self._items.values() for item in items} - known
        return super().all_rejects(rows, [*failures, *(Reject(path, "skipped", self.why_empty) for path in paths)])

    def _record(self, row: Row) -> Parsed:
        items = [item for own in self._items.values() for item in own if self._masked(item.path) == row["input"]]
        records = (record for _, own in encoded_items(self.source, items, self.converting, 1) for record in own)
        return decode_example(next(payload for found, payload in records if found["id"] == row["id"]))

    def _wanted(self, items: Sequence[Item], split: str | None) -> list[Item]:
        present = {item.split or "train" for item in items}
        wanted = present if split == "all" or (split is None and "test" not in present) else {split or "test"}
        if not wanted & present:
            raise ScanshardError(
                f"{self.name} has no '{split}' input. Choose a --split from: {', '.join(sorted(present))}."
            )
        if split is None and (left_out := {item.path for item in items if (item.split or "train") not in wanted}):
            log.info(
                "Only test and unlabelled inputs are predicted, which leaves out %s. Add --split all for those.",
                counted(len(left_out), "input"),
            )
        return [item for item in items if (item.split or "train") in wanted]

    def divided(
        self, pieces: Sequence[list[Item]], more: Callable[[Item], Row] = lambda _: {}
    ) -> Iterator[tuple[Chunk, list[Item]]]:
        """Makes chunks of some pieces, and yields each with its items. `more` gives further cells of an item's rows."""
        items, counts, done = defaultdict[str, list[Item]](list), Counter[str](), 0
        most = VOLUMES_A_CHUNK if self._are_volumes else _RAW_CHUNK_RECORDS
        for own in pieces:
            name, count = f"{own[0].split or 'train'}-{done // most:05d}", 1 if self._are_volumes else own[0].records
            items[name] += own
            counts[name] += count
            done += count
        for name, own in items.items():
            split, rejects = name.partition("-")[0], list[Reject]()
            cases = partial(self._cases, more, own, split, rejects)
            yield Chunk(name, split, counts[name], cases, rejects=rejects), own

    def _cases(
        self, more: Callable[[Item], Row], items: Sequence[Item], split: str, rejects: list[Reject]
    ) -> Iterator[StoredCase]:
        found = self._reader.records(self.source, items, self._forms)
        for path, parts in itertools.groupby(found, lambda pair: pair[0].path):
            held: list[Read] = []
            try:
                for item, read in ((item, read) for item, own in parts for read in own):
                    held.append(read._replace(row=self._shown(read.row) | more(item) | {"split": split}))
                    if self.schema.input.is_whole([each.row for each in held]):
                        yield _in_memory(held)
                        held = []
            except (RejectedInput, SkippedInput) as error:
                reject = Reject.of(path, error)
                rejects.append(Reject(self._masked(path), reject.status, self._masked(reject.reason)))

    def _shown(self, row: Row) -> Row:
        """The row is stored with the outputs, so its paths must name no patient."""
        if not self._masked:
            return row
        files = {"source_files": hidden_sources(row["source_files"], self._key)} if "source_files" in row else {}
        return {**row, "input": self._masked(row["input"]), **files}
