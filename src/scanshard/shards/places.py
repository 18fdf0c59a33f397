"""Where each record of a split lies, for reading it by a byte range."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from scanshard import storage
from scanshard.records.framing import DamagedRecords, unpack_record
from scanshard.shards.dataset import REPAIR, Dataset
from scanshard.shards.manifest import INDEX
from scanshard.support.errors import MissingFileError, ScanshardError


@dataclass(frozen=True)
class Places:
    """The shard, offset and length of each record.

    They are arrays, because those stay shared with a forked worker and Python's objects do not.
    """

    dataset: Dataset
    paths: list[str]
    shards: NDArray[np.int32]  # positions among the paths
    offsets: NDArray[np.int64]
    lengths: NDArray[np.int64]

    @classmethod
    def of(cls, dataset: Dataset, splits: Sequence[str]) -> Self:
        listed, index = dataset.shards(splits), dataset.index(["shard", "offset", "length"], splits)
        shards = pc.index_in(index["shard"], pa.array([shard.path for shard in listed]))
        if shards.null_count or np.bincount(shards.to_numpy()).tolist() != [shard.records for shard in listed]:
            raise ScanshardError(f"{dataset.path(INDEX)} does not list the manifest's records. {REPAIR}")
        paths = [dataset.path(shard.path) for shard in listed]
        return cls(dataset, paths, shards.to_numpy(), index["offset"].to_numpy(), index["length"].to_numpy())

    def __len__(self) -> int:
        return len(self.shards)

    def __getitem__(self, rows: Sequence[int]) -> Self:
        at = np.array(rows, np.int64)
        return dataclasses.replace(self, shards=self.shards[at], offsets=self.offsets[at], lengths=self.lengths[at])

    def run_starts(self, most_bytes: float) -> NDArray[np.int64]:
        """The rows at which runs of adjacent records begin. A run has about `most_bytes` at most."""
        follows = (np.diff(self.shards) == 0) & (np.diff(self.offsets) == self.lengths[:-1])
        follows &= np.diff(self.offsets // most_bytes) == 0
        return np.flatnonzero(np.append(True, ~follows))

    def members(self, first: int, stop: int) -> list[bytes]:
        """The gzip members of a run, fetched in one request."""
        ends = np.cumsum(self.lengths[first:stop]).tolist()
        try:
            content = storage.read_bytes(self.paths[self.shards[first]], int(self.offsets[first]), ends[-1])
        except MissingFileError:
            self._require_same_dataset()
            raise
        return [content[start:end] for start, end in zip([0, *ends], ends, strict=False)]

    def payload(self, row: int, member: bytes) -> bytes:
        try:
            return unpack_record(member)
        except DamagedRecords as error:
            self._require_same_dataset()
            path = self.paths[self.shards[row]]
            raise ScanshardError(f"{path} is damaged at byte {self.offsets[row]:,}: {error}. {REPAIR}") from error

    def _require_same_dataset(self) -> None:
        if Dataset.open(self.dataset.folder).manifest.shards != self.dataset.manifest.shards:
            raise ScanshardError(f"{self.dataset.folder} has been converted again since it was opened. Open it again.")
