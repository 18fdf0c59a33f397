"""Joins a table of labels to files, by path, file name, stem or UID."""

import posixpath
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from scanshard.config.options import ConvertOptions
from scanshard.sources.base import Reject
from scanshard.sources.classes import classes_of
from scanshard.support.console import counted, log
from scanshard.support.errors import ScanshardError, some_of
from scanshard.support.hashing import pseudonym
from scanshard.tables import Row, Table, clean, read_table

HEADER_KEYS = ("instance", "series", "study", "patient")  # pseudonyms that a file may be joined by
_ID_COLUMNS = ("file", "filename", "path", "filepath", "id", "image", "image_id", "name", "SOPInstanceUID")
_LABEL_COLUMNS = ("label", "class", "target")
_GROUP_COLUMNS = ("patient_id", "patient", "subject_id", "subject")

Finder = Callable[[str], Sequence[str]]  # from a cell to the paths that it names


@dataclass
class Labels:
    classes: list[str]
    label: dict[str, int] = field(default_factory=dict)  # by path
    group: dict[str, str] = field(default_factory=dict)  # by path, as pseudonyms
    unmatched_rows: list[str] = field(default_factory=list)
    unusable: set[str] = field(default_factory=set)  # labelled files that are not images

    def with_rejects(self, rejects: Sequence[Reject]) -> list[Reject]:
        """A file that has a label was meant as input, so it cannot be merely skipped."""
        return [
            Reject(each.path, "rejected", f"it has a label, but is {each.reason}; check the file")
            if each.status == "skipped" and each.path in self.unusable
            else each
            for each in rejects
        ]

    def report(self, table: str, paths: Sequence[str]) -> dict[str, int]:
        """Show what did not match, and return the counts for the manifest."""
        unlabelled = [path for path in paths if path not in self.label]
        if self.unmatched_rows:
            log.warning(
                "%s of %s matched no file: %s.",
                counted(len(self.unmatched_rows), "row"),
                table,
                some_of(self.unmatched_rows),
            )
        if unlabelled:
            log.warning("%s had no label in %s: %s.", counted(len(unlabelled), "file"), table, some_of(unlabelled))
        return {"unmatched_rows": len(self.unmatched_rows), "unlabelled_files": len(unlabelled)}


def require_table(options: ConvertOptions) -> None:
    if not options.labels and (options.label_column or options.id_column or options.group_column):
        raise ScanshardError("A column was named, but no table. Give it with --labels.")


def join_labels(
    options: ConvertOptions, root: str, headers: Mapping[str, Mapping[str, Any]], rejects: Sequence[Reject]
) -> Labels:
    """`headers` holds each usable file, with any of `HEADER_KEYS`."""
    assert options.labels
    named = [name for name in (options.id_column, options.label_column, options.group_column) if name]
    table = read_table(options.labels, [*named, *_ID_COLUMNS, *_LABEL_COLUMNS, *_GROUP_COLUMNS])
    rows = [(line, [clean(cell) for cell in cells]) for line, cells in table.rows()]
    label_at = table.require(options.label_column) if options.label_column else table.find(*_LABEL_COLUMNS)
    group_at = table.require(options.group_column) if options.group_column else table.find(*_GROUP_COLUMNS)
    id_at, find = _id_column(table, rows, options, label_at, root, headers)
    if label_at is None:
        label_at = _only_other_column(table, id_at, group_at)

    find_unusable = _FileFinder([each.path for each in rejects], root)
    # A row that names no file, such as a total, must not add a class.
    matched = [(line, cells) for line, cells in rows if find(cells[id_at]) or find_unusable(cells[id_at])]
    places = {cells[label_at]: f"{table.path}, line {line}" for line, cells in reversed(matched)}
    classes, class_of = classes_of(places, table.columns[label_at])
    labels = Labels(classes)
    seen: dict[str, tuple[int, int | None, str]] = {}
    for line, cells in rows:
        name, label = cells[id_at], class_of.get(cells[label_at])
        group = "" if group_at is None else cells[group_at]
        paths = find(name)
        if not paths:
            unusable = find_unusable(name)
            labels.unusable.update(unusable if label is not None else ())
            labels.unmatched_rows += [] if unusable else [f"'{name}' (line {line})"]
        elif len(paths) > 1 and isinstance(find, _FileFinder):
            raise ScanshardError(
                f"{table.path}, line {line}: '{name}' could be any of {some_of(paths, 3)}. "
                f"Write each file's path from {root}."
            )
        for path in paths:
            earlier_line, *earlier = seen.setdefault(path, (line, label, group))
            if earlier != [label, group]:
                raise ScanshardError(
                    f"{table.path}: lines {earlier_line} and {line} disagree about {path}. Keep one of them."
                )
            if label is not None:
                labels.label[path] = label
            if group:
                labels.group[path] = pseudonym("patient", group)
    if not labels.label:
        raise ScanshardError(
            f"{table.path} has no label for any file in column '{table.columns[label_at]}'. "
            "Fill it, or choose another with --label-column."
        )
    return labels


def _id_column(
    table: Table,
    rows: list[Row],
    options: ConvertOptions,
    label_at: int | None,
    root: str,
    headers: Mapping[str, Mapping[str, Any]],
) -> tuple[int, Finder]:
    """The column that names the files, and how. The most specific way that fits most rows or files wins."""
    candidates = [table.require(options.id_column)] if options.id_column else range(len(table.columns))
    usual = table.find(*_ID_COLUMNS)
    best: tuple[int, list[int], Finder] | None = None
    finders: list[Finder] = [_FileFinder(list(headers), root), *(_by_header(key, headers) for key in HEADER_KEYS)]
    for find in finders:
        hits = {
            column: sum(bool(find(cell)) for cell in {cells[column] for _, cells in rows})
            for column in candidates
            if column != label_at and (table.columns[column] or len(table.columns) <= 2 or options.id_column)
        }
        # Files called 1.dcm and 2.dcm also match a column of ages or row numbers, so a telling name comes first.
        if usual is not None and hits.get(usual):
            hits = {usual: hits[usual]}
        most = max(hits.values(), default=0)
        if most and (best is None or most > best[0]):
            best = (most, [column for column in hits if hits[column] == most], find)
        if most and ((usual is not None and hits.get(usual)) or 2 * most >= min(len(rows), len(headers))):
            break
    if best is None:
        raise ScanshardError(
            f"No row of {table.path} names a file in {root}, such as '{next(iter(headers))}'. "
            "Give a column of paths, file names, stems or UIDs, and name it with --id-column."
        )
    _, columns, find = best
    if any(find(cells[column]) != find(cells[columns[0]]) for column in columns[1:] for _, cells in rows):
        names = " and ".join(f"'{table.columns[column]}'" for column in columns)
        raise ScanshardError(f"In {table.path}, {names} all look like file names. Choose one with --id-column.")
    return columns[0], find


def _only_other_column(table: Table, *taken: int | None) -> int:
    others = [position for position, name in enumerate(table.columns) if name and position not in taken]
    if len(others) != 1:
        raise ScanshardError(
            f"Cannot tell which column of {table.path} holds the label. "
            f"Name one with --label-column: {', '.join(table.columns)}."
        )
    return others[0]


def _by_header(key: str, headers: Mapping[str, Mapping[str, Any]]) -> Finder:
    paths = defaultdict(list)
    for path, header in headers.items():
        if header.get(key):
            paths[header[key]].append(path)
    return lambda cell: paths.get(pseudonym(key, cell), ()) if paths else ()


class _FileFinder:
    """Finds files by path or by name, with or without the extension."""

    def __init__(self, paths: Sequence[str], root: str) -> None:
        self._folder = f"/{posixpath.basename(root)}/"
        self._spellings: list[dict[str, list[str]]] = [defaultdict(list) for _ in range(4)]
        for path in paths:
            whole = unicodedata.normalize("NFC", path)  # macOS stores accents apart from their letters
            bare = re.sub(r"\.[A-Za-z]\w*$", "", whole)  # a UID's last number is no extension
            # A file at the top is found by its name, so that a namesake in a folder shows up as a doubt.
            forms = (whole, bare) if "/" in whole else ("", "")
            for spellings, form in zip(self._spellings, (*forms, *map(posixpath.basename, (whole, bare))), strict=True):
                if form:
                    spellings[form].append(path)

    def __call__(self, cell: str) -> Sequence[str]:
        name = cell.replace("\\", "/")
        found = self._find(name.removeprefix("./"), from_top=name.startswith("./"))
        if not found and self._folder in f"/{name}":  # written from above the source folder
            found = self._find(f"/{name}".rpartition(self._folder)[2], from_top=True)
        return found

    def _find(self, name: str, from_top: bool) -> Sequence[str]:
        for spellings in self._spellings:
            if name in spellings:
                paths = spellings[name]
                return [path for path in paths if "/" not in path] if from_top and "/" not in name else paths
        return ()
