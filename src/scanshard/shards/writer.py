"""Writes a task's records as a stream, into files that appear only when they are whole."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Self

import google_crc32c

from scanshard import storage
from scanshard.shards.manifest import WORK_FOLDER
from scanshard.shards.receipts import Piece

SIZE_TOLERANCE = 0.07


def is_near(size: float, target: float) -> bool:
    return abs(size - target) <= SIZE_TOLERANCE * target


class PieceWriter:
    """Collects gzip members into one file after another; `name` chooses each file's path once it is full."""

    def __init__(self, folder: str, name: Callable[[int, int, int], str]) -> None:
        self.pieces: list[Piece] = []
        self.size = 0
        self._folder, self._name = folder, name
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
        path = self._name(len(self.pieces), self._records, self.size)
        # Whatever is already there came from this same task, and so has the same bytes.
        self._draft.publish(storage.join(self._folder, path), replace=False)
        self.pieces.append(Piece(path, self._records, self.size, self._crc32c))
        self._open.close()
        self._draft = None
        self._records = self._crc32c = self.size = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._open.close()
