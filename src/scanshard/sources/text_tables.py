"""Reads the texts of one table, with the cells that label, group and split them."""

from dataclasses import dataclass, field
from typing import Any

from scanshard.formats.tables import Row, Table, clean, read_table
from scanshard.sources.base import Item, Reject
from scanshard.sources.labelling import columns
from scanshard.sources.labelling.groups import group_names, person, warn_of_unused_groups
from scanshard.sources.labelling.splits import split_column
from scanshard.sources.labelling.targets import LabelRow
from scanshard.sources.labelling.value_columns import ValueColumns
from scanshard.support import storage
from scanshard.support.config.options import ConvertOptions
from scanshard.support.errors import ScanshardError
from scanshard.support.hashing import pseudonym
from scanshard.support.spool import Spool, Spooled

TEXT_COLUMNS = ("comment_text", "content", "text", "comment")
LABEL_COLUMNS = ("toxic", *columns.LABEL_COLUMNS)

_LONG_TEXT = 24


@dataclass
class TextTable:
    """The rows of one table. An item's path is `TABLE:LINE`, and that is also the key of its label."""

    items: list[Item] = field(default_factory=list)
    rejects: list[Reject] = field(default_factory=list)
    label_names: list[str] = field(default_factory=list)
    label_rows: list[LabelRow] = field(default_factory=list)
    split_cells: dict[str, LabelRow] = field(default_factory=dict)
    group_name: str | None = None


def read_texts(root: str, path: str, options: ConvertOptions, spool: Spool, *, is_test: bool) -> TextTable:
    """Reads one table of texts. A test table may lack the columns of labels and groups."""
    table = read_table(storage.join(root, path), [*columns.expected_names(options), *TEXT_COLUMNS, *LABEL_COLUMNS])
    text_at, id_at, language_at = (
        _text_column(table, options),
        _id_column(table, options),
        table.find("lang", "language"),
    )
    rows, texts = _without_texts(table, text_at, spool)
    labels_at, split_at, group_at = [], None, None
    if not options.labels:  # or that table has these columns
        is_bare = (
            is_test and options.label_column and not columns.named_columns(table, options.label_column, required=False)
        )
        labels_at = [] if is_bare or options.task == "none" else columns.label_columns(table, options, LABEL_COLUMNS)
        split_at = None if is_test else split_column(table, rows, options)
        if not (is_test and options.group_column and table.find(options.group_column) is None):
            group_at = columns.group_column(table, options)
    units_at = columns.unit_columns(table, [*labels_at, table.find("subject")])  # a message's subject is no person
    group_at = units_at.get("patient") if group_at is None else group_at
    units_at = units_at if group_at is None else {"patient": group_at} | units_at

    taken = {text_at, id_at, language_at, split_at, *units_at.values()}
    # Without ids, the rows of one text are told to belong together by the text itself.
    keys = [cells[text_at] if id_at is None else cells[id_at] for _, cells in rows]
    has_row_for_each_finding = False
    if options.task == "multilabel" and not options.labels and (labels_at or not is_test):
        values = ValueColumns(table, [(line, list(map(clean, cells))) for line, cells in rows], keys, taken)
        labels_at = _several_labels(values, labels_at, is_named=bool(options.label_column))
        has_row_for_each_finding = not set(labels_at) <= set(values.flags) and len(labels_at) <= 2
    groups = {} if group_at is None else group_names(table, group_at, rows)
    if group_at is None and labels_at and not options.hints and len(set(keys)) == len(keys):
        warn_of_unused_groups(table, rows, {*taken, *labels_at})

    found = TextTable(label_names=[table.columns[at] for at in labels_at])
    found.group_name = None if group_at is None else table.columns[group_at]
    items: dict[str, Item] = {}
    first_lines: dict[str, int] = {}
    for (line, cells), spooled in zip(rows, texts, strict=True):
        text, place = str(spooled), f"{path}:{line}"
        own_line = first_lines.setdefault(cells[text_at], line) if has_row_for_each_finding else line
        id = str(own_line) if id_at is None else clean(text if id_at == text_at else cells[id_at])
        if id.casefold().rstrip(":s") in ("total", "sum", "grand total") and not text.strip():
            raise ScanshardError(f"{table.path}, line {line}: this is a row of totals, not a text. Remove it.")
        details: dict[str, Any] = {"id": id, "text": spooled}
        details |= {} if language_at is None else {"language": clean(cells[language_at])}
        group = "" if group_at is None else groups.get(clean(cells[group_at]), "")
        names = {unit: group if at == group_at else clean(cells[at]) for unit, at in units_at.items()}
        details |= {unit: pseudonym(unit, name) for unit, name in names.items() if name}
        details |= {"person": person(group)} if group else {}
        own_group = pseudonym("group", group) if group else pseudonym("text", text)
        item = Item(place, own_group, weight=len(text) + 150, details=details)
        first = items.setdefault(id, item)
        if not id or first.details != details:
            raise ScanshardError(
                f"{table.path}, line {line}: the id '{id}' is blank, or was given to another row. Make the ids unique."
            )
        if first is not item:
            found.rejects.append(Reject(place, "skipped", f"it repeats the text of id {id}"))
        if labels_at:
            found.label_rows.append(LabelRow(first.path, table.path, line, [clean(cells[at]) for at in labels_at]))
        if split_at is not None:
            found.split_cells[first.path] = LabelRow(first.path, table.path, line, [clean(cells[split_at])])
    if rows and not any(cells[text_at].strip() for _, cells in rows):
        raise ScanshardError(
            f"{table.path}: column '{table.columns[text_at]}' is empty. Name another with --text-column."
        )
    found.items = list(items.values())
    return found


def _without_texts(table: Table, text_at: int, spool: Spool) -> tuple[list[Row], list[Spooled]]:
    """Moves the texts to the spool, and returns the rows and the spooled texts.

    In the rows, a long text is replaced by its digest, so that equal texts still compare equal.
    """
    rows, texts = [], []
    for line, cells in table.rows():
        texts.append(spool.put(text := cells[text_at]))
        is_long = len(text) > _LONG_TEXT and not text.isspace()
        rows.append((line, [*cells[:text_at], pseudonym("text", text), *cells[text_at + 1 :]] if is_long else cells))
    return rows, texts


def _several_labels(values: ValueColumns, labels_at: list[int], is_named: bool) -> list[int]:
    """Chooses the columns for `multilabel`.

    Unless the user named them, every column of 0 and 1 is a label, even beside one called `toxic`.
    """
    if not is_named:
        labels_at = (
            values.finding_and_value()
            or (values.flags if values.flags[1:] else labels_at)
            or values.unnamed("multilabel")
        )
    return values.completed(labels_at[0]) if len(labels_at) == 1 else labels_at


def _text_column(table: Table, options: ConvertOptions) -> int:
    if options.text_column and not (options.hints and table.find(options.text_column) is None):
        return table.require(options.text_column)
    if (at := table.find(*TEXT_COLUMNS)) is None:
        remedy = "Name one with --text-column"
        if options.hints:
            remedy = f"Call it '{options.text_column or 'text'}', as in the training data"
        raise ScanshardError(
            f"Cannot tell which column of {table.path} is the text. {remedy}: {', '.join(table.columns)}."
        )
    return at


def _id_column(table: Table, options: ConvertOptions) -> int | None:
    if options.id_column:
        return table.require(options.id_column)
    return table.find(*[options.hints.id_column] if options.hints and options.hints.id_column else [], "id")
