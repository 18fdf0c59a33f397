"""Chooses the label columns of a table that does not name them, such as one with a row for each id and finding."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from scanshard.fields.cells import flag_in, is_gap, number_in
from scanshard.formats.tables import Row, Table
from scanshard.support.errors import ScanshardError
from scanshard.support.messages import log


@dataclass(frozen=True)
class ValueColumns:
    """The columns of a table that are left when its ids, groups and splits are `taken`."""

    table: Table
    rows: Sequence[Row]
    keys: Sequence[str]  # the id in each row
    taken: Collection[int | None]

    @property
    def others(self) -> list[int]:
        return [at for at, name in enumerate(self.table.columns) if name and at not in self.taken]

    @property
    def flags(self) -> list[int]:
        return [at for at in self.others if all(flag_in(cell) is not None for cell in self._filled(at))]

    def unnamed(self, task: str | None) -> list[int]:
        """Guesses the label columns.

        They are the only column that is left or, for `multilabel`, all that are left if they hold only 0 and 1.
        """
        others, flags = self.others, self.flags
        if len(others) == 1 or (task == "multilabel" and others and flags == others):
            return others
        if task == "multilabel" and len(others) == 2 and (pair := self.finding_and_value()):
            return pair
        raise ScanshardError(
            f"Cannot tell which column of {self.table.path} holds the label. "
            f"Name one, or several joined by commas, with --label-column: {', '.join(self.table.columns)}."
        )

    def completed(self, at: int) -> list[int]:
        """Returns a label column, after the column that names each row's finding if the table has one.

        It is looked for if the values differ between the rows of one id.
        """
        if all(number_in(cell) is not None or flag_in(cell) is not None for cell in self._filled(at)):
            found = self._finding_columns(at) if self._varies(at) else []
            return [*found, at] if len(found) == 1 else [at]
        if (pair := self.finding_and_value()) and pair[0] == at:
            finding, value = (self.table.columns[each] for each in pair)
            log.warning(
                "Every finding in column '%s' of %s counts as present. "
                "If '%s' says whether it is, use --label-column '%s'.",
                *(finding, self.table.path, value, f"{finding},{value}"),
            )
        return [at]

    def finding_and_value(self) -> list[int]:
        """The two columns of a table such as `file,finding,present`. Returns none if it is of another form."""
        pairs = [[finding, at] for at in self.flags if self._varies(at) for finding in self._finding_columns(at)]
        return pairs[0] if len(pairs) == 1 else []

    def _finding_columns(self, value_at: int) -> list[int]:
        """The columns of words that tell apart the rows of each id."""
        rows = len({tuple(cells) for _, cells in self.rows})
        return [
            at
            for at in self.others
            if at != value_at
            and 1 < len(cells := self._filled(at)) < rows
            and any(number_in(cell) is None for cell in cells)
            and self._pairs(at) == rows
        ]

    def _varies(self, at: int) -> bool:
        return self._pairs(at) > len(set(self.keys))

    def _pairs(self, at: int) -> int:
        return len({(key, cells[at]) for key, (_, cells) in zip(self.keys, self.rows, strict=True)})

    def _filled(self, at: int) -> set[str]:
        return {cell for cell in {cells[at] for _, cells in self.rows} if not is_gap(cell)}
