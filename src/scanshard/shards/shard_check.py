"""Checks one shard's bytes against the manifest and the index."""

from collections.abc import Mapping, Sequence
from typing import Any

import google_crc32c
from google.protobuf.message import DecodeError

from scanshard import storage
from scanshard.records.example import decode_example
from scanshard.records.framing import DamagedRecords, unpack_record
from scanshard.shards.manifest import INDEX


def shard_problem(
    folder: str,
    shard: Mapping[str, Any],
    ids: Sequence[str],
    offsets: Sequence[int],
    lengths: Sequence[int],
    has_ids: bool,
) -> str | None:
    """Returns what is wrong with a shard, or None.

    `shard` is its entry in the manifest. `has_ids` is false for records that `convert tfrecords` kept byte for byte,
    since those hold no id.
    """
    content = storage.read_bytes(storage.join(folder, shard["path"]))
    if google_crc32c.value(content) != shard["crc32c"]:
        return "fails its checksum"
    if len(ids) != shard["records"] or sum(lengths) != shard["bytes"]:
        return f"holds {shard['records']} records by the manifest, and {INDEX} disagrees"
    for id, offset, length in zip(ids, offsets, lengths, strict=True):
        try:
            payload = unpack_record(content[offset : offset + length])
            is_in_place = not has_ids or decode_example(payload).get("id") == [id.encode()]
        except (DamagedRecords, DecodeError) as error:
            return f"has no record at byte {offset:,}, where {INDEX} puts one: {error}"
        if not is_in_place:
            return f"does not hold '{id}' at byte {offset:,}, where {INDEX} puts it"
    return None
