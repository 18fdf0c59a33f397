"""Splits that the data brings along, in a column or in the names of its folders and files."""

import re
from collections.abc import Collection

from scanshard.fields.cells import Column
from scanshard.formats.tables import TABLE_NAME, Row, Table, clean, column_key, read_table
from scanshard.sources.labelling.columns import SPLIT_COLUMNS
from scanshard.support import storage
from scanshard.support.config.options import ConvertOptions
from scanshard.support.errors import ScanshardError
from scanshard.support.messages import log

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


def read_splits(column: Column, options: ConvertOptions) -> dict[str, str]:
    """The split that each spelling in the column stands for."""
    splits = {}
    for cell in column.places:
        if (split := split_of_cell(cell)) is None:
            raise column.refuse(cell, "is not train, val, test or a fold's number. Correct it, or remove the row.")
        splits[cell] = split
    folds = {split for split in splits.values() if split.startswith("fold")}
    for cell, split in splits.items():
        if folds and split in ("train", "validation"):
            raise column.refuse(cell, "stands among fold numbers. Give every row a fold, or test.")
        if split in folds and len(folds) == 1:
            raise column.refuse(cell, "is the only fold. Give at least two, or leave out --split-column.")
    if folds and options.folds not in (None, len(folds)):
        raise ScanshardError(f"The column '{column.name}' has {len(folds)} folds of its own. Leave out --folds.")
    return splits


def likely_split_column(table: Table, rows: Collection[Row]) -> int | None:
    """A column of train, val and test, or one of fold numbers that has a usual name."""
    for at, name in enumerate(table.columns):
        splits = {split_of_cell(cell) for cell in {clean(cells[at]) for _, cells in rows} - {""}}
        is_named = column_key(name) in map(column_key, SPLIT_COLUMNS)
        if len(splits - {None}) > 1 and (is_named or ("train" in splits and None not in splits)):
            return at
    return None


def split_column(table: Table, rows: Collection[Row], options: ConvertOptions) -> int | None:
    """Returns the column of `--split-column`.

    If none was named and a column looks like one, it warns, since that column's test rows would be trained on.
    """
    if options.split_column:
        return table.require(options.split_column)
    if not options.hints and (at := likely_split_column(table, rows)) is not None:
        log.warning(
            "The column '%s' of %s looks like your own splits, and is ignored. To keep them, add --split-column '%s'.",
            *(table.columns[at], table.path, table.columns[at]),
        )
    return None


def own_folds(source: str, options: ConvertOptions) -> list[int]:
    """The fold numbers in `--split-column`, which is in the table of labels or else in the source's own tables."""
    if not options.split_column:
        return []
    paths = [options.labels] if options.labels else [source] if storage.exists(source) else []
    paths = paths or [
        storage.join(source, file.path) for file in storage.list_files(source) if TABLE_NAME.search(file.path)
    ]
    splits = set()
    for table in (read_table(path, [options.split_column]) for path in paths):
        if (at := table.find(options.split_column)) is not None:
            splits |= {split_of_cell(clean(cells[at])) or "" for _, cells in table.rows()}
    return sorted(int(split.removeprefix("fold")) for split in splits if split.startswith("fold"))


def split_to_keep(given: str | None, all_given: Collection[str | None], options: ConvertOptions) -> str | None:
    """Returns the split that an input keeps, or None if the planner is to choose.

    The data's own validation set is kept, unless folds or no validation were asked for.
    """
    if given and given not in ("train", "validation"):
        return given
    if "validation" in all_given and options.validation and not options.folds:
        return given or "train"
    return None
