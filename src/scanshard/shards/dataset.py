"""A finished dataset, opened for reading."""

import itertools
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Self

import google_crc32c
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from google.protobuf.message import DecodeError
from numpy.typing import NDArray

from scanshard.fields.base import Truth
from scanshard.fields.schema import Schema
from scanshard.formats.records.alignment import are_aligned, members_reached
from scanshard.formats.records.example import decode_example
from scanshard.formats.records.framing import DamagedRecords, unpack_record
from scanshard.shards.manifest import ATTACHMENTS, INDEX, MANIFEST, MENDED, REJECTS, WORK_FOLDER, Manifest, Shard
from scanshard.shards.receipts import open_parquet
from scanshard.shards.shard_check import blame
from scanshard.sources.base import Reject
from scanshard.support import storage
from scanshard.support.errors import MissingFileError, ScanshardError, did_you_mean, one_line
from scanshard.support.threads import map_ahead

REPAIR = "Delete what is damaged and run the same `scanshard convert` again: it rewrites only what is missing."
FIRST_SLICE = "first_slice"

_CHECKED_BYTES = 1e9  # on a disk; taking the checksums of more would delay every reader noticeably


def leading_rows(index: pa.Table, schema: Schema) -> pa.Table:
    """Returns one row for each example. A volume of several slabs keeps only its first row."""
    return schema.input.leading(index)


def read_index(path: str, columns: Sequence[str] | None) -> pa.Table:
    try:
        file = open_parquet(path)
        return file.read([name for name in file.schema_arrow.names if columns is None or name in columns])
    except MissingFileError as error:
        raise MissingFileError(f"{path} is missing. Run the same `scanshard convert` again to write it.") from error
    except MemoryError:  # Arrow's own is an `ArrowException` too, and says nothing about the file
        raise
    except (pa.ArrowException, OSError, ValueError) as error:
        raise ScanshardError(f"{path} is damaged ({one_line(error)}). {REPAIR}") from error


def _size_problems(shards: Iterable[Shard], files: Iterable[storage.FileInfo]) -> dict[str, str]:
    sizes = {file.path: file.size for file in files}
    return {
        shard.path: f"has {sizes[shard.path]:,} bytes instead of {shard.bytes:,}"
        if shard.path in sizes
        else "is missing"
        for shard in shards
        if sizes.get(shard.path) != shard.bytes
    }


@dataclass(frozen=True)
class Dataset:
    """A dataset's folder with its manifest."""

    folder: str
    manifest: Manifest

    @classmethod
    def open(cls, dataset: storage.AnyPath) -> Self:
        folder = storage.absolute(dataset)
        if storage.exists(storage.join(folder, MANIFEST)):
            return cls(folder, Manifest.read(folder))
        if storage.list_files(storage.join(folder, WORK_FOLDER)):
            raise ScanshardError(
                f"{folder} is an unfinished dataset: it has no {MANIFEST}. "
                "Run the same `scanshard convert` again to finish it."
            )
        raise ScanshardError(
            f"{folder} is not a dataset: it has no {MANIFEST}. Check the path, or make one with `scanshard convert`."
        )

    @cached_property
    def schema(self) -> Schema:
        from scanshard.shards.upgrade import schema_of_dataset

        return self.manifest.record_schema or schema_of_dataset(self)

    def truth(self, splits: Sequence[str]) -> Truth:
        """The labels of the splits' examples, in the order of the index."""
        return self.schema.target.stacked(self.examples(["label"], splits)["label"].to_pylist())

    def examples(self, columns: Sequence[str] | None = None, splits: Sequence[str] | None = None) -> pa.Table:
        """As `index`, with one row for each volume however many records it takes."""
        parts = list(self.schema.input.part_columns)
        rows = leading_rows(self.index(None if columns is None else [*parts, *columns], splits), self.schema)
        return rows if columns is None else rows.drop_columns(parts)

    def path(self, name: str) -> str:
        return storage.join(self.folder, name)

    def splits_named(self, given: str | Sequence[str]) -> list[str]:
        """Takes one split or several, as a list or joined by commas, and checks that their shards are all there."""
        splits = list(dict.fromkeys(map(str.strip, given.split(",") if isinstance(given, str) else given)))
        self.require_whole(splits or [""])
        return splits

    def shards(self, splits: Iterable[str]) -> list[Shard]:
        known = self.manifest.splits
        for split in splits:
            if split not in known:
                raise ScanshardError(f"{self.folder} has no split '{split}'. {did_you_mean(split, known)}")
        return [shard for split in splits for shard in known[split].shards]

    def size_problems(self, shards: Iterable[Shard]) -> dict[str, str]:
        """What is wrong with each shard that is missing or of the wrong size."""
        return _size_problems(shards, storage.list_files(self.folder))

    def is_whole(self) -> bool:
        """Whether all its files are there, and each shard has the right size."""
        names = [INDEX, REJECTS, *(f"{ATTACHMENTS}/{name}" for name in self.manifest.attachments)]
        return all(map(storage.exists, map(self.path, names))) and not self.size_problems(self.manifest.shards)

    def require_whole(self, splits: Sequence[str]) -> None:
        """Checks the shards before they are read, since TensorFlow takes a cut or a stale one without complaint."""
        shards = self.shards(splits)
        is_quick = storage.is_remote(self.folder) or sum(shard.bytes for shard in shards) <= _CHECKED_BYTES
        self.check_files(shards, checksums=is_quick)  # a bucket's listing has the checksums

    def check_files(self, shards: Sequence[Shard], *, checksums: bool) -> None:
        """Stops if a shard is missing, has the wrong size or, with `checksums`, fails its checksum."""
        files = storage.list_files(self.folder)
        problems = _size_problems(shards, files)
        if checksums and not problems:
            found = {file.path: file.crc32c for file in files if isinstance(file, storage.ChecksummedFile)}
            found |= {each.path: storage.checksum(self.path(each.path)) for each in shards if each.path not in found}
            problems = {shard.path: "fails its checksum" for shard in shards if found[shard.path] != shard.crc32c}
        for name, problem in problems.items():
            self.require_unchanged()
            raise ScanshardError(f"{self.path(name)} {problem}. {REPAIR}")

    def require_unchanged(self) -> None:
        """Files that another conversion has replaced would look damaged, so rule that out before saying so."""
        if storage.exists(self.path(f"{MENDED}/{MANIFEST}")):
            raise ScanshardError(f"{self.folder} is half mended. Run the same `scanshard convert` again to finish it.")
        if Dataset.open(self.folder).manifest.shards != self.manifest.shards:
            raise ScanshardError(f"{self.folder} has been converted again since it was opened. Open it again.")

    def cut_short(self, shards: Iterable[Shard]) -> dict[str, list[int]]:
        """Finds the shards that stock TensorFlow stops reading early, and gives the lengths of the records it misses.

        Only the first two releases wrote such shards. They are intact, and other readers get all their records.
        """
        doubtful = [(shard.path, self._unaligned[shard.path]) for shard in shards if shard.path in self._unaligned]

        def missed(name: str, lengths: NDArray[np.int64]) -> tuple[str, list[int]]:
            return name, lengths[members_reached(lengths, partial(storage.read_bytes, self.path(name))) :].tolist()

        found = map_ahead(lambda each: missed(*each), doubtful, storage.requests_ahead(self.folder))
        return {name: lengths for name, lengths in found if lengths}

    @cached_property
    def _unaligned(self) -> dict[str, NDArray[np.int64]]:
        """The lengths of the records of each shard in which they are not aligned."""
        shards, lengths = self.manifest.shards, self.index(["length"], list(self.manifest.splits))["length"].to_numpy()
        by_shard = zip(shards, np.split(lengths, np.cumsum([shard.records for shard in shards])), strict=False)
        # An index that disagrees with the manifest tells nothing here. Reading or verifying will name it.
        return {shard.path: own for shard, own in by_shard if not are_aligned(own) and own.sum() == shard.bytes}

    def index(self, columns: Sequence[str] | None = None, splits: Sequence[str] | None = None) -> pa.Table:
        """The index, in the order of the shards' records. Columns that it lacks are left out."""
        table = read_index(self.path(INDEX), None if columns is None else [*columns, "split"])
        if splits is not None:
            table = pa.concat_tables([table.filter(pc.field("split") == split) for split in splits])
        return table if columns is None else table.select([name for name in columns if name in table.column_names])

    def column(self, name: str, splits: Sequence[str]) -> pa.ChunkedArray:
        found = self.examples([name], splits)
        if name not in found.column_names:
            known = did_you_mean(name, self.index().column_names)
            raise ScanshardError(f"The index of {self.folder} has no column '{name}'. {known}")
        return found[name]

    def attachment(self, name: str) -> bytes:
        path = self.path(f"{ATTACHMENTS}/{name}")
        content = storage.read_bytes(path) if storage.exists(path) else None
        if content is None or google_crc32c.value(content) != self.manifest.attachments[name].crc32c:
            raise ScanshardError(f"{path} is missing or fails its checksum. {REPAIR}")
        return content

    def rejects(self) -> list[Reject]:
        path = self.path(REJECTS)
        try:
            return [Reject(**json.loads(line)) for line in storage.read_bytes(path).split(b"\n") if line]
        except (TypeError, ValueError) as error:
            raise ScanshardError(f"{path} is damaged. {REPAIR}") from error

    def record(self, row: dict[str, Any]) -> dict[str, list[Any]]:
        try:
            return decode_example(self.payload(row))
        except DecodeError:  # kept byte for byte by `convert tfrecords`, and no Example
            return {}

    def payload(self, row: dict[str, Any]) -> bytes:
        """The record behind a row of the index, fetched by one ranged read."""
        if row["shard"] not in {shard.path for shard in self.manifest.shards}:
            raise ScanshardError(f"{self.path(INDEX)} names a shard that the manifest lacks. {REPAIR}")
        (member,) = self.members(row["shard"], row["offset"], [row["length"]])
        return self.unpacked(row["shard"], row["offset"], member)

    def members(self, shard: str, offset: int, lengths: Sequence[int]) -> list[bytes]:
        """The gzip members of adjacent records, fetched in one request."""
        ends = list(itertools.accumulate(lengths))
        try:
            content = storage.read_bytes(self.path(shard), offset, ends[-1])
        except MissingFileError:
            self.require_unchanged()
            raise
        return [content[start:end] for start, end in itertools.pairwise([0, *ends])]

    def last_members(self, shard: Shard, lengths: Sequence[int]) -> list[bytes]:
        """Fetches and checks the members that end a shard."""
        offset = shard.bytes - sum(lengths)
        members = self.members(shard.path, offset, lengths) if lengths else []
        for member in members:
            self.unpacked(shard.path, offset, member)
            offset += len(member)
        return members

    def unpacked(self, shard: str, offset: int, member: bytes) -> bytes:
        """The record in a member that was fetched from there. If it holds none, this finds out which file is wrong."""
        try:
            return unpack_record(member)
        except DamagedRecords as error:
            self.require_unchanged()
            listed = next(each for each in self.manifest.shards if each.path == shard)
            name, problem = blame(listed.model_dump(), storage.read_bytes(self.path(shard)))
            if name == shard:
                problem = f"is damaged at byte {offset:,}: {error}"
            raise ScanshardError(f"{self.path(name)} {problem}. {REPAIR}") from error
