"""Pools records into the series, studies or patients that they belong to."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from scanshard.fields.schema import Schema
from scanshard.support.errors import ScanshardError


def require_unit(schema: Schema, unit: str, source: str) -> None:
    if unit not in (known := schema.units):
        remedy = "Convert it as slides" if unit == "slide" else f"Give its table of labels a column {unit}_id"
        if known:
            remedy += f", or use --by {' or '.join(known)}"
        raise ScanshardError(f"{source} does not say which {unit} each record belongs to. {remedy}.")


@dataclass(frozen=True)
class Units:
    """The unit of each row, numbered from 0 in the order in which the units first appear."""

    numbers: NDArray[np.int64]

    @classmethod
    def of(cls, rows: pa.Table, schema: Schema, unit: str) -> Self:
        """A record whose unit is unknown is a unit by itself."""

        def column(name: str) -> list[Any]:
            return (
                rows[schema.units[name]].to_pylist()
                if schema.units.get(name) in rows.column_names
                else [None] * len(rows)
            )

        # Series are often numbered afresh for each study, and studies for each patient.
        larger = [column(name) for name in {"series": ("patient", "study"), "study": ("patient",)}.get(unit, ())]
        keys = zip([own or row for row, own in enumerate(column(unit))], *larger, strict=True)
        numbers: dict[tuple[Any, ...], int] = {}
        return cls(np.array([numbers.setdefault(key, len(numbers)) for key in keys], np.int64))

    @property
    def first_rows(self) -> NDArray[np.int64]:
        return np.unique(self.numbers, return_index=True)[1]

    @property
    def sizes(self) -> NDArray[np.int64]:
        return np.bincount(self.numbers)

    def mean(self, outputs: NDArray[np.float64]) -> NDArray[np.float64]:
        return np.stack([np.bincount(self.numbers, column) for column in outputs.T], axis=1) / self.sizes[:, None]
