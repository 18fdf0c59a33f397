"""A split's examples in NumPy, as `scanshard.read` gives them: in any order, or as a stream for many workers."""

import copy
import operator
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self, SupportsIndex, overload

import numpy as np
import pyarrow.compute as pc
from numpy.typing import NDArray

from scanshard.feeding.adapters import adapter_for
from scanshard.feeding.preprocessing import Preprocessing
from scanshard.feeding.readers import Example
from scanshard.shards.dataset import Dataset
from scanshard.shards.places import Places
from scanshard.support import storage
from scanshard.support.errors import ScanshardError
from scanshard.support.memory import encourage_reuse
from scanshard.support.messages import counted
from scanshard.support.notebook import Displayed, NotebookView
from scanshard.support.threads import map_ahead

_RUN_BYTES = 4 * 2**20  # of one request
_LEAST_RUNS = 256  # so that even a small split is well mixed among the ranks
_SHUFFLED_BYTES = 128 * 2**20  # of compressed records, which each worker holds and shuffles together
_REQUESTS_AHEAD = 4


class ExampleStream:
    """An iterable of examples, which PyTorch takes as an `IterableDataset`. `len` counts this rank's examples.

    Call `set_epoch` before each pass, as for PyTorch's `DistributedSampler`, and each pass has another order.
    """

    def __init__(
        self, places: Places, decode: Callable[[bytes], Example], share: range, shuffle: bool, seed: int
    ) -> None:
        self._places, self._decode, self._share = places, decode, share
        self._shuffle, self._seed, self._epoch = shuffle, seed, 0
        _register_with_torch()

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch

    def __len__(self) -> int:
        return len(self._share)

    def __iter__(self) -> Iterator[Example]:
        data = sys.modules.get("torch.utils.data")
        worker = data.get_worker_info() if data else None
        own = _share(self._share, worker.id, worker.num_workers) if worker else self._share
        self._epoch += 1  # persistent workers never hear of `set_epoch`, so they count their passes themselves
        return self._examples(own, self._epoch - 1)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        _register_with_torch()

    def _examples(self, own: range, epoch: int) -> Iterator[Example]:
        if not own:
            return
        places, runs = self._places, self._runs(own)
        ahead = min(storage.requests_ahead(places.dataset.folder), _REQUESTS_AHEAD)
        random = np.random.default_rng([self._seed, epoch, own.start + 1])
        if self._shuffle:
            runs = [runs[at] for at in random.permutation(len(runs))]
        held: list[tuple[int, bytes]] = []
        size = 0
        for run, members in zip(runs, map_ahead(lambda run: places.members(*run), runs, ahead), strict=True):
            held += enumerate(members, run[0])
            size += sum(map(len, members))
            while held and (not self._shuffle or size > _SHUFFLED_BYTES or run is runs[-1]):
                if self._shuffle:
                    drawn = int(random.random() * len(held))
                    held[drawn], held[-1] = held[-1], held[drawn]
                elif len(held) == len(members):
                    held.reverse()
                row, member = held.pop()
                size -= len(member)
                yield self._decode(places.payload(row, member))

    def _runs(self, own: range) -> list[tuple[int, int]]:
        """Returns this worker's runs of records. All workers order the runs alike, and each takes its own stretch.

        The order does not depend on the epoch, so workers that disagree about the epoch still lose and repeat nothing.
        """
        starts = self._places.run_starts(min(_RUN_BYTES, self._places.lengths.sum() / _LEAST_RUNS))
        counts = np.diff(starts, append=len(self._places))
        if self._shuffle:
            order = np.random.default_rng(self._seed).permutation(len(starts))
            starts, counts = starts[order], counts[order]
        before = np.cumsum(counts) - counts
        firsts, stops = (starts + np.clip(edge - before, 0, counts) for edge in (own.start, own.stop))
        return [(first, stop) for first, stop in zip(firsts.tolist(), stops.tolist(), strict=True) if first < stop]


def _share(whole: range, number: int, count: int) -> range:
    return whole[len(whole) * number // count : len(whole) * (number + 1) // count]


def _launched_as() -> tuple[int, int]:
    """This process's rank, and the number of ranks."""
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        return int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    return 0, 1


def _register_with_torch() -> None:
    """Makes the stream pass a `DataLoader`'s check for `IterableDataset`, without importing PyTorch."""
    if data := sys.modules.get("torch.utils.data"):
        data.IterableDataset.register(ExampleStream)


class Examples(Displayed, Sequence[Example]):
    """The records of a split, in the order of the index. Each is read from its shard when it is asked for.

    It can be pickled and forked, so it works as it is in PyTorch's `DataLoader` and in Grain. A slice of it is another
    `Examples`. A volume is one example, however many records it takes.
    """

    def __init__(self, dataset: Dataset, splits: Sequence[str], preprocessing: Preprocessing | None) -> None:
        """Without `preprocessing`, an image is its stored values."""
        self._dataset, self._splits, self._preprocessing = dataset, splits, preprocessing
        self._schema, self._reader = dataset.schema, adapter_for(dataset.schema).reader(dataset, splits, preprocessing)
        self._rows = range(len(self._reader))
        encourage_reuse()

    @property
    def _display(self) -> NotebookView:  # type: ignore[override]
        where = f"of the split {' and '.join(self._splits)} of {self._dataset.folder}"
        return NotebookView(f"{counted(len(self), 'example')} {where}. The target is {self._schema.target.describe()}.")

    @property
    def classes(self) -> list[str]:
        """The names of the classes, the labels or the numbers."""
        return list(self._schema.target.names)

    def column(self, name: str) -> NDArray[Any]:
        """A column of the index, with a value for each example. `label` suits a weighted sampler, for example."""
        if name == "label":
            return self._dataset.truth(self._splits)[self._rows]
        column = self._dataset.column(name, self._splits)
        return pc.take(column, np.array(self._rows, np.int64)).to_numpy(zero_copy_only=False)

    def stream(
        self,
        *,
        shuffle: bool = True,
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
        even: bool = False,
    ) -> ExampleStream:
        """The same examples as an iterable that reads long runs of a shard at a time, which suits a bucket.

        Each example goes to one rank, and there to one of a `DataLoader`'s workers. The rank and the world size are by
        default those of `torch.distributed` or `torchrun`. With `even`, a few examples are left out of each pass so
        that all ranks get the same number.
        """
        reader = self._reader.streamed()
        if (rank is None) != (world_size is None):
            raise ScanshardError("Give both rank and world_size, or neither.")
        rank, world_size = _launched_as() if rank is None or world_size is None else (rank, world_size)
        if not 0 <= rank < world_size or seed < 0:
            raise ScanshardError(f"The rank must be from 0 to {world_size - 1}, and the seed 0 or more.")
        left_out = len(self) % world_size if even else 0
        share = _share(range(len(self) - left_out), rank, world_size)
        return ExampleStream(reader.places[self._rows], reader.decoded, share, shuffle, seed)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        encourage_reuse()  # in a worker that was spawned

    def __len__(self) -> int:
        return len(self._rows)

    @overload
    def __getitem__(self, position: SupportsIndex) -> Example: ...
    @overload
    def __getitem__(self, position: slice) -> Self: ...
    def __getitem__(self, position: SupportsIndex | slice) -> Example | Self:
        if isinstance(position, slice):
            part = copy.copy(self)
            part._rows = self._rows[position]
            return part
        if not -len(self) <= operator.index(position) < len(self):
            raise IndexError(f"There is no example {position} among {len(self):,}.")
        return self._reader(self._rows[position])

    def __getitems__(self, positions: Sequence[SupportsIndex]) -> list[Example]:
        """A `DataLoader` asks for a batch at once, so its requests to a bucket can overlap."""
        return list(map_ahead(self.__getitem__, positions, storage.requests_ahead(self._dataset.folder)))

    _repr_pretty_ = Displayed._repr_pretty_  # IPython would otherwise prefer this class's own `__repr__`

    def __repr__(self) -> str:
        """Grain compares this when it restores a checkpoint."""
        splits = ",".join(self._splits)
        return f"Examples({self._dataset.manifest.fingerprint}, {splits}, {self._rows}, {self._preprocessing})"
