"""Reads masks from a table of run-length encodings, which has a row for each image or for each object."""

import itertools
import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from scanshard.cases import columns
from scanshard.cases.label_table import LabelTable
from scanshard.formats.runs import SEVERAL_RUNS, Runs
from scanshard.formats.tables import Row, Table, clean, column_key
from scanshard.sources.rows import Cases, Mask
from scanshard.support import storage
from scanshard.support.config.options import ConvertOptions
from scanshard.support.errors import ScanshardError

Form: TypeAlias = Literal["absolute", "relative"]

CLASS_COLUMNS = ("class", "class_id", "class_name", "label", "category", "category_id", "organ", "structure")
_USUAL_NAMES = ("EncodedPixels", "rle", "encoding", "segmentation", "rle_mask", "mask", "annotation")
_EMPTY = ("", "-1", "-1.0", "nan", "na", "none", "null")
_ONE_RUN = re.compile(r"\d+ +\d+")


class RleCell(NamedTuple):
    """One cell, with the count of its image's pixels."""

    place: str
    text: str
    pixels: int


def is_empty(cell: str) -> bool:
    return cell.casefold() in _EMPTY


def open_rle_table(path: str, options: ConvertOptions) -> tuple[Table, int] | None:
    """Returns the table and its column of runs, or None if its labels are something else."""
    table = columns.open_table(path, options, *_USUAL_NAMES)
    if any(_ONE_RUN.match(name) or name == "-1" for name in table.columns[1:]):  # as SIIM's sample has no header
        table = table.under_header(["id", *["class"] * (len(table.columns) == 3), "rle"])
    named = columns.label_columns(table, options, usual=()) if options.label_column or options.hints else []
    is_declared = options.task == "mask" or bool(options.rle or options.hints)
    if not (named or is_declared) and table.find(*_USUAL_NAMES) is None:
        named = columns.label_columns(table, options)
    likely = [at for at, name in enumerate(table.columns) if column_key(name) in map(column_key, _USUAL_NAMES)]
    for _, cells in table.rows():
        for at in named or range(len(cells)):
            is_expected = at in likely or (is_declared and at in named)
            if SEVERAL_RUNS.fullmatch(clean(cells[at])) or (is_expected and _ONE_RUN.match(clean(cells[at]))):
                return table, at
    only_empty = [at for at in named or likely if all(is_empty(clean(cells[at])) for _, cells in table.rows())]
    return (table, only_empty[0]) if is_declared and only_empty else None


def run_columns(table: Table, rows: Sequence[Row], first: int, options: ConvertOptions) -> list[int]:
    """Returns every column of runs, since some tables have one for each class. `first` is known to be one."""
    if options.label_column and (named := columns.label_columns(table, options, usual=())):
        return named
    every = range(len(table.columns))
    return [at for at in every if at == first or any(SEVERAL_RUNS.fullmatch(cells[at]) for _, cells in rows)]


def class_column(table: Table, taken: Collection[int | None]) -> int | None:
    return next((at for at in map(table.find, CLASS_COLUMNS) if at is not None and at not in taken), None)


def parse(text: str, form: Form, pixels: int) -> Runs:
    """Reads one cell of runs. Raises `ValueError` with the cause if it does not fit the form or the image.

    >>> parse("2 2 6 1", "absolute", 9).text(), parse("1 2 2 1", "relative", 9).text()
    ('2 2 6 1', '2 2 6 1')
    """
    if form == "absolute":
        runs = Runs.parse(text)
    elif re.fullmatch(r"[0-9\s]+", text, re.ASCII) and len(words := text.split()) % 2 == 0:
        if max(map(len, words)) > 12:
            raise ValueError("it has a number that is no pixel's")
        edges = np.cumsum(np.array(words, np.int64))
        runs = Runs.merged(edges[0::2], edges[1::2])
    else:
        raise ValueError("it is not pairs of whole numbers")
    if len(runs) and runs.ends[-1] > pixels:
        raise ValueError(f"it runs to pixel {runs.ends[-1]:,}, and the image has {pixels:,}")
    return runs


def choose_form(cells: Sequence[RleCell], given: Form | None, table: str) -> Form:
    """The form that every cell fits. Refuses a form that one does not fit, and asks if both are as likely."""
    problems: dict[Form, list[str]] = {form: _problems(cells, form) for form in ("absolute", "relative")}
    form = given or min(problems, key=lambda each: len(problems[each]))
    if problems[form]:
        other: Form = "relative" if form == "absolute" else "absolute"
        remedy = "Correct it, or remove the row" if problems[other] else f"All rows fit --rle {other}, so use that"
        raise ScanshardError(f"{problems[form][0]}. {remedy}.")
    # Starts that keep rising are absolute, since the gaps between runs would not do that by chance.
    is_plain = any(SEVERAL_RUNS.fullmatch(cell.text) and _rises(cell.text) for cell in cells)
    if not given and cells and not any(problems.values()) and not is_plain:
        raise ScanshardError(
            f"The runs in {table} fit two readings. Add --rle absolute if each start counts from the image's first "
            "pixel, or --rle relative if it counts from the end of the run before, as SIIM's do."
        )
    return form


def _rises(text: str) -> bool:
    starts = np.array(text.split()[0::2], np.int64)
    return len(starts) > 4 and bool((np.diff(starts) > 0).all())


def _problems(cells: Sequence[RleCell], form: Form) -> list[str]:
    found = []
    for cell in cells:
        try:
            parse(cell.text, form, cell.pixels)
        except ValueError as error:
            found.append(f"{cell.place}: its runs cannot be {form}, since {error}")
    return found


def masks_in(
    table: LabelTable, runs_at: Sequence[int], cases: Cases, options: ConvertOptions
) -> tuple[dict[str, list[Mask]], str]:
    """The absolute runs of each class in each image, and how the table was read."""
    inputs, titles, is_wide = table.inputs(), table.table.columns, len(runs_at) > 1
    class_at = None if is_wide else class_column(table.table, [*runs_at, *table.join.columns])

    def class_of(number: int, row: Sequence[str], at: int) -> str:
        if table.join.findings:
            return table.join.findings[number]
        return titles[at] if is_wide else "1" if class_at is None else row[class_at]

    headers = {at: cases.values[cases.codes[at]].header for own in inputs.values() for at in own}
    cells: dict[int, list[tuple[str, RleCell]]] = {at: [] for at, own in headers.items() if own.get("chosen", True)}
    for (number, (line, row)), at in itertools.product(enumerate(table.rows), runs_at):
        images, name = [each for each in inputs[table.join.keys[number]] if each in cells], class_of(number, row, at)
        place = f"{table.table.path}, line {line}"
        if images[1:] or not (name or is_empty(row[at])):
            raise ScanshardError(f"{place}: a row of runs must name one image and its class. Check --id-column.")
        if images and not is_empty(row[at]):
            cells[images[0]].append((name, RleCell(place, row[at], headers[images[0]]["pixels"])))
    form = choose_form([cell for own in cells.values() for _, cell in own], options.rle, table.table.path)
    masks = {}
    for at, own in cells.items():
        parts = defaultdict(list)
        for name, cell in own:
            parts[name].append(parse(cell.text, form, cell.pixels))
        texts = {"" if name == "1" else name: Runs.union(runs).text() for name, runs in parts.items()}
        masks[cases.paths[at]] = [Mask(name, text, is_runs=True) for name, text in texts.items() if text]
    described = f"{form} runs down the columns, in " + " and ".join(f"'{titles[at]}'" for at in runs_at)
    return masks, described + ("" if class_at is None else f", of the classes in '{titles[class_at]}'")


def find_rle_table(root: str, paths: Collection[str]) -> str | None:
    """For `init`: the table in the source that holds masks."""
    for path in paths:
        with suppress(ScanshardError):
            if "submission" not in path.lower() and open_rle_table(storage.join(root, path), ConvertOptions()):
                return storage.join(root, path)
    return None
