"""The store of one prediction's outputs, from which a stopped prediction resumes and the results are written."""

from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc

from scanshard.shards.drawings import PARTS_FOLDER
from scanshard.sources.base import Reject
from scanshard.support import storage
from scanshard.training.chunk_store import ChunkStore

PARTS_VERSION = 2  # is part of every key, so that outputs in another layout are made again


class Parts(ChunkStore):
    """The outputs of one prediction.

    `key` is a fingerprint of the models, the input and the options, so nothing stale is ever found. `how` names the
    backend and the precision. Without it, the outputs are taken however they were computed.
    """

    column = "output"

    def __init__(self, out: str, key: str, how: str | None = "") -> None:
        self._root, key = storage.join(out, PARTS_FOLDER), f"{key}-{PARTS_VERSION}"
        if how is None:
            names = (file.path.partition("/")[0] for file in storage.list_files(self._root))
            how = next((name.removeprefix(key) for name in names if name.startswith(key)), "")
        self._key = key + how
        super().__init__(storage.join(self._root, self._key))

    def claim(self) -> None:
        """Marks the folder as Scanshard's, and deletes the outputs of other predictions."""
        storage.write_text(storage.join(self._root, "README"), "This folder lets `scanshard predict` resume.\n")
        stale = [file.path for file in storage.list_files(self._root) if "/" in file.path]
        storage.delete(storage.join(self._root, name) for name in stale if not name.startswith(f"{self._key}/"))

    def delete_all(self) -> None:
        storage.delete_folder(self._root)

    def collect(self, chunks: Sequence[str]) -> tuple[pa.Table, list[Reject]]:
        """All rows in the order of their ids, less those of inputs that were rejected part of the way through."""
        receipts = [self.read(self.file_of(chunk)) for chunk in chunks]
        rejects = list({reject.path: reject for receipt in receipts for reject in receipt.rejects}.values())
        rows = pa.concat_tables([receipt.rows for receipt in receipts], promote_options="permissive")
        if rejects and len(rows):
            rows = rows.filter(~pc.field("input").isin([reject.path for reject in rejects]))
        return rows.sort_by("id") if len(rows) else rows, rejects
