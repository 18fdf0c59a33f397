"""Receipts: what a finished task wrote. A task with a receipt is not run again."""

import dataclasses
import json
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.parquet as pq

from scanshard import storage
from scanshard.sources.base import Reject


@dataclass(frozen=True)
class Piece:
    """A file of whole gzip members: a shard, or a part that will be joined into one."""

    path: str  # relative to the dataset's folder
    records: int
    bytes: int
    crc32c: int


@dataclass(frozen=True)
class Receipt:
    pieces: list[Piece]
    rejects: list[Reject]
    rows: pa.Table  # for the index: one for each record of the pieces, in order, with the `input` it came from


def write_receipt(path: str, receipt: Receipt) -> None:
    summary = {
        "pieces": [dataclasses.astuple(piece) for piece in receipt.pieces],
        "rejects": [dataclasses.astuple(reject) for reject in receipt.rejects],
    }
    write_parquet(path, receipt.rows.replace_schema_metadata({"receipt": json.dumps(summary)}))


def read_receipt(path: str) -> Receipt | None:
    """None if it is unreadable, as after a power cut; its task then simply runs again."""
    try:
        file = pq.ParquetFile(pa.BufferReader(storage.read_bytes(path)), page_checksum_verification=True)
        rows = file.read(use_threads=False)
        summary = json.loads(rows.schema.metadata[b"receipt"])
    except (pa.ArrowException, OSError, KeyError, ValueError):
        return None
    return Receipt(
        [Piece(*piece) for piece in summary["pieces"]],
        [Reject(*reject) for reject in summary["rejects"]],
        rows.replace_schema_metadata(),
    )


def write_parquet(path: str, table: pa.Table) -> None:
    sink = pa.BufferOutputStream()
    pq.write_table(table, sink, compression="zstd", write_page_checksum=True)
    storage.write_bytes(path, sink.getvalue().to_pybytes())
