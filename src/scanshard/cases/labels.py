"""Writes labels as cells of the case table, and reads those into a target."""

import math
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import cast

from scanshard.cases.table import BAR, CaseTable
from scanshard.cases.targets import LabelRow, read_labels, task_of
from scanshard.fields.base import Label
from scanshard.fields.cells import Column, flag_in
from scanshard.fields.classes import BINARY_CLASSES, Class, classes_of
from scanshard.fields.labels import Labels
from scanshard.fields.numbers import Numbers
from scanshard.fields.schema import AnyTarget
from scanshard.sources.masks.classes import wants_masks
from scanshard.support.config.options import ConvertOptions
from scanshard.support.errors import ScanshardError

Cells = tuple[str, ...]

_FLAGS = 0.75  # of the cells
_WHOLE = re.compile(r"-?\d{1,18}")


def cells_of(target: AnyTarget, label: Label) -> dict[str, str]:
    """
    >>> cells_of(Class(names=["a", "b"]), 1), cells_of(Numbers(names=["ml", "age"]), [1.5, math.nan])
    ({'label': 'b'}, {'label:ml': '1.5', 'label:age': ''})
    """
    if isinstance(label, int):
        return {"label": target.names[label]}
    values = ("" if math.isnan(value) else repr(float(value)).removesuffix(".0") for value in label)
    return {f"label:{name}": value for name, value in zip(target.names, values, strict=True)}


def keep_wanted(table: CaseTable, options: ConvertOptions) -> None:
    """A table may have both masks and labels, and only one of the two is learnt."""
    rows, wanted = table.cases.values, wants_masks(options)
    has_masks = any(case.masks is not None for case in rows) if wanted is None else wanted
    for case in rows if table.is_given else ():
        if not has_masks:
            case.regions = [*case.regions, *(mask.source for mask in case.masks or ())]
            case.masks = None
        if has_masks or options.task == "none":
            case.cells = {name: cell for name, cell in case.cells.items() if not name.startswith("label")}


def read_target(table: CaseTable, options: ConvertOptions) -> AnyTarget:
    """Gives each case that has no mask the label in its cells."""
    rows = [case for case in table.cases.values if case.is_labelled and case.masks is None]
    columns = list(dict.fromkeys(name for case in rows for name in case.cells if name.startswith("label")))
    columns = [name for name in columns if name != "label" or any(case.cells.get(name) for case in rows)]
    if not rows:
        return Class(names=[])
    if "label" in columns and columns[1:]:
        raise ScanshardError(f"{options.cases} fills both 'label' and '{max(columns)}'. Keep one of them.")
    keys = [tuple(case.cells.get(name, "") for name in columns) for case in rows]
    places = dict(zip(reversed(keys), (case.place for case in reversed(rows)), strict=True))
    task = table.task or options.wanted_task
    if not task and columns != ["label"]:
        _refuse_stray_flags(columns, keys, places)
    target, labels = _read(columns, places, task, table.is_given, options)
    for case, key in zip(rows, keys, strict=True):
        case.label = labels.get(key)
    return target


def _refuse_stray_flags(columns: Sequence[str], rows: Sequence[Cells], places: Mapping[Cells, str]) -> None:
    """Where most cells say present or absent, one mistyped cell must not make numbers of all the findings."""
    filled = [cell for row in rows for cell in row if cell]
    if sum(flag_in(cell) is not None for cell in filled) > _FLAGS * len(filled):
        for at, name in enumerate(columns):
            Labels.read_column(Column(name, {key[at]: place for key, place in places.items()}))


def _read(
    columns: Sequence[str], places: Mapping[Cells, str], task: str | None, is_typed: bool, options: ConvertOptions
) -> tuple[AnyTarget, Mapping[Cells, Label]]:
    """Cells are taken as this module writes them. Any others are read like those of a table of labels."""
    names = [name.partition(":")[2] or name for name in columns]
    if columns == ["label"] and not task:
        task = task_of(Column("label", {cell: place for (cell,), place in places.items()}))
    if columns == ["label"] and (task == "class" or not (task or any(BAR in cell for (cell,) in places))):
        classes, index_of = _classes({cell: place for (cell,), place in places.items()}, is_typed, options)
        return Class(names=classes), {(cell,): index for cell, index in index_of.items()}
    with suppress(ValueError):
        values = {key: [float(cell or "nan") for cell in key] for key in places}
        known = {value for own in values.values() for value in own if not math.isnan(value)}
        task = task or ("multilabel" if known <= {-1, 0, 1} else "regression")
        if (task == "regression" and columns != ["label"] and all(map(math.isfinite, known))) or (
            task == "multilabel" and known <= {0, 1}
        ):
            return (Numbers if task == "regression" else Labels)(names=names), values
    parts = [place.rpartition(", line ") for place in places.values()]
    rows = [
        LabelRow(str(at), part[0], int(part[2]), key) for at, (part, key) in enumerate(zip(parts, places, strict=True))
    ]
    has_decimals = any(re.fullmatch(r"-?\d*[.,]\d*[1-9]\d*", cell) for key in places for cell in key)
    read = read_labels(names, rows, task or ("regression" if has_decimals else None))
    return read.target, {cast(Cells, row.cells): read.labels[row.key] for row in rows if row.key in read.labels}


def _classes(places: Mapping[str, str], is_typed: bool, options: ConvertOptions) -> tuple[list[str], dict[str, int]]:
    """A class keeps its spelling, unless a typed table spells one in several ways or as a spreadsheet's number."""
    if is_typed:
        names, index_of = classes_of(Column("label", places), bool(options.wanted_task))
        is_the_models = options.hints and set(names) <= set(options.hints.names)
        has_several_spellings = len(set(index_of.values())) < len(places)
        if is_the_models or has_several_spellings or any(re.fullmatch(r"\d+[.,]0+", cell) for cell in places):
            return names, index_of
    names = sorted(places, key=int) if all(map(_WHOLE.fullmatch, places)) else sorted(places)
    names = BINARY_CLASSES if set(names) <= set(BINARY_CLASSES) else names
    return names, {name: index for index, name in enumerate(names)}
