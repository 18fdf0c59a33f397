"""Stores the model's outputs chunk by chunk, so that a stopped prediction can resume."""

import tempfile
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from scanshard.shards.drawings import PARTS_FOLDER
from scanshard.shards.receipts import Receipt, read_receipt, write_receipt
from scanshard.sources.base import Reject
from scanshard.support import storage
from scanshard.support.errors import StorageError
from scanshard.training.embeddings import vectors_in

Output = NDArray[Any] | bytes  # a record's numbers, or its packed map
MAP_COLUMNS = ("map_file", "map_offset", "map_length")  # all that `read_map` needs of a row


class Parts:
    """The outputs of one prediction.

    `key` is a fingerprint of the models, the input and the options, so nothing stale is ever found. `how` names the
    backend and the precision. Without it, the outputs are taken however they were computed.
    """

    def __init__(self, out: str, key: str, how: str | None = "") -> None:
        self._root = storage.join(out, PARTS_FOLDER)
        if how is None:
            names = (file.path.partition("/")[0] for file in storage.list_files(self._root))
            how = next((name.removeprefix(key) for name in names if name.startswith(key)), "")
        self._key = key + how
        self._scratch: tempfile.TemporaryDirectory[str] | None = None
        self._fetching = threading.Lock()

    def _path(self, name: str) -> str:
        return storage.join(self._root, self._key, name)

    def claim(self) -> None:
        """Marks the folder as Scanshard's, and deletes the outputs of other predictions."""
        storage.write_text(storage.join(self._root, "README"), "This folder lets `scanshard predict` resume.\n")
        stale = [file.path for file in storage.list_files(self._root) if "/" in file.path]
        storage.delete(storage.join(self._root, name) for name in stale if not name.startswith(f"{self._key}/"))

    def delete_all(self) -> None:
        storage.delete_folder(self._root)

    def finished(self) -> set[str]:
        files = storage.list_files(self._path("").rstrip("/"))
        return {file.path.removesuffix(".parquet") for file in files if file.path.endswith(".parquet") and file.size}

    def write(self, chunk: str, content: Receipt, outputs: Sequence[Output]) -> None:
        rows = content.rows
        maps = [output for output in outputs if isinstance(output, bytes)]
        if maps:
            lengths = np.array([len(each) for each in maps])
            storage.write_bytes(self._path(f"{chunk}.maps"), b"".join(maps))
            rows = rows.append_column("map_file", pa.repeat(f"{chunk}.maps", len(maps)))
            rows = rows.append_column("map_offset", pa.array(np.cumsum(lengths) - lengths))
            rows = rows.append_column("map_length", pa.array(lengths))
        elif outputs:
            flat = pa.array(np.concatenate(outputs).astype(np.float32))
            rows = rows.append_column("output", pa.FixedSizeListArray.from_arrays(flat, len(outputs[0])))
        write_receipt(self._path(f"{chunk}.parquet"), Receipt([], content.rejects, rows))

    def collect(self, chunks: Sequence[str]) -> tuple[pa.Table, list[Reject]]:
        """All rows, less those of inputs that were rejected part of the way through."""
        receipts = []
        for chunk in chunks:
            path = self._path(f"{chunk}.parquet")
            if (receipt := read_receipt(path)) is None:
                storage.delete([path])
                raise StorageError(f"{path} was damaged, and has been deleted. Run the command again to redo it.")
            receipts.append(receipt)
        rejects = list({reject.path: reject for receipt in receipts for reject in receipt.rejects}.values())
        rows = pa.concat_tables([receipt.rows for receipt in receipts], promote_options="permissive")
        if rejects and len(rows):
            rows = rows.filter(~pc.field("input").isin([reject.path for reject in rejects]))
        return rows, rejects

    def read_map(self, row: dict[str, Any]) -> bytes:
        return storage.read_bytes(self._nearby(row["map_file"]), row["map_offset"], row["map_length"])

    def _nearby(self, name: str) -> str:
        """Returns a local path for a file of maps. One in a bucket is downloaded once, as every slide may need it."""
        if not storage.is_remote(self._root):
            return self._path(name)
        with self._fetching:
            self._scratch = self._scratch or tempfile.TemporaryDirectory()
            path = storage.join(self._scratch.name, name)
            if not storage.exists(path):
                storage.write_bytes(path, storage.read_bytes(self._path(name)))
        return path


def outputs_of(rows: pa.Table) -> NDArray[np.float32]:
    return vectors_in(rows, "output")
