"""The base class of the input fields' adapters. Code above `feeding` asks an adapter, and never tests a field's type.

An adapter's class reads a dataset of its field. An instance is the size, channels or tokens that were chosen for a
model, and the model stores it.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pydantic import BaseModel

from scanshard.feeding.readers import Chunk, Reader, RecordReader, cases_in_shard
from scanshard.feeding.stored import Stored
from scanshard.fields.base import Parsed
from scanshard.fields.schema import Schema, unknown_input
from scanshard.shards.dataset import Dataset
from scanshard.shards.volumes import Row, StoredCase
from scanshard.support.config.options import TrainOptions
from scanshard.support.errors import ScanshardError
from scanshard.support.messages import counted

if TYPE_CHECKING:
    from scanshard.feeding.supply import Supply

Traits = Mapping[str, str | float | None]  # by their names; None where one is unknown
Files = dict[str, tuple[str, bytes]]  # the ending and the content of a case's image, and of its mask if it has one


@dataclass(frozen=True)
class Choice:
    """What the user and the model ask of the preprocessing."""

    size: int | None = None
    window: str | Sequence[str] | None = None
    patch: str | None = None
    normalize: str | None = None
    accelerator: str = "cpu"
    usual_side: int | None = None  # of the encoder's images, which is taken if there is no `size`

    def refuse_volume_options(self, folder: str) -> None:
        if self.patch or self.normalize:
            raise ScanshardError(f"--patch and --normalize are for volumes, and {folder} has none. Leave them out.")


class Spread(NamedTuple):
    """Values for a histogram."""

    title: str
    unit: str
    counted: str
    values: NDArray[Any]


class Preprocessing(BaseModel):
    """How the examples of one input field reach a model. The defaults suit an example that is one record."""

    input: str  # the field's type

    examples_are: ClassVar[str] = "images"  # what the pace of training counts
    is_augmented: ClassVar[bool] = True
    is_made_by_workers: ClassVar[bool] = False  # whether those that read raw input give its `arrays`
    batch_size: ClassVar[int] = 16  # on each replica, in prediction
    shown_as: ClassVar[Literal["gallery", "wide", "table"]] = "gallery"  # in a report

    @classmethod
    def choose(cls, dataset: Dataset, splits: Sequence[str], choice: Choice) -> Self:
        """Chooses what suits the examples of some splits."""
        raise unknown_input(dataset.folder)

    @classmethod
    def for_anything(cls, schema: Schema, side: int, window: str | None) -> Self:
        """For raw input that no model was trained on, whose forms are not known until it is read."""
        raise NotImplementedError

    @classmethod
    def reader(cls, dataset: Dataset, splits: Sequence[str], chosen: Self | None) -> Reader:
        """Reads examples in any order. Unless a preprocessing is `chosen`, they hold the stored values."""
        return RecordReader(dataset, splits, chosen)

    @classmethod
    def chunks(cls, dataset: Dataset, split: str, index: pa.Table) -> Iterator[Chunk]:
        """Divides a split for reading it in order. `index` has its rows."""
        start = 0
        for shard in dataset.shards([split]):
            rows, start = index.slice(start, shard.records), start + shard.records
            yield Chunk(shard.path, split, len(rows), partial(cases_in_shard, dataset, shard, rows), rows)

    @classmethod
    def files(cls, dataset: Dataset, splits: Sequence[str]) -> Iterator[tuple[Row, Files]]:
        """Each example's stored values, in a format that any viewer opens."""
        raise ScanshardError(f"{dataset.folder} holds no images. Read its records with `scanshard.read`.")

    @property
    def shape(self) -> tuple[int, ...]:
        """Of what the network sees."""
        raise NotImplementedError

    def tensors(self, record: Any, stored: Stored) -> dict[str, Any]:
        """Decodes a serialised record in TensorFlow, into its id, its target, and the `inputs` that reach a device."""
        raise NotImplementedError

    def arrays(self, case: StoredCase, stored: Stored) -> dict[str, NDArray[Any]]:
        """The same `inputs`, in NumPy."""
        raise NotImplementedError

    def example(self, record: Parsed, stored: Stored) -> dict[str, NDArray[Any]]:
        """What the network sees of a record, with the record's mask at that size if it has one."""
        raise NotImplementedError

    def synthetic(self, random: np.random.Generator) -> dict[str, NDArray[Any]]:
        """Random `inputs` with the usual range of values."""
        return {"seen": random.random(self.shape, np.float32)}

    def supply(self, dataset: Dataset, splits: Sequence[str], stored: Stored) -> "Supply":
        """The splits' examples in `tf.data`."""
        from scanshard.feeding.supply import Supply

        return Supply(dataset, splits, self, stored)

    def read_tokenizer(self, folder: str) -> bytes | None:
        """The tokenizer in a model's folder, if the model needs one."""
        return None

    def stored_for(self, folder: str, stored: Stored, attachment: Callable[[str], bytes]) -> Stored:
        """Says how the model in `folder` is to decode other data, which has these attachments."""
        return stored

    def spec_values(self, accelerator: str) -> dict[str, Any]:
        """What a `ModelSpec` has for this input alone."""
        return {}

    def check_training(self, options: TrainOptions, *, is_remote: bool) -> None:
        """Refuses options that do not suit this input. With `is_remote`, the shards are read on a TPU's workers."""
        if options.mixup:
            raise ScanshardError("--mixup blends 2-D images, and this data has none. Leave it out.")

    def has_one_embedding(self, options: TrainOptions) -> bool:
        """Whether a frozen backbone would give a record the same vector in every epoch."""
        return True

    def adopted_size(self, options: TrainOptions | Choice, folder: str) -> int | None:
        """Returns the `size` that gives this preprocessing. Refuses options that ask for another than `folder` has."""
        return options.size

    def carried_to(self, dataset: Dataset, splits: Sequence[str], choice: Choice, model: str) -> Self:
        """What the trained `model` that has this preprocessing takes when it goes on to other data."""
        choice.refuse_volume_options(dataset.folder)
        self.adopted_size(choice, model)
        return self

    def epoch_length(self, examples: int, accelerator: str) -> int:
        return examples

    def highest_rate(self, accelerator: str) -> float:
        """The most that the default learning rate may be."""
        return math.inf

    def describe(self, examples: int) -> str:
        return counted(examples, "record")

    def facts(self, schema: Schema) -> dict[str, str]:
        """What is done to an input, for a model's card."""
        return {}

    def traits(self, row: Row, schema: Schema) -> Traits:
        """What an example has that no preprocessing can change, from its row of an index."""
        return {}

    def views(self, dataset: Dataset, rows: Sequence[Row]) -> Iterator[Any]:
        """Shows some examples as the model sees them: an encoded picture of each, or a text for a table."""
        raise NotImplementedError

    def describe_views(self) -> str:
        return ""

    def spreads(self, dataset: Dataset, rows: Sequence[Row]) -> Iterator[Spread]:
        """How the stored values are spread, judged from some examples."""
        by_unit = defaultdict(list)
        for row in rows:
            values = dataset.schema.input.decode(dataset.record(row)).ravel()
            values = values[:: len(values) // 50_000 * 6 + 1].astype(np.float64)
            by_unit["Hounsfield units" if row.get("hounsfield") else "stored value"].append(values[np.isfinite(values)])
        for unit, parts in by_unit.items():
            yield Spread(f"Intensities of {counted(len(parts), 'example')}", unit, "pixels", np.concatenate(parts))
