"""Examples as a shuffled stream, divided among ranks and among a `DataLoader`'s workers."""

import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from scanshard.shards.places import Places
from scanshard.support import storage
from scanshard.support.errors import ScanshardError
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
        self,
        places: Places,
        decode: Callable[[bytes], dict[str, Any]],
        shuffle: bool,
        seed: int,
        rank: int | None,
        world_size: int | None,
        even: bool,
    ) -> None:
        self._places, self._decode, self._shuffle, self._seed = places, decode, shuffle, seed
        self._epoch = 0
        if (rank is None) != (world_size is None):
            raise ScanshardError("Give both rank and world_size, or neither.")
        rank, world_size = _launched_as() if rank is None or world_size is None else (rank, world_size)
        if not 0 <= rank < world_size or seed < 0:
            raise ScanshardError(f"The rank must be from 0 to {world_size - 1}, and the seed 0 or more.")
        left_out = len(places) % world_size if even else 0
        self._share = _share(range(len(places) - left_out), rank, world_size)
        _register_with_torch()

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch

    def __len__(self) -> int:
        return len(self._share)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        data = sys.modules.get("torch.utils.data")
        worker = data.get_worker_info() if data else None
        own = _share(self._share, worker.id, worker.num_workers) if worker else self._share
        self._epoch += 1  # persistent workers never hear of `set_epoch`, so they count their passes themselves
        return self._examples(own, self._epoch - 1)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        _register_with_torch()

    def _examples(self, own: range, epoch: int) -> Iterator[dict[str, Any]]:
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
