"""Describes `manifest.json`, which says what a finished dataset holds.

Readers take the list of shards from it, and never from the folder.
"""

import re
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, NonNegativeInt, StringConstraints

from scanshard.fields.base import Target
from scanshard.fields.classes import Class
from scanshard.fields.schema import Schema
from scanshard.support import storage
from scanshard.support.displayed import Document
from scanshard.support.storage.documents import read_document

FORMAT_VERSION = 3
_KEYED_FROM = 3
MANIFEST = "manifest.json"
INDEX = "index.parquet"
REJECTS = "rejects.jsonl"
ATTACHMENTS = "attachments"
WORK_FOLDER = ".scanshard"
MENDED = f"{WORK_FOLDER}/mended"  # mended files wait here until all are written; the manifest comes last
SHARD_NAME = re.compile(r"(train|validation|test|fold\d+)-\d{5,}-\d+\.tfrec\.gz")


def shard_name(split: str, number: int, records: int) -> str:
    return f"{split}-{number:05d}-{records}.tfrec.gz"


def _inside_folder(path: str) -> str:
    if not SHARD_NAME.fullmatch(path):
        raise ValueError("a shard's path must be a shard's name, inside the dataset's folder")
    return path


class Shard(BaseModel):
    """One file of records."""

    path: Annotated[str, AfterValidator(_inside_folder)]
    records: NonNegativeInt
    bytes: NonNegativeInt
    crc32c: NonNegativeInt


class Split(BaseModel):
    """The records that are used for one purpose, such as training."""

    records: NonNegativeInt
    groups: NonNegativeInt
    class_counts: list[NonNegativeInt]  # in the order of `classes`: each class's records, positives or known values
    shards: list[Shard]

    @property
    def bytes(self) -> int:
        return sum(shard.bytes for shard in self.shards)


class Attachment(BaseModel):
    """A file that travels with the dataset."""

    bytes: NonNegativeInt
    crc32c: NonNegativeInt


class Inputs(BaseModel):
    """What became of the inputs that were found."""

    found: NonNegativeInt
    written: NonNegativeInt
    skipped: NonNegativeInt
    rejected: NonNegativeInt


class Manifest(Document):
    """The content of a dataset's `manifest.json`."""

    model_config = ConfigDict(serialize_by_alias=True)

    format_version: int
    kind: str
    fingerprint: str  # of the records; in the first release, what `source_fingerprint` is now
    classes: list[str]
    options: dict[str, Any]
    inputs: Inputs
    facts: dict[str, Any]  # whatever else the kind of data recorded
    attachments: dict[Annotated[str, StringConstraints(pattern=r"^\w[\w.-]*$")], Attachment]
    splits: dict[str, Split]
    record_schema: Schema | None = Field(None, alias="schema")  # the first release wrote none
    reading: dict[str, str] = Field({})  # how the source was understood
    training_fingerprint: str | None = None  # of the records outside the test split
    source_fingerprint: str | None = None  # of the options and the inputs' times, when these records were first written
    former_fingerprints: dict[str, str] = Field(default={})  # of an earlier format, each with what it has become

    @property
    def fingerprints(self) -> frozenset[str]:
        """Each fingerprint by which a model or a checkpoint may know this dataset."""
        own = {self.fingerprint, self.training_fingerprint}
        own |= {former for former, now in self.former_fingerprints.items() if now in own}
        # Only a model of the first release knows its dataset by the source, which does not decide the splits.
        return frozenset(filter(None, [*own, None if self.is_keyed else self.source_fingerprint]))

    @property
    def is_keyed(self) -> bool:
        """Whether its pseudonyms were made with a key."""
        return self.format_version >= _KEYED_FROM

    @property
    def target(self) -> Target:
        return self.record_schema.target if self.record_schema else Class(names=self.classes)

    @property
    def shards(self) -> list[Shard]:
        return [shard for split in self.splits.values() for shard in split.shards]

    @classmethod
    def read(cls, folder: str) -> Self:
        remedy = "Convert the data again into another folder."
        return read_document(storage.join(folder, MANIFEST), cls, FORMAT_VERSION, remedy)
