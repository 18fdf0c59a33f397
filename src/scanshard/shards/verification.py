"""`verify`: reads every byte of a dataset and holds it to the manifest and the index."""

from collections import defaultdict

import google_crc32c
import pyarrow as pa
import pyarrow.compute as pc
from google.protobuf.message import DecodeError

from scanshard import storage
from scanshard.records.example import decode_example
from scanshard.records.framing import DamagedRecords, unpack_record
from scanshard.shards.dataset import REPAIR, Dataset
from scanshard.shards.manifest import INDEX, REJECTS, SHARD_NAME, Manifest, Shard
from scanshard.sources.base import OPAQUE
from scanshard.support.console import byte_size, counted, log, progress
from scanshard.support.errors import ScanshardError, some_of
from scanshard.support.threads import map_ahead, usable_cores


def verify(dataset: storage.AnyPath) -> Manifest:
    """Check every shard's size, checksum and records, and that no group is in two splits.

    Returns the manifest, or raises `ScanshardError` naming each damaged file.
    """
    data = Dataset.open(dataset)
    shards = data.manifest.shards
    index = data.index(["id", "group", "split", "shard", "offset", "length"])
    problems = data.size_problems(shards) | _bookkeeping_problems(data, index)
    rows = index.group_by("shard", use_threads=False).aggregate([(name, "list") for name in ("id", "offset", "length")])
    position = {name: row for row, name in enumerate(rows["shard"].to_pylist())}

    def check(shard: Shard) -> str | None:
        if shard.path not in position:
            return f"is not in {INDEX}"
        listed = rows.slice(position[shard.path], 1).to_pylist()[0]
        return _content_problem(data, shard, listed["id_list"], listed["offset_list"], listed["length_list"])

    intact = [shard for shard in shards if shard.path not in problems]
    with progress("Verifying", len(intact), "shards") as update:
        results = map_ahead(check, intact, min(usable_cores(), 8))
        for done, (shard, problem) in enumerate(zip(intact, results, strict=True), start=1):
            problems |= {shard.path: problem} if problem else {}
            update(done)
    if problems:
        lines = "".join(f"\n  {name} {problem}" for name, problem in problems.items())
        raise ScanshardError(f"{data.folder} is damaged:{lines}\n{REPAIR}")

    for name in data.manifest.attachments:
        data.attachment(name)

    known = {shard.path for shard in shards}
    strays = [f.path for f in storage.list_files(data.folder) if SHARD_NAME.fullmatch(f.path) and f.path not in known]
    if strays:
        log.warning("Not part of the dataset, though a glob would read them: %s.", some_of(strays))
    size = byte_size(sum(shard.bytes for shard in shards))
    log.info(
        "%s is intact: %s in %s, %s.", data.folder, counted(len(index), "record"), counted(len(shards), "shard"), size
    )
    return data.manifest


def _content_problem(data: Dataset, shard: Shard, ids: list[str], offsets: list[int], lengths: list[int]) -> str | None:
    content = storage.read_bytes(data.path(shard.path))
    if google_crc32c.value(content) != shard.crc32c:
        return "fails its checksum"
    if len(ids) != shard.records or sum(lengths) != shard.bytes:
        return f"holds {shard.records} records by the manifest, and {INDEX} disagrees"
    for id, offset, length in zip(ids, offsets, lengths, strict=True):
        try:
            payload = unpack_record(content[offset : offset + length])
            if data.manifest.facts.get("layout") == OPAQUE:
                continue
            features = decode_example(payload)
        except (DamagedRecords, DecodeError) as error:
            return f"is damaged at byte {offset:,}: {error}"
        if features.get("id") != [id.encode()]:
            return f"does not hold '{id}' at byte {offset:,}, where {INDEX} puts it"
    return None


def _bookkeeping_problems(data: Dataset, index: pa.Table) -> dict[str, str]:
    manifest, problems = data.manifest, {}
    inputs = manifest.inputs
    if inputs.found != inputs.written + inputs.skipped + inputs.rejected or any(
        split.records != sum(shard.records for shard in split.shards) for split in manifest.splits.values()
    ):
        problems["manifest.json"] = "has counts that do not add up"

    splits_of = defaultdict(list)
    for pair in index.group_by(["group", "split"]).aggregate([]).to_pylist():
        splits_of[pair["group"]].append(pair["split"])
    if len(index) != sum(split.records for split in manifest.splits.values()):
        problems[INDEX] = "does not have a row for each record"
    elif pc.count_distinct(index["id"]).as_py() != len(index):
        problems[INDEX] = "holds an id twice"
    elif any(len(splits) > 1 for splits in splits_of.values()):
        problems[INDEX] = "has a group in two splits"

    if not storage.exists(data.path(REJECTS)):
        problems[REJECTS] = "is missing"
    elif storage.read_bytes(data.path(REJECTS)).count(b"\n") != inputs.skipped + inputs.rejected:
        problems[REJECTS] = "does not have a line for each input that was not written"
    return problems
