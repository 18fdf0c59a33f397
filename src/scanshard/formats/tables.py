"""The one reader of tables, for CSV and .xlsx files as people and spreadsheets save them.

Cells stay text: `007` is not 7 and `NA` is not a gap.
"""

import csv
import io
import itertools
import re
import unicodedata
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from types import SimpleNamespace
from typing import Any

import numpy as np
from isal import igzip, igzip_lib
from numpy.typing import NDArray

from scanshard.support import identifiers, limits, masking, storage
from scanshard.support.errors import ScanshardError, did_you_mean, one_line
from scanshard.support.hashing import content_digest
from scanshard.support.messages import log
from scanshard.support.storage.documents import encoding_of

Row = tuple[int, list[str]]  # the line that it starts on, and its cells

TABLE_NAME = re.compile(r"\.(csv|tsv|xlsx)(\.gz)?$", re.IGNORECASE)
LONGEST_EXCEL_CELL = 32_767
_DELIMITERS = ",;\t|"
_HEADER_WITHIN_ROWS = 30
_FRACTION = "%.7g"
_ROWS_AT_ONCE = 4096
_TEXT_AFTER_QUOTES = re.compile(r'(?<![^\t])"(?:[^"\t]++|"")*+"[^\t\r\n]')
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def column_key(name: str) -> str:
    """
    >>> column_key(" Patient ID ") == column_key("patient_id")
    True
    """
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", name)).casefold()


def clean(cell: str) -> str:
    """An id or label without the padding, invisible marks and `="..."` guard that editors add."""
    if cell.isascii() and '"' not in cell:
        return cell.strip()
    text = cell.strip()
    if not text.isascii():
        text = unicodedata.normalize("NFC", re.sub("[\u200b\u200e\u200f\ufeff]", "", text)).strip()
    if cell.startswith(' "') and text.endswith('"'):  # typed after ", ", where CSV sees no quoting
        return text[1:-1]
    return text[2:-1] if text.startswith('="') and text.endswith('"') else text


@dataclass(frozen=True)
class Table:
    """An open table: its header, and its rows on demand."""

    path: str
    columns: list[str]
    _body: Callable[[], Iterator[Row]]

    def find(self, *names: str) -> int | None:
        """The position of the first of these columns that the table has."""
        keys = [column_key(column) for column in self.columns]
        for name in names:
            if keys.count(column_key(name)) == 1:
                return keys.index(column_key(name))
            if self.columns.count(name) == 1:
                return self.columns.index(name)
            if column_key(name) in keys:
                raise ScanshardError(f"{self.path} has several columns called '{name}'. Rename all but one.")
        return None

    def require(self, *names: str) -> int:
        position = self.find(*names)
        if position is None:
            raise ScanshardError(f"{self.path} has no column '{names[0]}'. {did_you_mean(names[0], self.columns)}")
        return position

    def under_header(self, columns: list[str]) -> "Table":
        """Gives a header to a table that has none. The line that was taken for its header becomes the first row."""
        first = (1, [*self.columns, *[""] * (len(columns) - len(self.columns))])
        return Table(self.path, columns, lambda: itertools.chain([first], self._body()))

    def rows(self) -> Iterator[Row]:
        """Each row that holds anything, with one cell for each column."""
        width = len(self.columns)
        for line, cells in self._body():
            if not (cells and cells[0].strip()) and not any(map(clean, cells)):
                continue
            if len(cells) != width and (len(cells) < width or any(map(clean, cells[width:]))):
                raise ScanshardError(
                    f"{self.path}, line {line}: {len(cells)} cells under a header of {width}. "
                    "Complete or remove the line, and quote any cell that holds the separator."
                )
            if clean(cells[0]) == self.columns[0] and [clean(cell) for cell in cells[:width]] == self.columns:
                continue  # files joined end to end repeat their header
            yield line, cells if len(cells) == width else cells[:width]


def read_table(path: str, expected: Iterable[str] = (), encoding: str | None = None) -> Table:
    """Open a table. `expected` column names help to tell the header from a title above it."""
    content = _unpacked(path, storage.read_bytes(path))
    is_workbook = content.startswith(b"PK\x03\x04")
    readings = [_workbook_rows(path, content)] if is_workbook else _csv_rows(path, content, encoding)
    keys = {column_key(name) for name in expected}
    headers = [(_find_header(reading, keys), reading) for reading in readings]
    (_, position, columns), reading = max(headers, key=lambda header: header[0][0])
    if not columns:
        list(itertools.islice(reading(), _HEADER_WITHIN_ROWS))  # raises the better message, if there is one
        raise ScanshardError(f"{path} is empty. It needs a header and a row for each item.")
    table = Table(path, columns, lambda: itertools.islice(reading(), position + 1, None))
    if readers := identifiers.of_columns(list(map(column_key, columns))):
        found = (read(clean(cells[at])) for _, cells in table.rows() for at, read in readers.items())
        masking.current().note_table(path, found, content_digest(content))
    return table


def cleaned_rows(table: Table) -> list[Row]:
    """Returns all rows with `clean` applied to each cell. This suits ids and labels, but not free text."""
    return [(line, [clean(cell) for cell in cells]) for line, cells in table.rows()]


@dataclass(frozen=True)
class Spelled:
    """A column of fractions, as a table shows them."""

    values: NDArray[Any]

    def __iter__(self) -> Iterator[str]:
        """Works piece by piece, since a table of a thousand classes would not fit in memory as text."""
        pieces = (self.values[start : start + 256].tolist() for start in range(0, len(self.values), 256))
        return map(_FRACTION.__mod__, itertools.chain.from_iterable(pieces))


def write_table(
    path: str, header: Sequence[str], rows: Iterable[Sequence[object]], last: Sequence[Spelled] = ()
) -> None:
    """Write a CSV file in which no cell can pass for a spreadsheet formula. The `last` columns follow each row."""
    with storage.Draft(storage.parent(path)) as draft:
        # The writer quotes a carriage return only if its own line ending has one.
        writer = csv.writer(SimpleNamespace(write=lambda line: line[:-2]), lineterminator="\r\n")
        starts = map(writer.writerow, map(_as_text, itertools.chain([header], rows)))
        lines = map(str.__add__, starts, itertools.chain(["\n"], _endings(last) if last else itertools.repeat("\n")))
        while some := "".join(itertools.islice(lines, _ROWS_AT_ONCE)):
            draft.write(some.encode())
        draft.publish(path)


def _endings(columns: Sequence[Spelled]) -> Iterator[str]:
    """Spells a row in one step, since a table of a thousand classes has many millions of cells."""
    pattern = f",{_FRACTION}" * len(columns) + "\n"
    for start in range(0, len(columns[0].values), _ROWS_AT_ONCE):
        rows = np.stack([column.values[start : start + _ROWS_AT_ONCE] for column in columns], axis=1)
        yield from (pattern % tuple(row.tolist()) for row in rows)


def _as_text(row: Sequence[object]) -> list[object]:
    return [f"'{cell}" if isinstance(cell, str) and _is_formula(cell) else cell for cell in row]


def _is_formula(cell: str) -> bool:
    """One that is already guarded counts too, or its own apostrophe would be taken for ours."""
    return cell.lstrip("'").startswith(_FORMULA_STARTS) and not re.fullmatch(r"[-+][\d.]+(e[-+]\d+)?", cell)


def unguarded(cell: str) -> str:
    """Takes away the apostrophe that `write_table` puts before a cell that looks like a formula."""
    return cell[1:] if cell.startswith("'") and _is_formula(cell[1:]) else cell


def _find_header(reading: Callable[[], Iterator[Row]], expected: set[str]) -> tuple[tuple[int, int], int, list[str]]:
    """The likeliest header under one reading of the file: its score, position and names."""
    best: tuple[tuple[int, int], int, list[str]] = ((-1, 0), 0, [])
    try:
        for position, (_, cells) in enumerate(itertools.islice(reading(), _HEADER_WITHIN_ROWS)):
            names = [clean(cell) for cell in cells]
            while names and not names[-1]:
                names.pop()
            known = len(expected & {column_key(name) for name in names if len(name) < 200})
            score = (known, min(sum(map(bool, names)), 2))
            if names and score > best[0]:
                best = (score, position, names)
            if known and len(names) > 1:
                break
    except ScanshardError:
        pass  # quotes make sense under the right separator only
    return best


def _unpacked(path: str, content: bytes) -> bytes:
    if content.startswith(b"\xd0\xcf\x11\xe0"):
        raise ScanshardError(f"{path} is an old or encrypted Excel file. Save it as .xlsx or CSV.")
    if not content.startswith(b"\x1f\x8b"):
        return content
    try:
        with igzip.IGzipFile(fileobj=io.BytesIO(content)) as file:
            size = sum(
                map(len, itertools.islice(iter(lambda: file.read(2**20), b""), limits.MAX_TABLE_BYTES // 2**20 + 1))
            )
        if size <= limits.MAX_TABLE_BYTES:
            return igzip.decompress(content)
    except (OSError, EOFError, zlib.error, igzip_lib.IsalError) as error:
        raise ScanshardError(f"{path} is a damaged GZIP file ({one_line(error)}). Fetch it again.") from error
    raise ScanshardError(f"{path} inflates past the limit of {limits.MAX_TABLE_BYTES:,} bytes. Unpack it first.")


@lru_cache(maxsize=64)  # one command may open a table several times
def _show_guess(path: str, encoding: str) -> None:
    log.warning("%s is not UTF-8, and is read as %s. If that is wrong, give --table-encoding.", path, encoding)


def _csv_rows(path: str, content: bytes, given: str | None) -> list[Callable[[], Iterator[Row]]]:
    """Returns a function for each possible separator, which reads the file's rows with that separator."""
    content = content[:-1] if content.endswith(b"\n\x1a") else content  # DOS's end mark
    encoding = given or encoding_of(content)
    if not (given or encoding.startswith(("utf", "ascii"))):
        _show_guess(path, encoding)

    try:
        # Piece by piece, since a whole corpus as one string can take four times its bytes.
        all(iter(partial(io.TextIOWrapper(io.BytesIO(content), encoding).read, 2**20), ""))
    except (ValueError, LookupError) as error:
        raise ScanshardError(
            f"{path} is not text in the encoding {encoding}. Save it as UTF-8, or name its own with --table-encoding."
        ) from error

    def reading(delimiter: str) -> Callable[[], Iterator[Row]]:
        def rows() -> Iterator[Row]:
            lines = io.TextIOWrapper(io.BytesIO(content), encoding, newline="")
            # A header typed as `id, text` shows that the spaces after separators are not content.
            is_spaced = bool(re.fullmatch(rf"[^{delimiter}]+([{delimiter}] [^{delimiter}]+)+", lines.readline(4096)))
            lines.seek(0)
            quotes_all = bool(re.fullmatch(rf'"[^"]*"([{delimiter}]"[^"]*")*\s*', lines.readline(4096)))
            lines.seek(0)
            quoting = csv.QUOTE_NONE if delimiter == "\t" and _is_unquoted(lines) else csv.QUOTE_MINIMAL
            lines.seek(0)
            reader = csv.reader(lines, delimiter=delimiter, strict=True, skipinitialspace=is_spaced, quoting=quoting)  # type: ignore[arg-type]
            line, swallowing, long_texts = 1, [], 0
            try:
                for cells in reader:
                    if reader.line_num > line and _holds_rows(cells, delimiter, is_spaced):
                        swallowing.append((line, reader.line_num))
                    elif reader.line_num > line:
                        long_texts += 1
                    yield line, cells
                    line = reader.line_num + 1
            except csv.Error as error:
                raise ScanshardError(
                    f"{path}, line {line}: its quotes do not pair up ({error}). Close or double the stray quote."
                ) from error
            # Among many texts of several lines, a few look so by chance. A program that quotes all leaves none stray.
            if len(swallowing) >= max(long_texts, 1) and not quotes_all:
                raise ScanshardError(
                    f"{path}, line {swallowing[0][0]}: a quote opens here and closes on line {swallowing[0][1]}, which "
                    "makes one cell of those rows. Remove the stray quote. If it is one text, save the table as .xlsx."
                )

        return rows

    return [reading(delimiter) for delimiter in _DELIMITERS]


def _holds_rows(cells: Sequence[str], delimiter: str, is_spaced: bool) -> bool:
    """Whether nearly every line of a row would be a whole row by itself. In prose, a space follows each comma."""
    separator = re.escape(delimiter) + ("" if is_spaced else "(?! )")
    widths = [len(re.split(separator, line)) for line in delimiter.join(cells).splitlines() if line.strip()]
    return len(cells) > 1 and len(widths) > 1 and widths.count(len(cells)) > 0.75 * len(widths)


def _is_unquoted(lines: Iterable[str]) -> bool:
    """Whether a TSV file treats quotation marks as plain text.

    That is so if every line has the same number of tabs, although some line leaves a quotation mark open, or goes on
    after closing one.
    """
    tabs, is_malformed = set(), False
    for line in filter(str.strip, lines):
        tabs.add(line.count("\t"))
        is_malformed = is_malformed or line.count('"') % 2 == 1 or bool(_TEXT_AFTER_QUOTES.search(line))
        if len(tabs) > 1 or 0 in tabs:
            return False
    return is_malformed


def _workbook_rows(path: str, content: bytes) -> Callable[[], Iterator[Row]]:
    import openpyxl
    from openpyxl.utils.escape import unescape  # Excel writes a carriage return as _x000D_

    try:
        workbook = openpyxl.load_workbook(io.BytesIO(content), data_only=True)
    except Exception as error:
        raise ScanshardError(
            f"{path} is not a readable .xlsx workbook ({one_line(error)}). Unzip it, or save it as CSV."
        ) from error
    for sheet in workbook.worksheets:
        for merged in list(sheet.merged_cells.ranges):  # a patient's id is often merged down over their rows
            value = sheet.cell(merged.min_row, merged.min_col).value
            sheet.unmerge_cells(str(merged))
            for row in range(merged.min_row + 1, merged.max_row + 1) if merged.min_col == merged.max_col else ():
                sheet.cell(row, merged.min_col).value = value
    # A sheet's own size counts cells that are only formatted, and one of those may be in its millionth row.
    filled = {
        sheet: [place for place, cell in sheet._cells.items() if cell.value is not None]
        for sheet in workbook.worksheets
        if sheet.sheet_state == "visible"
    }
    sheets = [sheet for sheet, places in filled.items() if any(sheet.cell(*place).value for place in places)]
    if len(sheets) > 1:
        titles = ", ".join(sheet.title for sheet in sheets)
        raise ScanshardError(f"{path} has several filled sheets ({titles}). Save the one that you mean as CSV.")
    rows = [
        (line, ["" if value is None else unescape(str(value)) for value in row])
        for sheet in sheets
        for width in [max(column for _, column in filled[sheet])]
        for line in sorted({line for line, _ in filled[sheet]})
        for row in sheet.iter_rows(line, line, 1, width, values_only=True)
    ]
    return lambda: iter(rows)


def write_columns(path: str, *columns: tuple[str, Iterable[Any]]) -> None:
    names, cells = zip(*columns, strict=True)
    last = list(itertools.takewhile(lambda column: isinstance(column, Spelled), cells[:0:-1]))[::-1]
    write_table(path, names, zip(*cells[: len(cells) - len(last)], strict=True), last)
