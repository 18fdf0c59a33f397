"""Defines `Input`, which hands records to a model in named chunks, and implements it for a dataset."""

import dataclasses
import itertools
from collections.abc import Callable, Collection, Iterator, Sequence, Set
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol

import google_crc32c
import pyarrow as pa

from scanshard.feeding.preprocessing import Stored, TextPreprocessing, TransformerText
from scanshard.fields.base import Parsed
from scanshard.fields.image import Image, SlideForm
from scanshard.fields.schema import Schema
from scanshard.fields.tokens import TOKENIZER
from scanshard.fields.volume import Volume
from scanshard.prediction.ensemble import Member, telling_columns
from scanshard.shards.dataset import Dataset
from scanshard.shards.manifest import MANIFEST, WORK_FOLDER
from scanshard.shards.receipts import Receipt
from scanshard.shards.verification import explain_mismatch
from scanshard.shards.volumes import StoredCase, stored_cases
from scanshard.sources.base import Reject
from scanshard.support import storage
from scanshard.support.config import validation
from scanshard.support.config.options import DeviceOptions
from scanshard.support.errors import ScanshardError, some_of
from scanshard.support.hashing import fingerprint
from scanshard.support.messages import log
from scanshard.support.threads import usable_cores
from scanshard.training.card import read_tokenizer, schema_of
from scanshard.training.seen import Rows

VOLUMES_A_CHUNK = 8

_SAME_VIEW = 0.05


@dataclass(frozen=True)
class Chunk:
    """Records whose outputs are stored together, such as a shard's."""

    name: str
    split: str
    records: int  # expected


@dataclass(frozen=True)
class Stream:
    """The records of some chunks, on their way to the models."""

    records: Any  # a `tf.data.Dataset` of serialised Examples
    contents: Callable[[], list[Receipt]]  # each chunk's rows and rejects, once the records have been read
    guard: AbstractContextManager[None]
    rows: Callable[[Sequence[str]], Rows]  # what tells the models whether they know the records that have these ids
    explain_mismatch: Callable[[], None]  # raises the reason, if it finds one, why other records were read

    def listed(self, read: Set[str], count: int) -> list[tuple[Receipt, list[str]]]:
        """Returns each chunk's contents with their ids. Stops unless exactly those records were `read`, each once."""
        listed = [(each, each.rows["id"].to_pylist() if len(each.rows) else []) for each in self.contents()]
        if count != len(read) or read != {id for _, ids in listed for id in ids}:
            self.explain_mismatch()
            raise ScanshardError("The records that were read are not those of the input. Run the command again.")
        return listed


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
    chunks_at_once: int

    def read(self, chunks: Sequence[Chunk]) -> Stream: ...

    def cases(self, chunk: Chunk, rejects: list[Reject]) -> Iterator[StoredCase]:
        """Yields each image or volume whole, in NumPy, and adds to `rejects` those that cannot be read."""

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


def stored_for(member: Member, input: Input) -> Stored:
    """Says how this model is to decode the input. Text that another tokenizer has tokenised is tokenised again."""
    form, stored = member.card.preprocessing, dataclasses.replace(input.stored, target=None)
    if not isinstance(form, TextPreprocessing) or (
        not isinstance(form, TransformerText)
        and google_crc32c.value(input.attachment(TOKENIZER)) == form.tokenizer_crc32c
    ):
        return stored
    return dataclasses.replace(stored, tokenizer=read_tokenizer(member.folder, member.card))


def require_fit(member: Member, input: Input) -> None:
    """Refuses an input that the model cannot take."""
    wanted, given = schema_of(member.card).input, input.schema.input
    if wanted.type != given.type:
        raise ScanshardError(
            f"{member.folder} takes {wanted.type} records, and {input.name} has none. Check the two paths."
        )
    if isinstance(wanted, Volume) and isinstance(given, Volume) and not wanted.has_the_channels_of(given):
        raise ScanshardError(
            f"{member.folder} takes the channels {some_of(wanted.titles or wanted.channels, 8)}, and {input.name} has "
            f"{some_of(given.titles or given.channels, 8)}. Name each case's files as in the training data."
        )
    if isinstance(wanted, Image) and isinstance(given, Image):
        if schema_of(member.card).target.task == "mask" and (given.slide or not given.tiled):
            raise ScanshardError(
                f"{member.folder} draws masks on HuBMAP's tiles, and {input.name} has none. Use `convert hubmap`."
            )
        if wanted.slide:
            _require_same_tiles(member, wanted.slide, input)
        if given.neighbors != wanted.neighbors:
            raise ScanshardError(
                f"{member.folder} and {input.name} differ in the slices beside each slice. "
                f"Convert it as rsna with --neighbors {wanted.neighbors}."
            )
    rule = member.card.dataset_options.get("where")
    if rule and isinstance(input, DatasetInput) and not input.options.get("where"):
        log.warning(
            "%s was trained only on files that fit '%s', and %s was converted without --where. "
            "Its answers about any other series mean nothing.",
            *(member.folder, rule, input.name),
        )


def _require_same_tiles(member: Member, own: SlideForm, input: Input) -> None:
    """A tile is resized to the model's input, so it must show as much of the slide as the model's tiles did."""
    given, remedy = input.schema.slide, "Predict on the slides themselves"
    if not given:
        if schema_of(member.card).target.feature == "mask":
            raise ScanshardError(f"{member.folder} draws masks on slides, and {input.name} has none. {remedy}.")
        return
    if given.channels != own.channels or (
        given.channel_names != own.channel_names and set(given.channel_names) == set(own.channel_names)
    ):
        raise ScanshardError(
            f"{member.folder} takes other channels than {input.name} has, or in another order. {remedy}."
        )
    by_microns = bool(own.mpp and given.mpp)
    sides = [form.tile * (form.mpp if form.mpp and by_microns else form.downscale) for form in (own, given)]
    if abs(sides[0] / sides[1] - 1) > _SAME_VIEW:
        scale, unit = (f"--mpp {own.mpp:g}", "microns") if by_microns else (f"--downscale {own.downscale}", "pixels")
        raise ScanshardError(
            f"{member.folder} knows tiles that show {sides[0]:.4g} {unit} of a slide, and those of {input.name} show "
            f"{sides[1]:.4g}. {remedy}, or convert them with {scale} --tile {own.tile}."
        )


class DatasetInput:
    """Some splits of a dataset, with a chunk for each shard, or for every few volumes."""

    def __init__(self, dataset: Dataset, splits: Sequence[str]) -> None:
        dataset.require_whole(splits)
        manifest = dataset.manifest
        self.dataset, self.name, self.kind = dataset, dataset.folder, manifest.kind
        self.fingerprints, self.schema, self.facts = manifest.fingerprints, dataset.schema, manifest.facts
        self.rejects, self.stored = dataset.rejects(), Stored.of(dataset)
        self.options = manifest.options
        self.chunks = [Chunk(shard.path, name, shard.records) for name in splits for shard in dataset.shards([name])]
        self.key = fingerprint([manifest.fingerprint, [shard.model_dump() for shard in dataset.shards(splits)]])
        self.chunks_at_once = min(usable_cores(), 16)
        self._index, self._shards = dataset.index(None, splits), {shard.path: shard for shard in manifest.shards}
        counts = [chunk.records for chunk in self.chunks]
        self._first_rows = dict(zip(self.chunks, itertools.accumulate(counts, initial=0), strict=False))
        self._volumes: dict[Chunk, list[StoredCase]] = {}
        if isinstance(self.schema.input, Volume):  # a case's slabs lie in several shards
            for name, cases in ((name, stored_cases(dataset, [name])) for name in splits):
                for start in range(0, len(cases), VOLUMES_A_CHUNK):
                    own = cases[start : start + VOLUMES_A_CHUNK]
                    self._volumes[Chunk(f"{name}-{start:05d}", name, len(own))] = own
            self.chunks = list(self._volumes)

    def cases(self, chunk: Chunk, rejects: list[Reject]) -> Iterator[StoredCase]:
        if chunk in self._volumes:
            return iter(self._volumes[chunk])
        rows = self._index.slice(self._first_rows[chunk], chunk.records).to_pylist()
        return (StoredCase([row], self.dataset.record) for row in rows)

    def record(self, row: dict[str, Any]) -> Parsed:
        return self.dataset.record(row)

    def attachment(self, name: str) -> bytes:
        return self.dataset.attachment(name)

    def read(self, chunks: Sequence[Chunk]) -> Stream:
        from scanshard.feeding import reading

        shards = [self._shards[chunk.name] for chunk in chunks]
        rows = [self._index.slice(self._first_rows[chunk], chunk.records) for chunk in chunks]
        own = pa.concat_tables(rows)
        row_of = {id: row for row, id in enumerate(own["id"].to_pylist())}
        return Stream(
            reading.ShardReader(self.dataset, shards).records(),
            lambda: [Receipt([], [], each) for each in rows],
            reading.naming_damage(self.dataset, shards),
            lambda ids: telling_columns(own.take([row_of.get(id, 0) for id in ids])),  # a stray id is refused later
            lambda: explain_mismatch(self.dataset, shards),
        )
