"""Finds the columns of a user's table that tell a row's patient, group and split."""

import re
from collections.abc import Collection, Sequence

from scanshard.cases import columns
from scanshard.cases.finders import loose
from scanshard.cases.given_splits import split_column
from scanshard.cases.groups import STAND_IN
from scanshard.cases.patients import COHORT
from scanshard.formats.tables import Row, Table, clean
from scanshard.support.config.options import ConvertOptions

_OF_A_PATIENT = re.compile(
    r"(case|lesion|patient|person|participant|subject|individual|animal|donor)[\W_]*(id|no|number|code|name|key)?|pid",
    re.IGNORECASE,
)
_ANY_ID = re.compile(r".*([\W_](id|ID|Id)|[a-z]I[dD])")
_OF_MANY = re.compile(r"class|label|categor|target|annotator|rater|reader|rad\w*_id|source|device", re.IGNORECASE)
_LEAST_VALUES = 10  # of a column whose name says only that it holds ids


class SignColumns:
    """`taken` are columns that hold something else. A test table may lack those that the options name."""

    def __init__(
        self,
        table: Table,
        rows: Sequence[Row],
        options: ConvertOptions,
        taken: Collection[int | None],
        *,
        is_test: bool = False,
    ) -> None:
        self._table, self._rows, self._options = table, rows, options
        self.split_at = None if is_test else split_column(table, rows, options)
        self._at = columns.unit_columns(table, taken)
        self._signs: dict[str, int] = {}
        named = options.group_column or (options.hints and options.hints.group_column)
        find = table.require if options.group_column and not is_test else table.find
        if named and (at := find(named)) is not None and at != self._at.get("patient"):
            self._at["group"] = at
            if not COHORT.search(table.columns[at]):
                self._signs[STAND_IN] = at

    @property
    def taken(self) -> set[int | None]:
        return {self.split_at, *self._at.values()}

    def note_key(self, key: Sequence[int], *, names_files: bool) -> None:
        """`key` are the columns that name the inputs."""
        if key[1:] and not self._at.keys() & {"patient", "group"}:  # its first part is a patient or a case
            self._at["patient"] = key[0]
        elif names_files and [self._at.get("patient")] == key:  # CAMELYON17's column `patient` names each slide
            self._signs.setdefault(STAND_IN, self._at.pop("patient"))

    def find_others(self, taken: Collection[int | None]) -> None:
        """Takes every other column of ids in which rows share values, such as lesion_id."""
        for at, name in enumerate(self._table.columns):
            is_of_patients = _OF_A_PATIENT.fullmatch(name)
            is_other = _ANY_ID.fullmatch(name) and not (
                COHORT.search(name) or _OF_MANY.search(name) or "patient" in self._at
            )
            if at in taken or not (is_of_patients or is_other):
                continue
            cells = [cell for _, cells in self._rows if (cell := clean(cells[at]))]
            # A column that is called just `case` or `lesion` may say yes or no.
            least = _LEAST_VALUES if not is_of_patients else 2 if is_of_patients[2] else 3
            if least <= len(set(cells)) < len(cells):
                self._signs[f"column '{name}'"] = at
                if is_of_patients and len(cells) == len(self._rows):
                    self._signs.setdefault(STAND_IN, at)

    def of(self, row: Sequence[str]) -> tuple[dict[str, str], dict[str, str]]:
        """A row's cells for the case table, and its other signs."""
        at = self._at if self.split_at is None else self._at | {"split": self.split_at}
        if not (at or self._signs):
            return {}, {}
        cells, signs = ({name: clean(row[own]) for name, own in each.items()} for each in (at, self._signs))
        signs = {name: cell if name == STAND_IN else loose(cell) for name, cell in signs.items() if cell}
        return {name: cell for name, cell in cells.items() if cell or name == "split"}, signs

    @property
    def split_column(self) -> str:
        return "split" if self.split_at is None else self._table.columns[self.split_at]

    def reading(self) -> dict[str, str]:
        names = self._table.columns
        used = dict.fromkeys(names[at] for name, at in self._at.items() if name in ("patient", "group"))
        found = {"Groups": " and ".join(f"column '{name}'" for name in used)} if used else {}
        return found | ({} if self.split_at is None else {"Splits": f"column '{self.split_column}'"})
