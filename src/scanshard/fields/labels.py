"""Any number of findings for each record."""

from collections.abc import Hashable, Iterator, Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from scanshard.fields.base import Label, Truth, Vector
from scanshard.fields.cells import UNCERTAIN, Column, flag_in, number_in
from scanshard.support.errors import some_of
from scanshard.support.messages import counted


class Labels(Vector):
    """Each label is present (1), absent (0) or unknown (NaN), whatever the others are."""

    task: Literal["multilabel"] = "multilabel"

    counts_are = "positives"
    lacking = "positive example of"

    @classmethod
    def read_column(cls, column: Column) -> dict[str, float]:
        values = {}
        for cell in column.filled:
            if (number := flag_in(cell)) is None:
                is_word = number_in(cell) is None
                remedy = "name one column of classes with --label-column" if is_word else "add --task regression"
                raise column.refuse(
                    cell, f"is not 0, 1 or empty, as each of several labels must be. Recode it, or {remedy}."
                )
            if number != UNCERTAIN:
                values[cell] = number
        return values

    def of_units(self, truth: Truth, units: NDArray[np.int64], positive: int) -> Truth:
        """A unit has a finding if any of its records has."""
        pooled = np.full((units.max() + 1, len(self.names)), np.nan)
        np.fmax.at(pooled, units, truth)
        return pooled

    def strata(self, labels: Sequence[Label | None]) -> Iterator[Sequence[Hashable]]:
        for row in map(np.ndarray.tolist, self.stacked(labels)):
            yield [(position, value) for position, value in enumerate(row) if value in (0, 1)]

    def contrasts(self, truth: Truth) -> dict[str, NDArray[np.int64]]:
        return dict(zip(self.names, np.nan_to_num(truth, nan=-1).astype(np.int64).T, strict=True))

    def counts(self, truth: Truth) -> list[int]:
        return (truth == 1).sum(axis=0).tolist()

    def describe(self) -> str:
        return f"{counted(len(self.names), 'label')}, each present or absent ({some_of(self.names, 6)})"

    def spell(self, label: Any) -> str:
        return some_of([name for name, value in zip(self.names, label, strict=True) if value == 1], 3) or "none"
