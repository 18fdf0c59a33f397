"""Guesses, for `init`, which table and which of its columns hold the labels."""

import re
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from scanshard.cases import columns
from scanshard.cases.columns import ValueColumns
from scanshard.cases.finders import Finder, file_finders
from scanshard.cases.folders import read_folders, with_folders
from scanshard.cases.given_splits import likely_split_column, split_of_cell
from scanshard.cases.given_table import pairs_files
from scanshard.cases.join import Join, choose_join
from scanshard.cases.table import CaseTable
from scanshard.cases.targets import task_of
from scanshard.fields.cells import Column, is_gap, number_in
from scanshard.formats.tables import TABLE_NAME, Row, Table, cleaned_rows, read_table
from scanshard.sources.rows import Case, Cases, Header
from scanshard.support import storage
from scanshard.support.columns import ByPath
from scanshard.support.config.options import ConvertOptions
from scanshard.support.errors import ScanshardError
from scanshard.support.messages import log
from scanshard.support.storage.files import Files

_LIKE_A_LABEL = re.compile(r"label|finding|diagnos|grade|class|target|outcome", re.IGNORECASE)
_DESCRIBES_THE_INPUT = re.compile(
    r"\b(sex|gender|male|female|age|view|position|width|height|spacing|x|y|provider|site|hospital|scanner|manufacturer|"
    r"date|description|modality|follow|id|uid|number|index|name|file|path|lang|language|notes?|category)\b"
)
_NOT_LABELS = re.compile(r"(^|/)\.|submission", re.IGNORECASE)
_MOST_TABLES = 20


@dataclass
class Suggestion:
    """Options for a new config. An option whose value is None is left for the user to fill in."""

    convert: dict[str, str | None] = field(default_factory=dict)
    predict: dict[str, str] = field(default_factory=dict)
    train: Sequence[str] = ()  # lines of YAML, in place of the kind's own
    more: Sequence[str] = ()  # lines of YAML for `convert`, which need no confirming
    has_splits: bool = False  # whether the data brings its own
    columns: Sequence[str] = ()  # all that the table has


def suggest_labels(
    root: str,
    files: Files,
    header_of: Callable[[str], Header | None],
    are_classes: Callable[[Cases], bool],
    *,
    needs_labels: bool = True,
) -> Suggestion:
    """Suggests a table of labels, or the folders if `convert` would take them for classes.

    `header_of` gives what is known of an image without reading every file, or None.
    """
    images = [path for path in files.paths if not TABLE_NAME.search(path)]
    headers = list(map(header_of, images))
    every = ByPath.of((path, Case(header or {})) for path, header in zip(images, headers, strict=True))
    table = CaseTable(every.take([at for at, header in enumerate(headers) if header is not None]))
    with_folders(table, ConvertOptions(), are_classes)
    found, join = _likeliest_table(root, files.paths, file_finders(root, every))
    is_sure = found and ("cases" in found.convert or (join and found.convert.get("label_column")))
    if found is None or (table.task and not is_sure):
        found = Suggestion({"task": "class"} if table.task else {})
        labelled = table.cases.where(lambda case: case.is_labelled)
    else:
        labelled = every.take(sorted({at for key in join.matches for at in join.inputs(key) or ()}) if join else [])
    splits = read_folders(every.paths.parents.values)[0]
    if "split_column" not in found.convert and "test" in map(splits.get, labelled.paths.parents.values):
        found.predict["split"] = "test"
    if needs_labels and not found.convert:
        log.warning("%s holds no masks and no table of labels. Training needs them: set `masks` or `labels`.", root)
        found.convert["labels"] = None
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
        if {"image", "id", "group", "split"} <= set(table.columns) or pairs_files(ConvertOptions(labels=table.path)):
            return Suggestion({"cases": table.path}, has_splits="split" in table.columns), None
        taken = {table.find(*columns.LABEL_COLUMNS), likely_split_column(table, rows)}
        with suppress(ScanshardError):  # `convert` asks which column it is
            join = choose_join(table, rows, [at for at in range(len(table.columns)) if at not in taken], finders)
        suggestion = suggest_columns(table, rows, join.columns if join else [0], join=join)
        suggestion.convert = {"labels": table.path} | suggestion.convert
        has_label, is_for_training = bool(suggestion.convert["label_column"]), "test" not in path.lower()
        found.append(((bool(join), has_label, is_for_training, join.hits if join else 0), suggestion, join))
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
    found, split_at = Suggestion(columns=table.columns), likely_split_column(table, rows)
    units = columns.unit_columns(table)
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
    elif chosen and (task := _task(table.columns[chosen[0]], cells[chosen[0]], rows, chosen[0], join)):
        found.convert["task"] = task
    if split_at is not None:
        found.convert["split_column"], found.has_splits = table.columns[split_at], True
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


def _task(name: str, cells: Collection[str], rows: Sequence[Row], at: int, join: Join | None) -> str | None:
    numbers = [number_in(cell) for cell in cells]
    if join and len({(key, row[at]) for key, (_, row) in zip(join.keys, rows, strict=True)}) > len(set(join.keys)):
        return "multilabel" if None in numbers or set(numbers) <= {0, 1} else None
    if None not in numbers and any(number % 1 for number in numbers if number):
        return "regression"
    return "multilabel" if any("|" in cell for cell in cells) else task_of(Column(name, dict.fromkeys(cells, "")))
