"""Receipts: what a finished task wrote. A task with a receipt is not run again."""

import dataclasses
import json
from collections.abc import Mapping
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.parquet as pq

from scanshard.sources.base import Reject
from scanshard.support import storage

# Columns of a receipt's rows that the index leaves out.
ITEM = "scanshard item"  # the key of the item that gave the record
CHECKSUM = "scanshard checksum"  # of the record's bytes
CONTENT = "scanshard content"  # a checksum of all of it but its group, whose pseudonym depends on the user's key

RECORD_LAYOUT = 4  # raise it when the same input gives other records, so that no old receipt is trusted


@dataclass(frozen=True)
class Piece:
    """A file of whole gzip members: a shard, or a part that will be joined into one."""

    path: str  # among the work folder's parts, where its name says which task wrote it
    records: int
    bytes: int
    crc32c: int
    shard: str | None = None  # the name that it can take as it is, if it has a shard's size

    def found_in(self, sizes: Mapping[str, int]) -> str | None:
        """Returns the path at which the piece lies now, or None if it is missing or has the wrong size.

        The part is looked for first, because while it exists the shard's name may belong to an older file.
        """
        place = self.path if self.path in sizes else self.shard
        return place if place and sizes.get(place) == self.bytes else None


@dataclass(frozen=True)
class Receipt:
    """What one task wrote, and from which files."""

    pieces: list[Piece]
    rejects: list[Reject]
    rows: pa.Table  # for the index: one for each record of the pieces, in order, with the `input` it came from
    files: bytes = b"[]"  # JSON, which is far smaller than the objects that `checksums` makes of it

    def checksums(self) -> list[tuple[tuple[str, int, int], int]]:
        """The path, size and version of each file that was read, with its checksum."""
        return json.loads(self.files)


def write_receipt(path: str, receipt: Receipt) -> None:
    summary = {
        "pieces": [dataclasses.astuple(piece) for piece in receipt.pieces],
        "rejects": [dataclasses.astuple(reject) for reject in receipt.rejects],
    }
    write_parquet(path, receipt.rows.replace_schema_metadata({"receipt": json.dumps(summary), "files": receipt.files}))


def read_receipt(path: str) -> Receipt | None:
    """Returns None if the receipt is unreadable, as after a power cut. Its task then runs again."""
    try:
        file = pq.ParquetFile(pa.BufferReader(storage.read_bytes(path)), page_checksum_verification=True)
        rows = file.read(use_threads=False)
        summary = json.loads(rows.schema.metadata[b"receipt"])
    except MemoryError:  # Arrow's own is an `ArrowException` too, and says nothing about the file
        raise
    except (pa.ArrowException, OSError, KeyError, ValueError):
        return None
    return Receipt(
        [Piece(*piece) for piece in summary["pieces"]],
        [Reject(*reject) for reject in summary["rejects"]],
        rows.replace_schema_metadata(),
        rows.schema.metadata.get(b"files", b"[]"),
    )


def write_parquet(path: str, table: pa.Table) -> None:
    sink = pa.BufferOutputStream()
    pq.write_table(table, sink, compression="zstd", write_page_checksum=True)
    storage.update_bytes(path, sink.getvalue().to_pybytes())
