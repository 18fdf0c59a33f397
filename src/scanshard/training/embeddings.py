"""A folder of embeddings: a Parquet file for each shard, and a card that says what made them."""

import tempfile
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pydantic import BaseModel

from scanshard.feeding.adapters import AnyPreprocessing
from scanshard.support import storage
from scanshard.support.errors import ScanshardError, some_of
from scanshard.support.messages import log
from scanshard.support.storage.documents import read_document, write_document
from scanshard.training.chunk_store import ChunkStore

FORMAT_VERSION = 1
# Parquet readers skip names that begin with _ or a dot, so they can open the whole folder as one table.
CARD, REJECTS, LOCK = "_embeddings.json", "_rejects.jsonl", ".lock"
COLUMN = "embedding"
IN_MODEL = "embeddings"  # the folder where a run keeps its own


class EmbeddingCard(BaseModel):
    """The content of `_embeddings.json`."""

    format_version: int
    model: str
    weights: str | None
    is_trained: bool  # whether `model` is a trained model's folder, as against a pretrained backbone
    preprocessing: AnyPreprocessing
    encoder: str  # the same only for encoders that give the same vectors
    input: str  # a fingerprint of the records and of the precision
    files: list[str]
    records: int | None = None  # None until every file is written
    width: int | None = None


class Embeddings(ChunkStore):
    """A folder that `embed` has begun or finished."""

    column = COLUMN

    def __init__(self, folder: str, card: EmbeddingCard) -> None:
        super().__init__(folder)
        self.card = card

    @classmethod
    def find(cls, folder: str) -> Self | None:
        path = storage.join(folder, CARD)
        if not storage.exists(path):
            return None
        return cls(folder, read_document(path, EmbeddingCard, FORMAT_VERSION, "Delete the folder, and embed again."))

    @classmethod
    def open(cls, folder: str) -> Self:
        found = cls.find(folder)
        if found is None or found.card.records is None:
            raise ScanshardError(
                f"{folder} holds no finished embeddings. Check the path, or let `scanshard embed` finish."
            )
        return found

    def check_takeover(self, source: str, *, may_replace: bool) -> None:
        """Refuses to write over other embeddings, or among Parquet files that are not ours."""
        before = self.find(self.folder)
        ours = before.card.files if before else []
        present = [file.path for file in storage.list_files(self.folder) if file.path.endswith(".parquet")]
        if foreign := sorted(set(present) - set(ours)):
            raise ScanshardError(
                f"{self.folder} holds Parquet files that Scanshard did not write there: {some_of(foreign)}. "
                "Give the embeddings a folder of their own."
            )
        if before and present and not self._continues(before) and not may_replace:
            other = "another model or size"
            if before.card.encoder == self.card.encoder:
                other = f"other data than {source} gives now, or of another precision"
            raise ScanshardError(
                f"{self.folder} holds embeddings of {other}. Add --overwrite to replace them, or choose another folder."
            )

    def claim(self, *, afresh: bool) -> None:
        """Takes the folder for this work. Files from the same encoder and input are kept, unless `afresh`."""
        before = self.find(self.folder)
        if before and self._continues(before) and not afresh:
            return
        if before:
            log.info("The embeddings in %s are replaced.", self.folder)
            write_document(self.path(CARD), before.card.model_copy(update={"records": None}))
            storage.delete(map(self.path, [*before.card.files, REJECTS]))
        write_document(self.path(CARD), self.card.model_copy(update={"records": None}))

    def _continues(self, before: "Embeddings") -> bool:
        return (before.card.encoder, before.card.input) == (self.card.encoder, self.card.input)

    def of_records(self, rows: pa.Table, source: str) -> NDArray[np.float32]:
        """The vectors of some rows of an index, in their order. They lie in a temporary file, and not in memory."""
        places = {key: at for at, key in enumerate(_keys(rows))}
        with tempfile.TemporaryFile() as scratch:
            found = np.memmap(scratch, np.float32, "w+", shape=(len(rows), self.card.width or 1))
        for own in (self.read(name).rows for name in self.card.files):
            if len(own):
                targets = np.array([places.pop(key, -1) for key in _keys(own)])
                found[targets[targets >= 0]] = self.vectors(own)[targets >= 0]
        if places:
            raise ScanshardError(
                f"{self.folder} has no embedding of {len(places):,} records as {source} holds them: "
                f"{some_of([id for id, _ in places], 3)}. Their content has changed, or `convert` has resized it. "
                "Run `scanshard embed` on that dataset."
            )
        return found


def is_embeddings_file(name: str) -> bool:
    return name.endswith(".parquet") or name in (CARD, REJECTS, LOCK)


def _keys(rows: pa.Table) -> Sequence[tuple[str, Any]]:
    """A record is the same if its id and its content are, whatever its shard or split."""
    digests = rows["digest"].to_pylist() if "digest" in rows.column_names else [None] * len(rows)
    return list(zip(rows["id"].to_pylist(), digests, strict=True))
