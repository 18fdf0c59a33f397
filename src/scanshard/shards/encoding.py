"""Turns items into serialised Examples and index rows, both for shards and for predicting on raw input."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from scanshard.fields.image import Image
from scanshard.formats.records.example import encode_example
from scanshard.shards.receipts import CONTENT
from scanshard.sources.base import Item, MeasuresItems, Record, Reject, Source
from scanshard.support import limits, storage
from scanshard.support.config.options import ConvertOptions
from scanshard.support.errors import MissingFileError, RejectedInput, ScanshardError, SkippedInput, some_of
from scanshard.support.hashing import content_digest
from scanshard.support.threads import map_ahead

Announce = Callable[[str], None]  # told each input before it is touched, so that a crash can be blamed on it
Encoded = tuple[dict[str, Any], bytes]  # a row of the index, and the record

_RECORDS_AHEAD = 256
_MEMORY_SHARE = 1 / 32  # for the input that is read ahead, in a process that has the machine to itself


def probed(
    function: Callable[..., dict[str, Any]], root: str, path: str, arguments: Mapping[str, Any]
) -> dict[str, Any] | Reject:
    try:
        return function(storage.join(root, path), **arguments)
    except MissingFileError:
        return Reject(path, "rejected", "the file is missing; restore it")
    except (RejectedInput, SkippedInput) as error:
        return Reject.of(path, error)


def encoded_items(
    source: Source,
    items: Sequence[Item],
    options: ConvertOptions,
    ahead: int,
    announce: Announce = lambda _: None,
    finish: Callable[[bytes], bytes] = lambda payload: payload,
    file_sizes: Mapping[str, int | None] = {},
    most_bytes: float | None = None,
    if_missing: str = "",
) -> Iterator[tuple[Item, Iterable[Encoded]]]:
    """Yields each item with an iterator over its records. Up to `ahead` items and `most_bytes` are read at once.

    The iterator raises `RejectedInput` or `SkippedInput` if the item is unusable. A missing file stops everything,
    unless `if_missing` is a reason to reject it for.
    """

    def stream(item: Item) -> Iterator[Encoded]:
        announce(item.path)
        try:
            for record in source.read(item):
                row, payload = _encode(item, record, options)
                yield row, finish(payload)
        except MissingFileError as error:
            if not if_missing:
                raise
            raise RejectedInput(if_missing) from error

    def plain_bytes(item: Item) -> float:
        return max(item.weight, 0 if item.part else file_sizes.get(item.path) or 0)

    bytes_of = source.bytes_to_read if isinstance(source, MeasuresItems) else plain_bytes

    def fetch(item: Item) -> Iterator[Encoded]:
        if bytes_of(item) > room:  # its records are made as they are taken, and never held together
            return stream(item)
        records: list[Encoded] = []
        try:
            records.extend(stream(item))
        except (RejectedInput, SkippedInput) as error:
            return _replay(records, error)
        return iter(records)

    ahead = min(ahead, _RECORDS_AHEAD // max(item.records for item in items))
    room = most_bytes or psutil.virtual_memory().total * _MEMORY_SHARE
    return zip(items, map_ahead(fetch if ahead > 1 else stream, items, ahead, bytes_of, room), strict=True)


def _replay(records: list[Encoded], error: Exception) -> Iterator[Encoded]:
    yield from records
    raise error


def _encode(item: Item, record: Record, options: ConvertOptions) -> Encoded:
    label = item.label if record.label is None else record.label
    if isinstance(label, list | tuple | np.ndarray):
        label = [float(value) for value in label]
    units = item.units if record.units is None else record.units
    group = item.group if record.units is None else record.units["group"]
    row: dict[str, Any] = {"input": item.path, "id": record.id, "group": group, "label": label}
    # Taken before any change of encoding, so that a model recognises an image however it is stored.
    content = record.features.get("image", record.features.get("text"))
    if isinstance(content, bytes | str):
        row["digest"] = content_digest(content.encode() if isinstance(content, str) else content)
    row |= {**record.columns, **units}
    features: dict[str, Any] = {"id": record.id, "group": group, **({} if label is None else {"label": label})}
    features |= record.features
    if (encoding := options.encoding or record.encoding) and "encoding" in record.columns and record.payload is None:
        features |= Image.in_encoding(features, encoding, options.quality, record.original)
        row["encoding"] = features["encoding"]
    payload = encode_example(features) if record.payload is None else record.payload
    if len(payload) > limits.MAX_RECORD_BYTES:
        raise RejectedInput(f"its record is over the limit of {limits.MAX_RECORD_BYTES:,} bytes; use --size")
    return row | {CONTENT: content_checksum(payload, row["group"])}, payload


def content_checksum(payload: bytes, group: str) -> int:
    """Leaves out the record's group, so that it is the same under any key."""
    start, view, checksum = payload.find(name := group.encode()), memoryview(payload), xxhash.xxh3_64()
    for part in [view] if start < 0 else [view[:start], view[start + len(name) :]]:
        checksum.update(part)
    return checksum.intdigest() >> 1  # Arrow's integers have a sign


def as_columns(rows: Sequence[dict[str, Any]]) -> dict[str, list[Any]]:
    """Turns rows into columns. A row that lacks a key gets None in that column."""
    return {column: [row.get(column) for row in rows] for column in dict.fromkeys(key for row in rows for key in row)}


def require_unique_ids(index: pa.Table) -> None:
    counts = pc.value_counts(index["id"])
    for repeated in counts.field("values").filter(pc.greater(counts.field("counts"), 1)).to_pylist():
        inputs = index.filter(pc.field("id") == repeated)["input"].to_pylist()
        raise ScanshardError(
            f"The id '{repeated}' is given by {some_of(inputs)}. Rename one, since ids must be unique."
        )
