"""Reads a dataset's examples in NumPy: in any order for `scanshard.read`, and shard by shard for prediction."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np
import pyarrow as pa

from scanshard.feeding.stored import Stored
from scanshard.feeding.targets import target_adapter
from scanshard.fields.base import Parsed
from scanshard.formats.records.example import decode_example
from scanshard.shards.dataset import Dataset
from scanshard.shards.manifest import Shard
from scanshard.shards.places import Places
from scanshard.shards.verification import explain_mismatch
from scanshard.shards.volumes import StoredCase
from scanshard.sources.base import Reject
from scanshard.support import storage
from scanshard.support.threads import map_ahead

if TYPE_CHECKING:
    from scanshard.feeding.preprocessing import Preprocessing

Example = dict[str, Any]  # `id`, `label`, each input under its name, and `mask` if there is one

_RUN_BYTES = 8 * 2**20  # of one request
_RUN_RECORDS = 4096
_REQUESTS_AHEAD = 8


class Chunk(NamedTuple):
    """Examples that are read in order and whose outputs are stored together, such as a shard's."""

    name: str
    split: str
    records: int  # expected
    cases: Callable[[], Iterator[StoredCase]]  # yields each text, image or whole volume
    rows: pa.Table | None = None  # of the index, one for each case, if there is an index
    rejects: Sequence[Reject] = ()  # of raw input, which `cases` adds to


class Reader(Protocol):
    """The examples of some splits, by their row. It can be pickled."""

    def __len__(self) -> int: ...

    def __call__(self, row: int) -> Example: ...

    def streamed(self) -> "RecordReader":
        """The reader as a stream needs it."""


class RecordReader:
    """Reads one record as an example."""

    def __init__(self, dataset: Dataset, splits: Sequence[str], preprocessing: "Preprocessing | None") -> None:
        self.places, self._preprocessing = Places.of(dataset, splits), preprocessing
        self._stored, self._schema = Stored.of(dataset), dataset.schema

    def __len__(self) -> int:
        return len(self.places)

    def __call__(self, row: int) -> Example:
        (member,) = self.places.members(row, row + 1)
        return self.decoded(self.places.payload(row, member))

    def streamed(self) -> "RecordReader":
        return self

    def decoded(self, payload: bytes) -> Example:
        record, schema = decode_example(payload), self._schema
        values = {name: field.decode(record) for name, field in schema.side_inputs.items()}
        if self._preprocessing:
            values |= self._preprocessing.example(record, self._stored)
        else:
            values |= {schema.input.name: schema.input.decode(record)} | target_adapter(schema.target).arrays(record)
        # PyTorch warns of an array that cannot be written to.
        writable = {name: np.require(own, requirements="W") for name, own in values.items()}
        return {"id": record["id"][0], "label": schema.target.label_in(record), **writable}


def cases_in_shard(dataset: Dataset, shard: Shard, rows: pa.Table) -> Iterator[StoredCase]:
    """Fetches a shard in long runs. Each record is inflated when it is first asked for, on the thread that asks."""
    lengths = rows["length"].to_numpy()
    if len(rows) != shard.records or lengths.sum() != shard.bytes:
        explain_mismatch(dataset, [shard])
    run_of = (np.cumsum(lengths) - lengths) // _RUN_BYTES + np.arange(len(rows)) // _RUN_RECORDS
    edges = [*np.flatnonzero(np.diff(run_of, prepend=-1)), len(rows)]

    def fetch(run: pa.Table) -> tuple[pa.Table, list[bytes]]:
        return run, dataset.members(shard.path, run["offset"][0].as_py(), run["length"].to_pylist())

    def parsed(row: dict[str, Any], member: bytes) -> Parsed:
        record = decode_example(dataset.unpacked(shard.path, row["offset"], member))
        if record.get("id") != [row["id"].encode()]:
            explain_mismatch(dataset, [shard])
        return record

    def case_of(row: dict[str, Any], member: bytes) -> StoredCase:
        record = cache(partial(parsed, row, member))
        return StoredCase([row], lambda _: record())

    runs = (rows[start:stop] for start, stop in itertools.pairwise(edges))
    for run, members in map_ahead(fetch, runs, min(storage.requests_ahead(dataset.folder), _REQUESTS_AHEAD)):
        yield from map(case_of, run.to_pylist(), members)
