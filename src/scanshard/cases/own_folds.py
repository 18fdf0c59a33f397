"""Finds the folds that a user's own table gives, for a pipeline that must know them before anything is converted."""

from scanshard.cases.columns import SPLIT_COLUMNS
from scanshard.cases.given_splits import split_of_cell
from scanshard.formats.tables import TABLE_NAME, clean, read_table
from scanshard.support import storage
from scanshard.support.config.options import ConvertOptions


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
