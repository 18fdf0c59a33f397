"""Splits that the data brings along, in a column or in the names of its folders and files."""

import re
from collections.abc import Collection

from scanshard.cases.columns import SPLIT_COLUMNS
from scanshard.cases.table import CaseTable
from scanshard.formats.tables import TABLE_NAME, Row, Table, clean, column_key, read_table
from scanshard.sources.rows import Case
from scanshard.support import storage
from scanshard.support.config.options import ConvertOptions
from scanshard.support.errors import ScanshardError

_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "validate", "dev"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_FOLD = re.compile(r"(?:fold[ _-]?)?(\d{1,2})(?:[.,]0+)?", re.IGNORECASE)


def split_called(name: str) -> str | None:
    return _WORDS.get(name.lower())


def split_in(path: str) -> str | None:
    """
    >>> split_in("val/00-462.tfrec"), split_in("toxic-train.csv"), split_in("contest.csv")
    ('validation', 'train', None)
    """
    return next(filter(None, map(split_called, re.findall("[A-Za-z]+", path))), None)


def split_of_cell(cell: str) -> str | None:
    """
    >>> split_of_cell("Val"), split_of_cell("3.0"), split_of_cell("fold_1"), split_of_cell("-1")
    ('validation', 'fold3', 'fold1', None)
    """
    fold = _FOLD.fullmatch(cell)
    return f"fold{int(fold[1])}" if fold else split_called(cell)


def read_splits(table: CaseTable, options: ConvertOptions) -> None:
    """Gives each case the split in its cell, unless the options ask for that one to be drawn again."""
    rows = [case for case in table.cases.values if "split" in case.cells and (case.is_labelled or table.is_given)]

    def refusal(case: Case, problem: str) -> ScanshardError:
        return ScanshardError(f"{case.place}: '{case.cells['split']}' in column '{table.split_column}' {problem}")

    for case in rows:
        case.split = split_of_cell(case.cells["split"])
        if case.split is None:
            raise refusal(case, "is not train, val, test or a fold's number. Correct it, or remove the row.")
    given = {case.split for case in rows if case.is_labelled}
    folds = {split for split in given if str(split).startswith("fold")}
    for case in (case for case in rows if case.is_labelled):
        if folds and case.split in ("train", "validation"):
            raise refusal(case, "stands among fold numbers. Give every row a fold, or test.")
        if case.split in folds and len(folds) == 1:
            raise refusal(case, "is the only fold. Give at least two, or add --split-column none.")
        if folds and options.folds not in (None, len(folds)):
            raise refusal(
                case, f"is one of {len(folds)} folds of its own. Leave out --folds, or add --split-column none."
            )
        case.split = case.split if table.is_given else split_to_keep(case.split, given, options)
    if not table.is_given and "validation" in {case.split for case in rows}:
        for case in table.cases.values:
            case.split = case.split or "train"


def likely_split_column(table: Table, rows: Collection[Row]) -> int | None:
    """A column of train, val and test, or one of fold numbers that has a usual name."""
    for at, name in enumerate(table.columns):
        is_named = column_key(name) in map(column_key, SPLIT_COLUMNS)
        if not is_named and any((cell := clean(cells[at])) and not split_of_cell(cell) for _, cells in rows):
            continue
        splits = {split_of_cell(cell) for cell in {clean(cells[at]) for _, cells in rows} - {""}}
        if len(splits - {None}) > 1 and (is_named or "train" in splits):
            return at
    return None


def split_column(table: Table, rows: Collection[Row], options: ConvertOptions) -> int | None:
    """The column of `--split-column`, or else one that holds splits. A model's new input has none."""
    if options.split_column and (options.split_column != "none" or table.find("none") is not None):
        return table.require(options.split_column)
    return None if options.hints or options.split_column else likely_split_column(table, rows)


def split_to_keep(given: str | None, all_given: Collection[str | None], options: ConvertOptions) -> str | None:
    """Returns the split that an input keeps, or None if the planner is to choose.

    The data's own validation set is kept, unless folds or no validation were asked for.
    """
    if given and given not in ("train", "validation"):
        return given
    if "validation" in all_given and options.validation and not options.folds:
        return given or "train"
    return None


def own_folds(kind: str, source: str, options: ConvertOptions, *, offline: bool) -> list[int]:
    """They are in the case table, in the table of labels, or else in the source's own tables of text.

    When `offline`, a bucket is read only if an option says that its table has splits.
    """
    if offline and storage.is_remote(options.labels or source) and not (options.cases or options.split_column):
        return []
    paths = [path] if (path := options.cases or options.labels) else []
    if not paths and kind == "text":
        listed = (file.path for file in storage.list_files(source) if TABLE_NAME.search(file.path))
        paths = [source] if storage.exists(source) else [storage.join(source, each) for each in listed]
    is_named = options.split_column and not options.cases
    names, splits = [str(options.split_column)] if is_named else SPLIT_COLUMNS, set[str | None]()
    for path in paths if is_named else filter(storage.exists, paths):
        table = read_table(path, names, options.table_encoding)
        if (at := table.find(*names)) is not None:
            splits |= {split_of_cell(clean(cells[at])) for _, cells in table.rows()}
    folds = sorted(int(split.removeprefix("fold")) for split in splits if split and split.startswith("fold"))
    return folds if folds[1:] else []
