"""One or several measurements for each record."""

import re
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from scanshard.fields.base import Label, Truth, Vector
from scanshard.fields.cells import Column
from scanshard.support.errors import some_of
from scanshard.support.messages import figure

_STRATA = 5
_LARGEST = 1e30  # records hold float32
_CODES_FOR_UNKNOWN = (-1, -9, -99, -999, -9999, 999, 9999)
_WITH_POINT = re.compile(r"[-+]?((\d+|[1-9]\d{0,2}(,\d{3})+)(\.\d*)?|\.\d+)([eE][-+]?\d+)?")
_SWAP_MARKS = str.maketrans(",.", ".,")


class Numbers(Vector):
    """Each number is in the table's own units, or NaN where it is unknown."""

    task: Literal["regression"] = "regression"

    counts_are = "values"
    lacking = "value of"

    @classmethod
    def read_column(cls, column: Column) -> dict[str, float]:
        """The column as a whole decides whether a comma or a point marks the decimals.

        >>> Numbers.read_column(Column("ml", dict.fromkeys(["1.250", "0,5", "NA"], "")))
        {'1.250': 1250.0, '0,5': 0.5}
        """
        by_point = {cell: _number(cell) for cell in column.filled}
        by_comma = {cell: _number(cell.translate(_SWAP_MARKS)) for cell in column.filled}
        for cell in column.filled:
            if by_point[cell] is None and by_comma[cell] is None:
                raise column.refuse(cell, "is not a number. Write it without units or signs such as <, or empty it.")
        readings = [reading for reading in (by_point, by_comma) if None not in reading.values()]
        if not readings:
            cell, other = (next(cell for cell in each if each[cell] is None) for each in (by_point, by_comma))
            raise column.refuse(cell, f"has a decimal comma, and '{other}' a decimal point. Use one of the two.")
        # A point is the usual mark, and is doubted only beside whole hundreds, as in 980 and 1.250.
        marks = ",." if any(re.fullmatch(r"\d{3}", cell) for cell in column.filled) else ","
        if len(readings) == 2 and (doubtful := [cell for cell in column.filled if set(marks) & set(cell)]):
            mark = "comma" if "," in doubtful[0] else "point"
            raise column.refuse(
                doubtful[0],
                f"may have a decimal {mark} or a thousands {mark}. "
                "Leave out marks of thousands, or add a fourth decimal.",
            )
        values = {cell: value for cell, value in readings[0].items() if value is not None}
        _refuse_codes(column, values)
        return values

    def of_units(self, truth: Truth, units: NDArray[np.int64], positive: int) -> Truth:
        """A unit's number is the mean of its records' known ones."""
        sums, counts = np.zeros((2, units.max() + 1, len(self.names)))
        np.add.at(sums, units, np.nan_to_num(truth))
        np.add.at(counts, units, ~np.isnan(truth))
        return np.where(counts > 0, sums / np.maximum(counts, 1), np.nan)

    def strata(self, labels: Sequence[Label | None]) -> Iterator[Sequence[Hashable]]:
        """Each fifth of a number's values is a stratum."""
        truth = self.stacked(labels)
        fifths = np.full(truth.shape, -1)
        for position, values in enumerate(truth.T):
            if (known := ~np.isnan(values)).any():
                edges = np.quantile(values[known], np.arange(1, _STRATA) / _STRATA)
                fifths[known, position] = np.searchsorted(edges, values[known])
        for row in map(np.ndarray.tolist, fifths):
            yield [(position, fifth) for position, fifth in enumerate(row) if fifth >= 0]

    def contrasts(self, truth: Truth) -> dict[str, NDArray[np.int64]]:
        return {
            f"a high {name}": np.where(np.isnan(values), -1, values > np.nanmedian(values))
            for name, values in zip(self.names, truth.T, strict=True)
            if not np.isnan(values).all()
        }

    def counts(self, truth: Truth) -> list[int]:
        return (~np.isnan(truth)).sum(axis=0).tolist()

    def describe(self) -> str:
        return f"regression of {some_of(self.names, 6)}"

    def spell(self, label: Any) -> str:
        values = ["unknown" if np.isnan(value) else figure(value) for value in label]
        named = [f"{name} {value}" for name, value in zip(self.names, values, strict=True)]
        return some_of(named, 3) if len(values) > 1 else values[0]


def _number(cell: str) -> float | None:
    """Reads a number with a decimal point, and perhaps with commas, spaces or apostrophes between its thousands."""
    text = re.sub(r"(?<=\d)[\s'\u2019](?=\d{3}\b)", "", cell).replace("\u2212", "-")
    value = float(text.replace(",", "")) if _WITH_POINT.fullmatch(text) else None
    return value if value is not None and abs(value) < _LARGEST else None


def _refuse_codes(column: Column, values: dict[str, float]) -> None:
    """Registries often write -1 or 999 where they have no value, and a model would learn that as a measurement."""
    others = [value for value in values.values() if value not in _CODES_FOR_UNKNOWN]
    if len(others) <= 4:
        return
    for cell, value in values.items():
        is_code = value in _CODES_FOR_UNKNOWN and "e" not in cell.lower()
        if is_code and (value < 0 <= min(others) or abs(value) > 4 * max(map(abs, others))):
            raise column.refuse(
                cell,
                f"looks like a code for unknown. Empty those cells, or write {value:.0f}e0 if it is a measurement.",
            )
