"""A split as a sequence of NumPy examples, which `scanshard.read` returns."""

import copy
import operator
from collections.abc import Sequence
from typing import Any, Self, SupportsIndex, overload

import numpy as np
import pyarrow.compute as pc
from numpy.typing import NDArray

from scanshard.feeding.arrays import presented_image, presented_mask
from scanshard.feeding.preprocessing import ImagePreprocessing, Preprocessing, Stored
from scanshard.feeding.streaming import ExampleStream
from scanshard.feeding.volume_examples import CaseReader
from scanshard.feeding.volume_preprocessing import VolumePreprocessing
from scanshard.fields.classes import UNLABELLED
from scanshard.fields.mask import stored_mask
from scanshard.fields.tokens import Tokens
from scanshard.fields.volume import Volume
from scanshard.formats.records.example import decode_example
from scanshard.shards.dataset import Dataset
from scanshard.shards.places import Places
from scanshard.shards.volumes import stored_cases
from scanshard.support import storage
from scanshard.support.errors import ScanshardError
from scanshard.support.memory import encourage_reuse
from scanshard.support.messages import counted
from scanshard.support.notebook import Displayed, NotebookView
from scanshard.support.threads import map_ahead

Example = dict[str, Any]


class Examples(Displayed, Sequence[Example]):
    """The records of a split, in the order of the index. Each is read from its shard when it is asked for.

    It can be pickled and forked, so it works as it is in PyTorch's `DataLoader` and in Grain. A slice of it is another
    `Examples`. A volume is one example, however many records it takes.
    """

    def __init__(self, dataset: Dataset, splits: Sequence[str], preprocessing: Preprocessing | None) -> None:
        """Without `preprocessing`, an image is its stored values."""
        self._dataset, self._splits, self._preprocessing = dataset, splits, preprocessing
        self._stored, self._schema = Stored.of(dataset), dataset.schema
        self._places = Places.of(dataset, splits)
        self._cases = None
        if isinstance(self._schema.input, Volume):
            assert preprocessing is None or isinstance(preprocessing, VolumePreprocessing)
            self._cases = CaseReader(stored_cases(dataset, splits), self._schema.target, preprocessing)
        self._rows = range(len(self._cases.cases if self._cases else self._places))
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
        if self._cases:
            raise ScanshardError("A volume is large enough to be read by itself. Index these examples instead.")
        return ExampleStream(self._places[self._rows], self._decoded, shuffle, seed, rank, world_size, even)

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
        row = self._rows[position]
        if self._cases:
            return self._cases(row)
        (member,) = self._places.members(row, row + 1)
        return self._decoded(self._places.payload(row, member))

    def __getitems__(self, positions: Sequence[SupportsIndex]) -> list[Example]:
        """A `DataLoader` asks for a batch at once, so its requests to a bucket can overlap."""
        return list(map_ahead(self.__getitem__, positions, storage.requests_ahead(self._dataset.folder)))

    _repr_pretty_ = Displayed._repr_pretty_  # IPython would otherwise prefer this class's own `__repr__`

    def __repr__(self) -> str:
        """Grain compares this when it restores a checkpoint."""
        splits = ",".join(self._splits)
        return f"Examples({self._dataset.manifest.fingerprint}, {splits}, {self._rows}, {self._preprocessing})"

    def _decoded(self, payload: bytes) -> Example:
        record, target, field = decode_example(payload), self._schema.target, self._schema.input
        label = target.decode(record) if target.label_shape else np.int32(record.get("label", [UNLABELLED])[0])
        example = {"id": record["id"][0], "label": label}
        if isinstance(field, Tokens):
            return example | {"tokens": field.decode(record)}
        if isinstance(self._preprocessing, ImagePreprocessing):
            example["image"] = presented_image(record, self._preprocessing, self._stored)
            return example | (
                {"mask": presented_mask(record, self._preprocessing, self._stored)} if self._stored.masks else {}
            )
        # PyTorch warns of an array that cannot be written to.
        example["image"] = np.require(field.decode(record), requirements="W")
        return example | ({"mask": np.require(stored_mask(record), requirements="W")} if self._stored.masks else {})
