"""`manifest.json`: what a finished dataset holds. Readers trust it, never a glob."""

import re
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, NonNegativeInt, StringConstraints

from scanshard import storage
from scanshard.storage.documents import read_document

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
INDEX = "index.parquet"
REJECTS = "rejects.jsonl"
ATTACHMENTS = "attachments"
WORK_FOLDER = ".scanshard"
SHARD_NAME = re.compile(r"(train|validation|test|fold\d+)-\d{5,}-\d+\.tfrec\.gz")


def shard_name(split: str, number: int, records: int) -> str:
    return f"{split}-{number:05d}-{records}.tfrec.gz"


def _inside_folder(path: str) -> str:
    if not SHARD_NAME.fullmatch(path):
        raise ValueError("a shard's path must be a shard's name, inside the dataset's folder")
    return path


class Shard(BaseModel):
    path: Annotated[str, AfterValidator(_inside_folder)]
    records: NonNegativeInt
    bytes: NonNegativeInt
    crc32c: NonNegativeInt


class Split(BaseModel):
    records: NonNegativeInt
    groups: NonNegativeInt
    class_counts: list[NonNegativeInt]  # in the order of `classes`
    shards: list[Shard]

    @property
    def bytes(self) -> int:
        return sum(shard.bytes for shard in self.shards)


class Attachment(BaseModel):
    bytes: NonNegativeInt
    crc32c: NonNegativeInt


class Inputs(BaseModel):
    found: NonNegativeInt
    written: NonNegativeInt
    skipped: NonNegativeInt
    rejected: NonNegativeInt


class Manifest(BaseModel):
    """The content of a dataset's `manifest.json`."""

    format_version: int
    kind: str
    fingerprint: str
    classes: list[str]
    options: dict[str, Any]
    inputs: Inputs
    facts: dict[str, Any]  # whatever else the kind of data recorded
    attachments: dict[Annotated[str, StringConstraints(pattern=r"^\w[\w.-]*$")], Attachment]
    splits: dict[str, Split]

    @property
    def shards(self) -> list[Shard]:
        return [shard for split in self.splits.values() for shard in split.shards]


def read_manifest(folder: str) -> Manifest:
    remedy = "Convert the data again into another folder."
    return read_document(storage.join(folder, MANIFEST), Manifest, FORMAT_VERSION, remedy)
