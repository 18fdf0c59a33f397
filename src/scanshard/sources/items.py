"""`Item`, which refers to one piece of a conversion's work, and `Items`, which holds millions of them in columns."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, Self

from scanshard.fields.base import Label


@dataclass(slots=True)
class Item:
    """A reference to a piece of work: a file, a table row or a region of a slide. It travels as JSON."""

    path: str  # the input that it belongs to, as rejects.jsonl would name it
    group: str  # items of one group stay in one split
    label: Label | None = None  # a class's index, or a number for each label or measurement, with NaN for unknown
    split: str | None = None  # None leaves it to the planner; unlabelled items say "test"
    part: str = ""  # tells apart the items of one input
    weight: float = 1.0  # in proportion to the bytes that it will become
    records: int = 1  # how many it is expected to give
    links: tuple[str, ...] = ()  # groups that share a link also share a split
    details: Mapping[str, Any] = field(default_factory=dict)  # anything else that `read` needs


@dataclass
class Items:
    """Many items, as one list for each of `Item`'s attributes.

    To save memory, items that are alike should refer to the same values.

    Iterating makes each `Item` afresh, so a change to one is lost.
    """

    path: list[str] = field(default_factory=list)
    group: list[str] = field(default_factory=list)
    label: list[Label | None] = field(default_factory=list)
    split: list[str | None] = field(default_factory=list)
    part: list[str] = field(default_factory=list)
    weight: list[float] = field(default_factory=list)
    records: list[int] = field(default_factory=list)
    links: list[tuple[str, ...]] = field(default_factory=list)
    details: list[Mapping[str, Any]] = field(default_factory=list)

    @classmethod
    def of(cls, items: Iterable[Item]) -> Self:
        found, items = cls(), iter(items)
        while some := list(itertools.islice(items, _AT_ONCE)):
            for name in _NAMES:
                getattr(found, name).extend(map(attrgetter(name), some))
        return found

    def take(self, rows: Sequence[int]) -> Self:
        return type(self)(*(list(map(column.__getitem__, rows)) for column in vars(self).values()))

    def drop(self, paths: set[str]) -> None:
        """Removes the items of some inputs."""
        kept = bytes(path not in paths for path in self.path)
        for name in _NAMES:
            setattr(self, name, list(itertools.compress(getattr(self, name), kept)))

    def __len__(self) -> int:
        return len(self.path)

    def __iter__(self) -> Iterator[Item]:
        return map(Item, *vars(self).values())


_NAMES = [each.name for each in dataclasses.fields(Item)]
_AT_ONCE = 1024
