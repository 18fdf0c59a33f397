"""Puts a stored volume together again from its slabs."""

import bisect
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from scanshard.fields.base import Parsed
from scanshard.fields.image import Image
from scanshard.fields.label_map import COVERED, LabelMap
from scanshard.fields.mask import stored_mask
from scanshard.formats.volumes.grid import Grid
from scanshard.formats.volumes.resampling import resample_labels
from scanshard.shards.dataset import FIRST_SLICE, REPAIR, Dataset
from scanshard.shards.manifest import INDEX
from scanshard.support import storage
from scanshard.support.errors import ScanshardError
from scanshard.support.threads import map_ahead

Row = dict[str, Any]


@dataclass(frozen=True)
class Slab:
    """One record's values, with channels last, and its mask."""

    values: NDArray[Any]
    mask: NDArray[np.uint8] | None


@dataclass(frozen=True, eq=False)
class StoredCase:
    """One volume of a dataset. It has the index's rows in the order of their slices, and reads their records."""

    rows: Sequence[Row]
    record: Callable[[Row], Parsed]
    ahead: int = 1  # how many records may be fetched at once
    prepared: Sequence[tuple[Any, Any]] = ()  # pairs of a preprocessing and what it has made of this case already

    @property
    def id(self) -> str:
        return self.rows[0]["id"]

    @cached_property
    def grid(self) -> Grid:
        return stored_grid(self.rows[0])

    @property
    def source_grid(self) -> Grid:
        return source_grid(self.rows[0])

    @property
    def has_mask(self) -> bool:
        return self.rows[0].get("mask_pixels") is not None

    def slabs_between(self, start: int, stop: int) -> range:
        """The slabs that hold some of these slices."""
        firsts = [row[FIRST_SLICE] for row in self.rows]
        return range(max(bisect.bisect_right(firsts, start) - 1, 0), bisect.bisect_left(firsts, stop))

    def slab(self, number: int) -> Slab:
        return self._decoded(self.record(self.rows[number]))

    def _decoded(self, record: Parsed) -> Slab:
        return Slab(Image().decode(record), stored_mask(record)[..., 0] if self.has_mask else None)

    def whole(self) -> Slab:
        return self.with_source_mask(False)[0]

    def with_source_mask(
        self, is_wanted: bool = True, covered: list[NDArray[np.uint8]] | None = None
    ) -> tuple[Slab, NDArray[np.uint8] | None]:
        """Returns the whole case, and also its mask as it was drawn, on the source's own grid.

        `covered` receives layers of the classes that this mask covers.
        """
        dtype = np.result_type(*(row["dtype"] for row in self.rows))
        values = np.empty((*self.grid.shape, self.rows[0]["channels"]), np.float32 if dtype.kind == "f" else dtype)
        mask, drawn = np.zeros(self.grid.shape, np.uint8), None
        for row, record in zip(self.rows, map_ahead(self.record, self.rows, self.ahead), strict=True):
            slab, slices = self._decoded(record), slice(row[FIRST_SLICE], row[FIRST_SLICE] + row["depth"])
            values[slices] = slab.values
            if slab.mask is not None:
                mask[slices] = slab.mask
            if is_wanted and (part := LabelMap.decode_source(record)):
                drawn = np.zeros(self.source_grid.shape, np.uint8) if drawn is None else drawn
                drawn[part[0]] = part[1]
            if covered is not None and (part := LabelMap.decode_source(record, COVERED)):
                (layers, *box), planes = part
                covered += [np.zeros(self.source_grid.shape, np.uint8) for _ in range(len(covered), layers.stop)]
                for layer, own in zip(covered[layers], planes, strict=True):
                    layer[*box] = own
        if is_wanted and self.has_mask and drawn is None:
            drawn = resample_labels(mask, self.grid, self.source_grid)
        return Slab(values, mask if self.has_mask else None), drawn


def stored_grid(row: Row) -> Grid:
    return Grid.of([row["case_depth"], row["height"], row["width"]], row["affine"])


def source_grid(row: Row) -> Grid:
    return Grid.of(row["source_shape"], row["source_affine"])


def stored_cases(dataset: Dataset, splits: Sequence[str]) -> list[StoredCase]:
    """Returns the volumes of some splits, in the order of `Dataset.examples`."""
    slabs, ids = defaultdict(list), []
    for row in dataset.index(None, splits).to_pylist():
        slabs[row["case"]].append(row)
        ids += [] if row[FIRST_SLICE] else [row["case"]]
    ahead = storage.requests_ahead(dataset.folder)
    cases = [StoredCase(sorted(slabs[id], key=lambda row: row[FIRST_SLICE]), dataset.record, ahead) for id in ids]
    if len(ids) != len(slabs) or any(sum(row["depth"] for row in case.rows) != case.grid.shape[0] for case in cases):
        raise ScanshardError(f"{dataset.path(INDEX)} lacks some slabs of a volume. {REPAIR}")
    return cases
