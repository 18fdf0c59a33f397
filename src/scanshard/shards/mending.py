"""Pads the records of a stored shard in which stock TensorFlow stops early.

No input is read and nothing is planned again, so every record keeps its split, and the other shards are left alone.
"""

import google_crc32c
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from scanshard import storage
from scanshard.records.alignment import aligned
from scanshard.shards.dataset import Dataset
from scanshard.shards.manifest import INDEX, MANIFEST, WORK_FOLDER
from scanshard.shards.receipts import write_parquet
from scanshard.storage.documents import write_document
from scanshard.support.console import log
from scanshard.support.errors import ScanshardError, StorageError, some_of

_STAGED = f"{WORK_FOLDER}/mended"  # the new files wait here until all are written; the manifest comes last


def needs_mending(data: Dataset) -> bool:
    return storage.exists(_staged(data, MANIFEST)) or bool(_cut_short(data))


def mend(data: Dataset) -> None:
    """Call this with the folder's lock held. If it is stopped, the next call finishes the work."""
    if not storage.exists(_staged(data, MANIFEST)):
        storage.delete_folder(data.path(_STAGED))
        if names := _cut_short(data):
            log.info("Mending %s, in which stock TensorFlow stops early.", some_of(names))
            _stage(data, names)
    for name in sorted((file.path for file in storage.list_files(data.path(_STAGED))), key=MANIFEST.__eq__):
        storage.move(_staged(data, name), data.path(name))
    storage.delete_folder(data.path(_STAGED))


def _staged(data: Dataset, name: str) -> str:
    return data.path(f"{_STAGED}/{name}")


def _cut_short(data: Dataset) -> list[str]:
    """Names none in a dataset that needs a repair, since that writes every shard with padding."""
    try:
        return list(data.cut_short(data.manifest.shards)) if data.is_whole() else []
    except StorageError:
        raise
    except ScanshardError:  # its index is damaged, which every reader says
        return []


def _stage(data: Dataset, names: list[str]) -> None:
    manifest, index = data.manifest.model_copy(deep=True), data.index()
    columns = {name: index[name].to_numpy().copy() for name in ("offset", "length")}
    for shard in manifest.shards:
        if shard.path in names:
            rows = pc.equal(index["shard"], shard.path).to_numpy()
            # Each member is checked, or the new checksum would vouch for any damage.
            members = list(map(aligned, data.last_members(shard, columns["length"][rows].tolist())))
            storage.write_bytes(_staged(data, shard.path), content := b"".join(members))
            shard.bytes, shard.crc32c = len(content), google_crc32c.value(content)
            columns["length"][rows] = lengths = np.array(list(map(len, members)))
            columns["offset"][rows] = np.cumsum(lengths) - lengths
    for name, values in columns.items():
        index = index.set_column(index.column_names.index(name), name, pa.array(values))
    write_parquet(_staged(data, INDEX), index)
    write_document(_staged(data, MANIFEST), manifest)
