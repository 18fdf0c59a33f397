"""Guesses the cases in tables of text: one table, or a folder of them such as the Jigsaw competition's."""

import re
from collections.abc import Mapping, Sequence

from scanshard.cases.finders import Finder
from scanshard.cases.given_splits import split_called, split_in
from scanshard.cases.kinds.text_tables import LABEL_COLUMNS, TEXT_COLUMNS, TextTable, read_texts
from scanshard.cases.label_suggestions import Suggestion, suggest_columns
from scanshard.cases.label_table import LabelTable
from scanshard.cases.labels import cells_of
from scanshard.cases.table import CaseTable, Folder
from scanshard.cases.targets import read_labels
from scanshard.formats.tables import TABLE_NAME, cleaned_rows, read_table
from scanshard.sources.base import Reject
from scanshard.sources.rows import Case, CaseSource
from scanshard.support import storage
from scanshard.support.columns import ByPath
from scanshard.support.errors import ScanshardError, some_of
from scanshard.support.messages import counted, log
from scanshard.support.spool import Spool
from scanshard.support.storage.files import Files

_NOT_TEXT = re.compile(r"sample_submission|test_labels|-processed-")  # the competition's other tables


def guess(source: CaseSource, folder: Folder) -> CaseTable:
    root, files, options, spool = folder.root, folder.files, folder.options, Spool()
    paths = [
        path
        for path in files.paths
        if len(files) == 1 or (_holds_texts(path) and storage.join(root, path) != options.labels)
    ]
    given = _splits_by_name(paths)
    tables = {path: read_texts(root, path, options, spool, is_test=given[path] == "test") for path in paths}
    table = CaseTable(
        ByPath.of(pair for own in tables.values() for pair in own.cases.items()), reading={"Groups": "identical texts"}
    )
    table.rejects += [Reject(path, "skipped", "not a table of texts") for path in files.paths if path not in tables]
    for path, own in tables.items():
        table.rejects += own.rejects
        table.reading |= own.reading
        table.split_column = own.split_column if "Splits" in own.reading else table.split_column
        if (split := given[path]) and options.split_column != "none":
            table.reading.setdefault("Splits", "the names of the tables")
            for case in own.cases.values():
                case.cells.setdefault("split", split)
    if options.labels and table.cases:
        _from_other_table(table, folder)
    else:
        _from_own_columns(table, tables, folder)
    _make_ids_unique(table, sorted(tables, key=lambda path: given[path] != "test"))
    for case in table.cases.values:
        if case.cells.keys() & {"patient", "group"}:  # short texts recur, and would join everybody
            case.header = {**case.header, "copies": ()}
    if table.task and (gaps := sum(case.is_expected and not case.is_labelled for case in table.cases.values)):
        log.warning("%s had no label, and went to the test split.", counted(gaps, "row"))
    return table


def _holds_texts(path: str) -> bool:
    return bool(TABLE_NAME.search(path)) and not _NOT_TEXT.search(path)


def _from_own_columns(found: CaseTable, tables: Mapping[str, TextTable], folder: Folder) -> None:
    labelled, options = [table for table in tables.values() if table.label_rows], folder.options
    if not labelled:
        return
    names, hints = labelled[0].label_names, options.hints
    for path, table in tables.items():
        if table.label_rows and len(names + table.label_names) > 2 and table.label_names != names:
            raise ScanshardError(
                f"{storage.join(folder.root, path)} has the label columns {some_of(table.label_names)}, and another "
                f"table has {some_of(names)}. Name them one by one with --label-column."
            )
    read = read_labels(
        names,
        [row for table in labelled for row in table.label_rows],
        options.task or (hints and hints.task) or None,
        expected=hints.names if hints and hints.task == "multilabel" else (),
        shares=True,
    )
    if read.labels:
        found.task, found.reading["Labels"] = read.target.option, read.describe(names)
    for table in labelled:
        for path, case in table.cases.items():
            case.cells |= cells_of(read.target, read.labels[path]) if path in read.labels else {}


def _from_other_table(table: CaseTable, folder: Folder) -> None:
    ids = [case.cells["id"] for _, case in table.cases]
    if len(set(ids)) < len(ids):
        raise ScanshardError(
            f"The tables of {folder.root} repeat their ids, so --labels cannot tell the texts apart. Give one table."
        )
    LabelTable(folder.options, folder.root, ids, [Finder(ids)]).label(table, shares=True)


def _splits_by_name(paths: Sequence[str]) -> dict[str, str | None]:
    """Takes each table's split from its name.

    A word inside a longer name, as in blood_test_notes.csv, counts only if there is also a training table.
    """
    named = {path: split_in(path) if len(paths) > 1 else None for path in paths}
    if "train" in named.values():
        return named
    return {path: split if any(map(split_called, re.split(r"[/.]", path))) else None for path, split in named.items()}


def _make_ids_unique(found: CaseTable, tables: Sequence[str]) -> None:
    """Prefixes the ids of any table that repeats an earlier table's. Jigsaw's tables each count from 0."""
    taken, cases_of = set[str](), {path: list[Case]() for path in tables}
    for path, case in found.cases:
        cases_of[path.rpartition(":")[0]].append(case)
    for path, cases in cases_of.items():
        if any(case.cells["id"] in taken for case in cases):
            log.info("%s repeats ids of another table, so its records are called %s:ID.", path, path)
            for case in cases:
                case.cells["id"] = f"{path}:{case.cells['id']}"
        taken.update(case.cells["id"] for case in cases)


def suggest(kind: str, root: str, files: Files) -> Suggestion:
    paths = list(filter(_holds_texts, files.paths))
    path = min(paths or [files[0].path], key=lambda path: split_in(path) != "train")
    table = read_table(storage.join(root, path), ("id", *TEXT_COLUMNS, *LABEL_COLUMNS))
    rows, text_at = cleaned_rows(table), table.find(*TEXT_COLUMNS)
    longest = max(range(len(table.columns)), key=lambda at: sum(len(cells[at]) for _, cells in rows))
    found = suggest_columns(table, rows, [longest if text_at is None else text_at, table.find("id")], LABEL_COLUMNS)
    if found.convert["label_column"] == "toxic":  # its fractions are shares of raters
        found.convert.pop("task", None)
    found.convert |= {"text_column": table.columns[longest]} if text_at is None else {}
    return found
