"""The items that a task sends to a worker, with the sizes and versions of their files."""

import json
from dataclasses import dataclass
from typing import Self

import numpy as np
import xxhash
from numpy.typing import NDArray

from scanshard.sources.items import Items
from scanshard.support.spool import unspooled
from scanshard.support.storage.files import Files


@dataclass(frozen=True)
class ItemBatch:
    """Some items, with everything else that decides their records. It travels as JSON."""

    common: str  # a fingerprint of what every `read` is given
    reads_split: bool  # a user's kind may look at an item's split
    items: Items
    sizes: list[int | None]  # of each item's file; None if the item is no file, such as a row of a table
    versions: list[int]

    @classmethod
    def of(cls, common: str, reads_split: bool, items: Items, files: Files, rows: NDArray[np.int64]) -> Self:
        """`rows` says where each item's file is among the files."""
        sizes = [None if row < 0 else size for row, size in zip(rows.tolist(), files.sizes[rows].tolist(), strict=True)]
        versions = [0 if size is None else version for size, version in zip(sizes, files.versions(rows), strict=True)]
        return cls(common, reads_split, items, sizes, versions)

    @classmethod
    def from_json(cls, text: str) -> Self:
        fields = json.loads(text)
        return cls(**fields | {"items": Items(**fields["items"], links=[()] * len(fields["sizes"]))})

    def as_json(self) -> str:
        columns = {name: column for name, column in vars(self.items).items() if name != "links"}
        return _as_text(vars(self) | {"items": columns})

    def item_keys(self) -> list[str]:
        """A key for each item, which changes whenever its records could."""
        keys = []
        for item, size, version in zip(self.items, self.sizes, self.versions, strict=True):
            file = None if size is None else (size, version)
            own = [item.path, file, item.part, item.group, item.label, item.records, item.details]
            keys.append(digest(_as_text([self.common, own, self.reads_split and item.split])))
        return keys


_as_text = json.JSONEncoder(default=unspooled, check_circular=False).encode


def digest(text: str) -> str:
    return xxhash.xxh3_128_hexdigest(text.encode())
