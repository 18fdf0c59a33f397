"""Reads the texts of one table, with the cells that label, group and split them."""

from dataclasses import dataclass, field

from scanshard.cases import columns
from scanshard.cases.sign_columns import SignColumns
from scanshard.cases.targets import LabelRow
from scanshard.cases.value_columns import ValueColumns
from scanshard.formats.tables import Row, Table, clean, read_table
from scanshard.sources.base import Reject
from scanshard.sources.rows import Case
from scanshard.sources.text import plain_digest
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
    """The rows of one table. A case's path is `TABLE:LINE`, and that is also the key of its label."""

    label_names: list[str]
    reading: dict[str, str]
    split_column: str
    cases: dict[str, Case] = field(default_factory=dict)
    rejects: list[Reject] = field(default_factory=list)
    label_rows: list[LabelRow] = field(default_factory=list)


def read_texts(root: str, path: str, options: ConvertOptions, spool: Spool, *, is_test: bool) -> TextTable:
    """Reads one table of texts. A test table may lack the columns of labels and groups."""
    expected = [*columns.expected_names(options), *TEXT_COLUMNS, *LABEL_COLUMNS]
    table = read_table(storage.join(root, path), expected, options.table_encoding)
    text_at, id_at, language_at = (
        _text_column(table, options),
        _id_column(table, options),
        table.find("lang", "language"),
    )
    rows, texts = _without_texts(table, text_at, spool)
    is_bare = (
        is_test and options.label_column and not columns.named_columns(table, options.label_column, required=False)
    )
    has_labels = not (options.labels or is_bare or options.task == "none")
    labels_at = columns.label_columns(table, options, LABEL_COLUMNS) if has_labels else []
    taken = {text_at, id_at, language_at, table.find("subject")}  # a message's subject is no person
    # With --labels, that table has the columns that the options name.
    signs = SignColumns(
        table, rows, options, {*labels_at, table.find("subject")}, is_test=is_test or bool(options.labels)
    )
    # Without ids, the rows of one text are told to belong together by the text itself.
    keys = [cells[text_at] if id_at is None else cells[id_at] for _, cells in rows]
    has_row_for_each_finding = False
    if options.task == "multilabel" and not options.labels and (labels_at or not is_test):
        others = {text_at, id_at, language_at, *signs.taken}
        values = ValueColumns(table, [(line, list(map(clean, cells))) for line, cells in rows], keys, others)
        labels_at = _several_labels(values, labels_at, is_named=bool(options.label_column))
        has_row_for_each_finding = not set(labels_at) <= set(values.flags) and len(labels_at) <= 2
    signs.find_others({*taken, *labels_at, *signs.taken})
    found = TextTable([table.columns[at] for at in labels_at], signs.reading(), signs.split_column)
    paths: dict[str, str] = {}  # by id
    first_lines: dict[str, int] = {}
    for (line, row), spooled in zip(rows, texts, strict=True):
        text, own = str(spooled), f"{path}:{line}"
        own_line = first_lines.setdefault(row[text_at], line) if has_row_for_each_finding else line
        id = str(own_line) if id_at is None else clean(text if id_at == text_at else row[id_at])
        if id.casefold().rstrip(":s") in ("total", "sum", "grand total") and not text.strip():
            raise ScanshardError(f"{table.path}, line {line}: this is a row of totals, not a text. Remove it.")
        # Texts that differ only in their spaces and line ends count as copies.
        header = {"text": spooled, "length": len(text), "copies": (pseudonym("text", text), plain_digest(text))}
        header |= {"is_grouped": True, "has_id": id_at is not None}
        header |= {} if language_at is None else {"language": clean(row[language_at])}
        cells, others_of_row = signs.of(row)
        case = Case(header, cells | {"id": id}, place=f"{table.path}, line {line}", signs=others_of_row)
        first = found.cases.setdefault(paths.setdefault(id, own), case)
        if not id or (first is not case and (first.header, first.cells) != (case.header, case.cells)):
            raise ScanshardError(
                f"{case.place}: the id '{id}' is blank, or was given to another row. Make the ids unique."
            )
        if first is not case:
            found.rejects.append(Reject(own, "skipped", f"it repeats the text of id {id}"))
        if labels_at:
            found.label_rows.append(LabelRow(paths[id], table.path, line, [clean(row[at]) for at in labels_at]))
    if rows and not any(cells[text_at].strip() for _, cells in rows):
        raise ScanshardError(
            f"{table.path}: column '{table.columns[text_at]}' is empty. Name another with --text-column."
        )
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
