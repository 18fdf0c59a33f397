"""Where each record of a split lies, for reading it by a byte range."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from scanshard.shards.dataset import REPAIR, Dataset
from scanshard.shards.manifest import INDEX
from scanshard.support.errors import ScanshardError


@dataclass(frozen=True)
class Places:
    """The shard, offset and length of each record.

    They are arrays, because those stay shared with a forked worker and Python's objects do not.
    """

    dataset: Dataset
    names: list[str]  # of the shards
    shards: NDArray[np.int32]  # positions among the names
    offsets: NDArray[np.int64]
    lengths: NDArray[np.int64]

    @classmethod
    def of(cls, dataset: Dataset, splits: Sequence[str]) -> Self:
        listed, index = dataset.shards(splits), dataset.index(["shard", "offset", "length"], splits)
        names = [shard.path for shard in listed]
        shards = pc.index_in(index["shard"], pa.array(names))
        if shards.null_count or np.bincount(shards.to_numpy()).tolist() != [shard.records for shard in listed]:
            raise ScanshardError(f"{dataset.path(INDEX)} does not list the manifest's records. {REPAIR}")
        return cls(dataset, names, shards.to_numpy(), index["offset"].to_numpy(), index["length"].to_numpy())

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
        shard, offset = self.names[self.shards[first]], int(self.offsets[first])
        return self.dataset.members(shard, offset, self.lengths[first:stop].tolist())

    def payload(self, row: int, member: bytes) -> bytes:
        return self.dataset.unpacked(self.names[self.shards[row]], int(self.offsets[row]), member)
