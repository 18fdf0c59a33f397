"""`Item`, which refers to one piece of a conversion's work."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from scanshard.fields.base import Label
from scanshard.support.columns import ByPath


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
    units: Mapping[str, str] = field(default_factory=dict)  # pseudonyms of its patient, study and series, for the index

    @property
    def is_labelled(self) -> bool:
        return self.label is not None or self.split != "test"


Items = ByPath[Item]  # items that differ only in their paths are one `Item`, whose own path means nothing


def items_of(items: Iterable[Item]) -> Items:
    return ByPath.of((item.path, item) for item in items)


def each_item(items: Items) -> Iterator[Item]:
    """Makes every item afresh, so a change to one is lost."""
    for path, of in items:
        yield Item(path, of.group, of.label, of.split, of.part, of.weight, of.records, of.links, of.details, of.units)
