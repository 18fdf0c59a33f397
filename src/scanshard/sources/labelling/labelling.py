"""What is known about each input from its table or its folders, whichever kind of data it is."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from scanshard.fields.base import Label
from scanshard.fields.classes import Class
from scanshard.fields.schema import AnyTarget
from scanshard.sources.base import Item, Reject
from scanshard.sources.labelling.splits import split_to_keep
from scanshard.support.config.options import ConvertOptions

UNITS = ("patient", "study", "series")  # from the largest down

_RECORDS_PER_UNIT = 1.25  # with fewer, metrics by record and by unit hardly differ


@dataclass
class Labelling:
    """The labels, groups and splits of some inputs. Each mapping is by the input's path."""

    target: AnyTarget = field(default_factory=lambda: Class(names=[]))
    label: dict[str, Label] = field(default_factory=dict)
    group: dict[str, str] = field(default_factory=dict)  # pseudonyms, like the next three
    person: dict[str, str] = field(default_factory=dict)  # the patient, in a form that ignores spelling
    folder: dict[str, str] = field(default_factory=dict)  # the folder that the input's row names
    units: dict[str, dict[str, str]] = field(default_factory=lambda: defaultdict(dict))  # by patient, study or series
    split: dict[str, str] = field(default_factory=dict)
    unusable: set[str] = field(default_factory=set)  # files that have a label and are not images
    reading: dict[str, str] = field(default_factory=dict)  # as `Catalog.reading`
    facts: dict[str, Any] = field(default_factory=dict)

    def with_rejects(self, rejects: Sequence[Reject]) -> list[Reject]:
        """Turns each skipped file that has a label into a rejected one, since it was meant as input."""
        return [
            Reject(each.path, "rejected", f"it has a label, but is {each.reason}; check the file")
            if each.status == "skipped" and each.path in self.unusable
            else each
            for each in rejects
        ]

    def split_keeper(self, options: ConvertOptions) -> Callable[[str], str | None]:
        """Returns a function from an input's path to its split, or to None if the planner is to choose.

        An input without a label goes to the test split.
        """
        given = set(self.split.values())
        kept = {split: split_to_keep(split, given, options) for split in (None, *given)}
        return lambda path: kept[self.split.get(path)] if path in self.label else "test"

    def units_of(self, path: str) -> dict[str, str]:
        """The input's patient, study and series. A folder that its row names stands in for those that are unknown."""
        patient = self.group.get(path)
        found = {
            unit: self.units[unit].get(path) or (patient if unit == "patient" else None) or self.folder.get(path)
            for unit in UNITS
        }
        found["person"] = self.person.get(path)
        return {unit: value for unit, value in found.items() if value}


def label_unit(items: Iterable[Item], units: Iterable[str]) -> str:
    """Returns the largest unit whose records always share their label, or else "record".

    An item's units are among its details.
    """
    for unit in (unit for unit in UNITS if unit in units):
        labels: dict[tuple[str, str], Label] = {}
        records = 0
        for item in items:
            if item.label is not None:
                first = labels.setdefault((item.group, item.details.get(unit) or item.path), item.label)
                if first is not item.label and str(first) != str(item.label):
                    break
                records += item.records
        else:
            if labels and records >= _RECORDS_PER_UNIT * len(labels):
                return unit
    return "record"


def units_in(items: Sequence[Item]) -> Mapping[str, str]:
    """The units that some item has, each under its own name in the index."""
    return {unit: unit for unit in UNITS if any(item.details.get(unit) for item in items)}
