"""Writes a task's records as a stream, into files that appear only when they are whole."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Self

import google_crc32c

from scanshard.shards.manifest import WORK_FOLDER
from scanshard.shards.receipts import Piece
from scanshard.support import storage
from scanshard.support.errors import InputChanged

SIZE_TOLERANCE = 0.07
PARTS = f"{WORK_FOLDER}/parts"


def is_near(size: float, target: float) -> bool:
    return abs(size - target) <= SIZE_TOLERANCE * target


class PieceWriter:
    """Collects gzip members into one file after another.

    `shard_name` is given a full file's position, records and bytes, and returns its name if it can be a shard.
    A `staged` shard waits among the parts, so that it disturbs no dataset that is already in the folder.
    """

    def __init__(self, folder: str, key: str, shard_name: Callable[[int, int, int], str | None], staged: bool) -> None:
        self.pieces: list[Piece] = []
        self.size = 0
        self._folder, self._key, self._shard_name, self._staged = folder, key, shard_name, staged
        self._open = ExitStack()
        self._draft: storage.Draft | None = None
        self._records = self._crc32c = 0

    def write(self, members: bytes, records: int = 1) -> None:
        if self._draft is None:
            self._draft = self._open.enter_context(storage.Draft(storage.join(self._folder, WORK_FOLDER)))
        self._draft.write(members)
        self._crc32c = google_crc32c.extend(self._crc32c, members)
        self._records += records
        self.size += len(members)

    def finish_piece(self) -> None:
        if self._draft is None:
            return
        # The second release's parts have no ending, so one that it left unaligned is never taken for this one.
        part = f"{PARTS}/{self._key}-{len(self.pieces)}.gz"
        shard = self._shard_name(len(self.pieces), self._records, self.size)
        # Whatever is already there came from this same task, and so has the same bytes.
        self._draft.publish(storage.join(self._folder, self._place(part, shard)), replace=False)
        self.pieces.append(Piece(part, self._records, self.size, self._crc32c, shard))
        self._open.close()
        self._draft = None
        self._records = self._crc32c = self.size = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        self._open.close()
        if failure is InputChanged:  # the same task may run again on the restored file, and would trust these
            storage.delete(storage.join(self._folder, self._place(piece.path, piece.shard)) for piece in self.pieces)

    def _place(self, part: str, shard: str | None) -> str:
        return shard if shard and not self._staged else part
