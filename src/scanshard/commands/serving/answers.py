"""Makes JSON of the files that an exporter has written."""

import csv
import io
import json
import re
from typing import Any, NamedTuple, Self

import pybase64

from scanshard.formats.tables import unguarded
from scanshard.results.files import PREDICTIONS, PROBABILITIES, STUDY_COLUMN, SUBMISSION, UNITS, file_stems
from scanshard.shards.drawings import MASKS_FOLDER, is_drawing
from scanshard.support import storage

Answer = dict[str, Any]

_TEXT_COLUMNS = {"id", "first_id", "class", "mask", "unit", "split", "model", "study", "predicted"}


class Written(NamedTuple):
    """The rows of each table, and each mask or drawing in base64."""

    records: list[Answer]
    units: list[Answer]
    tables: dict[str, list[Answer]]  # the others
    files: dict[str, str]

    @classmethod
    def read(cls, out: str) -> Self:
        names = [file.path for file in storage.list_files(out)]
        tables = {name: _rows(storage.join(out, name)) for name in names if name.endswith(".csv") and "/" not in name}
        records, units = tables.pop(PREDICTIONS), tables.pop(UNITS, [])
        for record, more in zip(records, tables.pop(PROBABILITIES, []), strict=False):
            del more["id"]
            record |= {"class": more.pop("class"), "probabilities": more}
        for unit in (unit for unit in units if "class" in unit):
            columns = list(unit)
            each = columns[columns.index("class") + 1 : columns.index("split")]
            unit["probabilities"] = {name: unit[name] for name in each}
        if [row["id"] for row in tables.get(SUBMISSION, [])] == [row["id"] for row in records]:  # it says nothing more
            del tables[SUBMISSION]
        files = {
            name: pybase64.b64encode_as_string(storage.read_bytes(f"{out}/{name}"))
            for name in filter(is_drawing, names)
        }
        return cls(records, units, tables, files)

    def as_answer(self, *, is_pooled: bool = False) -> Answer:
        """The row of the one record. With several, it is that of their one unit, and has theirs under `rows`."""
        answer, units = self.records[0], self.units
        if self.records[1:] or is_pooled:
            answer = (units[0] if len(units) == 1 else {"units": units} if units else {}) | {"rows": self.records}
        tables = {name.removesuffix(".csv"): rows for name, rows in self.tables.items()}
        return answer | tables | ({"files": self.files} if self.files else {})

    def of_record(self, id: str, name: str) -> "Written | None":
        """What is said of one record, as if its id were `name`."""
        records, *others = (
            [row | {"id": name} for row in rows if row["id"] == id] for rows in (self.records, *self.tables.values())
        )
        if not records:
            return None
        files = {}
        if mask := records[0].get("mask") if self.files else None:
            records[0]["mask"] = f"{MASKS_FOLDER}/{file_stems([name])[name]}.{mask.rpartition('.')[2]}"
            files[records[0]["mask"]] = self.files[mask]
        return Written(records, [], dict(zip(self.tables, others, strict=True)), files)


def _rows(path: str) -> list[Answer]:
    rows = csv.DictReader(io.StringIO(storage.read_bytes(path).decode(), newline=""))
    return [
        {unguarded(name): _value(name, cell) for name, cell in row.items() if cell or name != STUDY_COLUMN}
        for row in rows
    ]


def _value(column: str, cell: str) -> Any:
    if column not in _TEXT_COLUMNS and re.fullmatch(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?(e[-+][0-9]+)?", cell):
        return json.loads(cell)
    return unguarded(cell) or None
