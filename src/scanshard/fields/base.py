"""The base classes of the fields: those that a model takes, and those that it learns."""

import re
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict

from scanshard.fields.cells import Column
from scanshard.formats.drawing import encoded
from scanshard.formats.records.example import Feature
from scanshard.support.errors import ScanshardError, some_of

Features: TypeAlias = dict[str, Feature]
Parsed: TypeAlias = Mapping[str, list[Any]]  # a record as `decode_example` returns it
Label: TypeAlias = int | Sequence[float]
Truth: TypeAlias = NDArray[Any]  # the labels of many records, one to a row


class Field(BaseModel):
    """One thing that each record of a dataset holds. Its attributes are stored in the manifest."""

    model_config = ConfigDict(frozen=True)

    @property
    def needs_scipy(self) -> bool:
        """Whether its prediction needs the parts of SciPy that the smallest install lacks."""
        return False


class InputField(Field):
    """A field that a model takes."""

    type: str  # tells the inputs apart in a manifest, and names the field's adapter in `feeding`

    name: ClassVar[str] = "image"  # its key in an example
    part_columns: ClassVar[tuple[str, ...]] = ()  # of the index, which `leading` needs

    @property
    def layout(self) -> str:
        """What the examples are cut from, which decides how predictions are put together again."""
        return self.type

    @property
    def flipped_axes(self) -> list[tuple[int, ...]]:
        """The axes of a batch along which it can be flipped, in each way that keeps its labels true."""
        return []

    def decode(self, record: Parsed) -> Any:
        """Returns this field's value in a record, as NumPy."""
        raise NotImplementedError

    def leading(self, index: Any) -> Any:
        """Keeps one row of an index for each example."""
        return index

    def is_whole(self, rows: Sequence[Mapping[str, Any]]) -> bool:
        """Whether the records of these rows make up an example."""
        return True

    def require_like(self, given: "InputField", model: str, source: str) -> None:
        """Refuses the input of a `source` that a `model` of this field cannot take."""
        if given.type != self.type:
            raise ScanshardError(f"{model} takes {self.type} records, and {source} has none. Check the two paths.")


class Move(NamedTuple):
    """How an image was flipped, turned or cut."""

    pixels: Callable[[Any], Any]  # does the same to any array of the image's size, and invents no value


class Target(Field):
    """The field that is learnt. A record's `label` feature and the index's `label` column belong to it."""

    task: str  # tells the targets apart in a manifest
    names: list[str]  # of the classes, the labels or the numbers

    feature: ClassVar[str] = "label"  # the key in an example of what a model's output is compared with
    noun: ClassVar[str] = "class"  # what one of `names` is
    label_dtype: ClassVar[str] = "int32"
    counts_are: ClassVar[str] = "classes"  # what `counts` counts
    lacking: ClassVar[str] = "example of class"  # what a split has none of when a count is zero

    @property
    def option(self) -> str:
        """What `--task` calls it."""
        return self.task

    @property
    def label_shape(self) -> tuple[int, ...]:
        """The shape of one label: empty for a class's index, and one dimension for a vector of floats."""
        raise NotImplementedError

    def label_in(self, record: Parsed) -> Any:
        """Returns a record's label, or the value that stands for none."""
        raise NotImplementedError

    def array_for(self, input_shape: Sequence[int]) -> tuple[tuple[int, ...], str]:
        """The shape and the type of this target's value, beside an input of that shape."""
        return self.label_shape, self.label_dtype

    def moved(self, value: Any, move: Move) -> Any:
        """Returns this target's value, or a prediction of it, once its image has been moved. A label stays as it is."""
        return value

    def require_tiles(self, own: InputField, given: InputField, model: str, source: str) -> None:
        """Refuses an input on which a model's answers have no place. It was trained on `own`."""

    def names_for(self, given: "Target", *, in_order: bool) -> list[str]:
        """The names under which another target's classes, labels or numbers are matched with these.

        There are none for another task. With `in_order`, columns that all have other names are matched by position.
        """
        return given.names if given.task == self.task else []

    def lacking_in(self, names: Sequence[str]) -> list[str]:
        """Those of this target's names that go unscored on data that has only `names`."""
        return []

    @property
    def legend(self) -> str:
        """Says how `drawn` shows the target."""
        return ""

    def drawn(self, picture: NDArray[np.uint8], value: Any, aspect: float) -> bytes:
        """Encodes an RGB picture for a report, with this target's value on it if that has a place there."""
        return encoded(picture, longest_side=320)

    def stacked(self, labels: Sequence[Label | None]) -> Truth:
        """Makes one array of many records' labels. None is a record without a label."""
        raise NotImplementedError

    def is_known(self, truth: Truth) -> NDArray[np.bool_]:
        """Whether each record has anything to be scored against."""
        raise NotImplementedError

    def renamed(self, truth: Truth, names: Sequence[str]) -> Truth:
        """Puts labels that follow another dataset's `names` into the order of this target's own."""
        raise NotImplementedError

    def of_units(self, truth: Truth, units: NDArray[np.int64], positive: int) -> Truth:
        """Pools the records' labels into one for each unit.

        `units` numbers each record's unit from 0. Of two classes, `positive` is the one that is a finding.
        """
        raise NotImplementedError

    def strata(self, labels: Sequence[Label | None]) -> Iterator[Sequence[Hashable]]:
        """Yields the strata of each label. A split gets its share of every stratum."""
        raise NotImplementedError

    def contrasts(self, truth: Truth) -> dict[str, NDArray[np.int64]]:
        """Returns named ways to divide the records into classes, with -1 for unknown.

        The check for shortcuts tests whether a column of the index predicts any of them.
        """
        raise NotImplementedError

    def counts(self, truth: Truth) -> list[int]:
        """A count of records for each name, which the manifest keeps as `class_counts`."""
        raise NotImplementedError

    def describe(self) -> str:
        """Says in a phrase what is learnt."""
        raise NotImplementedError

    def describe_counts(self, counts: Sequence[int]) -> str:
        each = [f"{name}: {count:,}" for name, count in zip(self.names, counts, strict=True)]
        return f"{self.counts_are} {some_of(each, 6)}"

    def spell(self, label: Any) -> str:
        """One record's label in words."""
        raise NotImplementedError

    def position_of(self, name: str) -> int:
        """Finds a name that another table may spell with other case or spacing. Returns -1 if it is unknown."""
        if name in self.names:
            return self.names.index(name)
        alike = [position for position, own in enumerate(self.names) if _plain(own) == _plain(name)]
        return alike[0] if len(alike) == 1 else -1


class Vector(Target):
    """A target with one float for each name. NaN means that the value is unknown."""

    noun: ClassVar[str] = "label"
    label_dtype: ClassVar[str] = "float32"

    @classmethod
    def read_column(cls, column: Column) -> dict[str, float]:
        """Returns the value of each spelling in a table's column. Spellings of an unknown value are left out."""
        raise NotImplementedError

    @property
    def label_shape(self) -> tuple[int, ...]:
        return (len(self.names),)

    def label_in(self, record: Parsed) -> NDArray[np.float32]:
        return np.array(record.get("label") or [np.nan] * len(self.names), np.float32)

    def names_for(self, given: Target, *, in_order: bool) -> list[str]:
        names = super().names_for(given, in_order=in_order)
        none_match = all(self.position_of(name) < 0 for name in names)
        return self.names if in_order and none_match and len(names) == len(self.names) else names

    def lacking_in(self, names: Sequence[str]) -> list[str]:
        found = set(map(self.position_of, names))
        return [name for at, name in enumerate(self.names) if at not in found]

    def stacked(self, labels: Sequence[Label | None]) -> Truth:
        unknown = [np.nan] * len(self.names)
        return np.array([unknown if each is None else each for each in labels], float).reshape(-1, len(self.names))

    def is_known(self, truth: Truth) -> NDArray[np.bool_]:
        return np.asarray(~np.isnan(truth).all(axis=1))

    def renamed(self, truth: Truth, names: Sequence[str]) -> Truth:
        own = np.full((len(truth), len(self.names)), np.nan)
        for column, name in enumerate(names):
            if (position := self.position_of(name)) >= 0:
                own[:, position] = truth[:, column]
        return own


def _plain(name: str) -> str:
    return re.sub(r"[\s_]+", "", name).casefold()
