"""A split as a sequence of NumPy examples, which `scanshard.read` returns."""

import copy
import operator
from collections.abc import Sequence
from typing import Any, Self, SupportsIndex, overload

import numpy as np
import pyarrow.compute as pc
from numpy.typing import NDArray

from scanshard.feeding.adapters import adapter_for
from scanshard.feeding.preprocessing import Preprocessing
from scanshard.feeding.readers import Example
from scanshard.feeding.streaming import ExampleStream
from scanshard.shards.dataset import Dataset
from scanshard.support import storage
from scanshard.support.memory import encourage_reuse
from scanshard.support.messages import counted
from scanshard.support.notebook import Displayed, NotebookView
from scanshard.support.threads import map_ahead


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
        return ExampleStream(reader.places[self._rows], reader.decoded, shuffle, seed, rank, world_size, even)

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
