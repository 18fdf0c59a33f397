"""The items that a task sends to a worker, with the sizes and versions of their files."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import xxhash
from numpy.typing import NDArray

from scanshard.sources.items import Item
from scanshard.support.spool import unspooled
from scanshard.support.storage.files import Files


@dataclass(frozen=True)
class ItemBatch:
    """Some items, with everything else that decides their records. It travels as JSON."""

    common: str  # a fingerprint of what every `read` is given
    paths: list[str]
    alike: list[str]  # the rest of each different item, as `described` gives it
    codes: list[int]  # of each path's item among those
    sizes: list[int | None]  # of each item's file; None if the item is no file, such as a row of a table
    versions: list[int]

    @classmethod
    def of(cls, common: str, paths: list[str], described: Iterable[str], files: Files, rows: NDArray[Any]) -> Self:
        """`rows` says where each item's file is among the files."""
        sizes = [None if row < 0 else size for row, size in zip(rows.tolist(), files.sizes[rows].tolist(), strict=True)]
        versions = [0 if size is None else version for size, version in zip(sizes, files.versions(rows), strict=True)]
        known: dict[str, int] = {}
        codes = [known.setdefault(text, len(known)) for text in described]
        return cls(common, paths, list(known), codes, sizes, versions)

    @classmethod
    def from_json(cls, text: str) -> Self:
        head, *alike = text.split("\n")
        return cls(**json.loads(head), alike=alike)

    def as_json(self) -> str:
        """A line for each item, so that their JSON is not escaped a second time."""
        return "\n".join(
            [_as_text({name: own for name, own in vars(self).items() if name not in ("alike", "items")}), *self.alike]
        )

    @cached_property
    def items(self) -> list[Item]:
        alike = list(map(json.loads, self.alike))
        return [Item(path, *alike[code]) for path, code in zip(self.paths, self.codes, strict=True)]

    def item_keys(self) -> list[str]:
        """A key for each item, which changes whenever its records could."""
        each = zip(self.paths, self.sizes, self.versions, self.codes, strict=True)
        return [
            digest(f"{self.common}\0{path}\0{size} {version} {self.alike[code]}") for path, size, version, code in each
        ]


def described(item: Item, *, with_split: bool) -> str:
    """All of an item but its path. Only a user's kind may look at its split, so others' records outlast a new one."""
    split = item.split if with_split else None
    return _as_text([item.group, item.label, split, item.part, item.weight, item.records, (), item.details, item.units])


_as_text = json.JSONEncoder(default=unspooled, check_circular=False).encode


def digest(text: str) -> str:
    return xxhash.xxh3_128_hexdigest(text.encode())
