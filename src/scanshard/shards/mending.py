"""Pads the records of a stored shard in which stock TensorFlow stops early.

No input is read and nothing is planned again, so every record keeps its split, and the other shards are left alone.
"""

import google_crc32c
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from scanshard.formats.records.alignment import aligned
from scanshard.shards.dataset import Dataset
from scanshard.shards.manifest import INDEX, MANIFEST, MENDED
from scanshard.shards.receipts import write_parquet
from scanshard.shards.workspace import LOCK
from scanshard.support import storage
from scanshard.support.errors import ScanshardError, StorageError
from scanshard.support.messages import log
from scanshard.support.storage.documents import write_document


def mend(folder: str) -> None:
    """Does nothing unless the folder holds a dataset that needs it. If it is stopped, the next call finishes it."""
    if not (storage.exists(storage.join(folder, MENDED, MANIFEST)) or _cut_short(folder)):
        return
    with storage.exclusive(storage.join(folder, LOCK), folder):
        data = Dataset.open(folder)
        if not storage.exists(_staged(data, MANIFEST)):
            storage.delete_folder(data.path(MENDED))
            _stage(data, _cut_short(folder))
        names = sorted((file.path for file in storage.list_files(data.path(MENDED))), key=MANIFEST.__eq__)
        for name in names:
            storage.move(_staged(data, name), data.path(name))
        storage.delete_folder(data.path(MENDED))
    log.info("Mended %s: stock TensorFlow now reads every shard to its end.", folder)


def _staged(data: Dataset, name: str) -> str:
    return data.path(f"{MENDED}/{name}")


def _cut_short(folder: str) -> list[str]:
    """Names none in a dataset that needs a repair, since that writes every shard with padding."""
    try:
        data = Dataset.open(folder)
        return list(data.cut_short(data.manifest.shards)) if data.is_whole() else []
    except StorageError:
        raise
    except ScanshardError:  # there is no dataset yet, or one whose damage the conversion or any reader will name
        return []


def _stage(data: Dataset, names: list[str]) -> None:
    manifest, index = data.manifest.model_copy(deep=True), data.index()
    columns = {name: index[name].to_numpy().copy() for name in ("offset", "length")}
    shards = [shard for shard in manifest.shards if shard.path in names]
    data.check_files(shards, checksums=True)  # or the new checksums would vouch for any damage
    for shard in shards:
        rows = pc.equal(index["shard"], shard.path).to_numpy()
        members = list(map(aligned, data.last_members(shard, columns["length"][rows].tolist())))
        storage.write_bytes(_staged(data, shard.path), content := b"".join(members))
        shard.bytes, shard.crc32c = len(content), google_crc32c.value(content)
        columns["length"][rows] = lengths = np.array(list(map(len, members)))
        columns["offset"][rows] = np.cumsum(lengths) - lengths
    for name, values in columns.items():
        index = index.set_column(index.column_names.index(name), name, pa.array(values))
    write_parquet(_staged(data, INDEX), index)
    write_document(_staged(data, MANIFEST), manifest)
