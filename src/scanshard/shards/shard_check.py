"""Checks one shard's bytes against the manifest and the index, and finds out which of them is wrong."""

import io
from collections.abc import Mapping, Sequence
from typing import Any

import google_crc32c
from google.protobuf.message import DecodeError

from scanshard.formats.records.example import decode_example
from scanshard.formats.records.framing import DamagedRecords, read_records, unpack_record
from scanshard.shards.manifest import INDEX
from scanshard.support import storage

Problem = tuple[str, str]  # the name of a file, and what is wrong with it


def shard_problem(
    folder: str,
    shard: Mapping[str, Any],
    ids: Sequence[str],
    offsets: Sequence[int],
    lengths: Sequence[int],
    has_ids: bool,
) -> Problem | None:
    """Returns what is wrong with a shard or with its rows of the index, or None.

    `shard` is its entry in the manifest. `has_ids` is false for records that `convert tfrecords` kept byte for byte,
    since those hold no id.
    """
    content = storage.read_bytes(storage.join(folder, shard["path"]))
    adds_up = (len(ids), sum(lengths)) == (shard["records"], shard["bytes"])
    if adds_up and google_crc32c.value(content) == shard["crc32c"]:
        members = (content[offset : offset + length] for offset, length in zip(offsets, lengths, strict=True))
        if all(_holds(member, id if has_ids else None) for member, id in zip(members, ids, strict=True)):
            return None
    return blame(shard, content)


def _holds(member: bytes, id: str | None) -> bool:
    try:
        payload = unpack_record(member)
        return id is None or decode_example(payload).get("id") == [id.encode()]
    except (DamagedRecords, DecodeError):
        return False


def blame(shard: Mapping[str, Any], content: bytes) -> Problem:
    """For a shard that does not fit the index, says which of the two is wrong. It checks the shard by itself."""
    if google_crc32c.value(content) != shard["crc32c"]:
        return shard["path"], "fails its checksum"
    try:
        count = sum(1 for _ in read_records(io.BytesIO(content)))
    except DamagedRecords as error:
        return shard["path"], f"is damaged: {error}"
    if count != shard["records"]:
        return shard["path"], f"holds {count:,} records instead of {shard['records']:,}"
    return INDEX, f"is damaged: it does not list the records of {shard['path']}, which is intact"
