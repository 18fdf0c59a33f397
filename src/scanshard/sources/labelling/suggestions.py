"""Guesses, for `init`, which table and which of its columns hold the labels."""

import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from scanshard.fields.cells import is_gap, number_in
from scanshard.formats.tables import TABLE_NAME, Row, Table, cleaned_rows, read_table
from scanshard.sources.labelling import columns
from scanshard.sources.labelling.files import read_folders
from scanshard.sources.labelling.finders import Finder
from scanshard.sources.labelling.join import Join, choose_join
from scanshard.sources.labelling.splits import likely_split_column, split_of_cell
from scanshard.sources.labelling.table import file_finders
from scanshard.sources.labelling.value_columns import ValueColumns
from scanshard.support import storage
from scanshard.support.errors import ScanshardError

_LIKE_A_LABEL = re.compile(r"label|finding|diagnos|grade|class|target|outcome", re.IGNORECASE)
_DESCRIBES_THE_INPUT = re.compile(
    r"\b(sex|gender|male|female|age|view|position|width|height|spacing|x|y|provider|site|hospital|scanner|manufacturer|"
    r"date|description|modality|follow|id|uid|number|index|name|file|path|lang|language|notes?|category)\b"
)
_NOT_LABELS = re.compile(r"(^|/)\.|submission", re.IGNORECASE)
_MOST_TABLES, _MOST_GRADES = 20, 10


@dataclass
class Suggestion:
    """Options for a new config. An option whose value is None is left for the user to fill in."""

    convert: dict[str, str | None] = field(default_factory=dict)
    predict: dict[str, str] = field(default_factory=dict)
    train: Sequence[str] = ()  # lines of YAML, in place of the kind's own
    more: Sequence[str] = ()  # lines of YAML for `convert`, which need no confirming
    columns: Sequence[str] = ()  # all that the table has


def suggest_for_files(root: str, headers: Mapping[str, Mapping[str, Any]], has_classes: bool) -> Suggestion:
    """Suggests the labels for a folder of images. `has_classes` says whether their folders could label them."""
    images = {path: header for path, header in headers.items() if not TABLE_NAME.search(path)}
    splits, folders = read_folders(images)
    found, join = _likeliest_table(root, headers, file_finders(root, images))
    if found is None or (has_classes and not (join and found.convert["label_column"])):
        found, labelled = Suggestion({"task": "class"} if has_classes else {}), set(folders if has_classes else ())
    else:
        labelled = {path for key in join.matches for path in join.inputs(key) or ()} if join else set()
    if "split_column" not in found.convert and any(splits.get(path) == "test" for path in labelled):
        found.predict["split"] = "test"
    return found


def _likeliest_table(
    root: str, paths: Collection[str], finders: Sequence[Finder]
) -> tuple[Suggestion | None, Join | None]:
    """Chooses among the tables in the source. One that names the inputs and has a likely label comes first."""
    found = []
    for path in [path for path in paths if TABLE_NAME.search(path) and not _NOT_LABELS.search(path)][:_MOST_TABLES]:
        join = None
        try:
            table = read_table(storage.join(root, path), (*columns.ID_COLUMNS, *columns.LABEL_COLUMNS))
            rows = cleaned_rows(table)
        except ScanshardError:
            continue
        taken = {table.find(*columns.LABEL_COLUMNS), likely_split_column(table, rows)}
        with suppress(ScanshardError):  # `convert` asks which column it is
            join = choose_join(table, rows, [at for at in range(len(table.columns)) if at not in taken], finders)
        suggestion = suggest_columns(table, rows, join.columns if join else [0], join=join)
        suggestion.convert = {"labels": table.path} | suggestion.convert
        rank = (
            bool(join),
            bool(suggestion.convert["label_column"]),
            "test" not in path.lower(),
            join.hits if join else 0,
        )
        found.append((rank, suggestion, join))
    return max(found, key=lambda each: each[0])[1:] if found else (None, None)


def suggest_columns(
    table: Table,
    rows: Sequence[Row],
    taken: Collection[int | None],
    usual: Sequence[str] = columns.LABEL_COLUMNS,
    join: Join | None = None,
) -> Suggestion:
    """Suggests a table's label and split columns, and the task.

    `taken` are the columns that name or hold the inputs.
    """
    found, split_at, units = (
        Suggestion(columns=table.columns),
        likely_split_column(table, rows),
        columns.unit_columns(table),
    )
    cells = {
        at: {row[at] for _, row in rows if not is_gap(row[at])}
        for at, name in enumerate(table.columns)
        if name and at not in (*taken, split_at, *units.values())
    }
    chosen = _label_columns(table, {at: own for at, own in cells.items() if len(own) > 1}, usual)
    keys = join.keys if join else [str([row[at] for at in taken if at is not None]) for _, row in rows]
    chosen = ValueColumns(table, rows, keys, {*taken, split_at, *units.values()}).finding_and_value() or chosen
    found.convert["label_column"] = ",".join(table.columns[at] for at in chosen) or None
    if len(chosen) > 1 or (join and join.findings):
        found.convert["task"] = "multilabel"
    elif chosen and (task := _task(cells[chosen[0]], rows, chosen[0], join)):
        found.convert["task"] = task
    if split_at is not None:
        found.convert["split_column"] = table.columns[split_at]
        if chosen and any(split_of_cell(row[split_at]) == "test" and not is_gap(row[chosen[0]]) for _, row in rows):
            found.predict["split"] = "test"
    if join and (unit := join.finder.by) != "file":
        named = next((name for name, at in units.items() if [at] == join.columns), None)
        found.predict |= {"by": by} if (by := unit if unit in columns.UNIT_COLUMNS else named) else {}
    return found


def _label_columns(table: Table, cells: dict[int, set[str]], usual: Sequence[str]) -> list[int]:
    """Guesses the label columns.

    It prefers one that is named like a label, then the only one that does not describe the input, and then all that
    hold 0 and 1.
    """

    def words(at: int) -> str:
        return re.sub(r"[\W_]+", " ", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", table.columns[at])).lower()

    if (named := table.find(*usual)) is not None and named in cells:
        return [named]
    left = [at for at in cells if not _DESCRIBES_THE_INPUT.search(words(at))]
    telling = [at for at in cells if _LIKE_A_LABEL.search(table.columns[at]) and at in left]
    for likely in (telling, left):
        if len(likely) == 1:
            return likely
    if len(cells) == 1 and not re.search(r"sex|gender|male|description", words(next(iter(cells)))):
        return list(cells)
    flags = [at for at in left if all(number_in(cell) in (-1, 0, 1) for cell in cells[at])]
    return flags if len(flags) > 1 or len(left) <= 3 else []


def _task(cells: Collection[str], rows: Sequence[Row], at: int, join: Join | None) -> str | None:
    numbers = [number_in(cell) for cell in cells]
    if join and len({(key, row[at]) for key, (_, row) in zip(join.keys, rows, strict=True)}) > len(set(join.keys)):
        return "multilabel" if None in numbers or set(numbers) <= {0, 1} else None
    if None in numbers:
        return "multilabel" if any("|" in cell for cell in cells) else None
    known = [number for number in numbers if number is not None]
    are_consecutive = max(known) - min(known) == len(known) - 1 and min(known) in (0, 1)
    are_measured = any(number % 1 for number in known) or (len(known) > _MOST_GRADES and not are_consecutive)
    return "regression" if are_measured else None
