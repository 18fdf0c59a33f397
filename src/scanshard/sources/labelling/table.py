"""Labels inputs from a table."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from scanshard.fields.base import Label
from scanshard.fields.cells import Column
from scanshard.formats.tables import Row, Table, cleaned_rows, read_table
from scanshard.sources.labelling import columns
from scanshard.sources.labelling.finders import (
    PARTS_JOINED_BY,
    FileFinder,
    Finder,
    FolderFinder,
    HeaderFinder,
    PartsFinder,
)
from scanshard.sources.labelling.groups import group_names, person, warn_of_unused_groups
from scanshard.sources.labelling.join import Join, choose_join, join_by_parts
from scanshard.sources.labelling.labelling import Labelling
from scanshard.sources.labelling.splits import likely_split_column, read_splits, split_column
from scanshard.sources.labelling.targets import ColumnLabels, LabelRow, disagreement, read_labels
from scanshard.sources.labelling.value_columns import ValueColumns
from scanshard.support.config.options import ConvertOptions
from scanshard.support.errors import ScanshardError, some_of
from scanshard.support.hashing import pseudonym
from scanshard.support.messages import counted, log

_HEADER_KEYS = ("instance", "series", "study", "patient", "slide", "sample")
_NAMED_BY = {
    "instance": "SOPInstanceUID",
    "series": "SeriesInstanceUID",
    "study": "StudyInstanceUID",
    "patient": "PatientID",
}


def require_table(options: ConvertOptions) -> None:
    named = options.label_column or options.id_column or options.group_column or options.split_column
    if not options.labels and (named or options.task in ("multilabel", "regression")):
        raise ScanshardError(f"{'A column' if named else 'A task'} was named, but no table. Give it with --labels.")


def file_finders(root: str, headers: Mapping[str, Mapping[str, Any]]) -> list[Finder]:
    """Returns every way of finding these files. `headers` has the pseudonyms of the ids in each file's header."""
    paths = list(headers)
    by_header = [HeaderFinder(key, paths, headers) for key in _HEADER_KEYS]
    return [FileFinder(paths, root), *by_header, FolderFinder(paths, root)]


class LabelTable:
    """The table of `--labels`, joined to the inputs below `root`."""

    def __init__(
        self,
        options: ConvertOptions,
        root: str,
        paths: Collection[str],
        finders: Sequence[Finder],
        *,
        opened: tuple[Table, list[Row]] | None = None,
        others: list[int] | None = None,
    ) -> None:
        """`opened` is the table with its cleaned rows, if the caller has already read them.

        If the labels are masks, `others` are the columns that hold them, and no other label is looked for.
        """
        assert options.labels
        self._options, self._root = options, root
        table = opened[0] if opened else read_table(options.labels, columns.expected_names(options))
        self.table, self.rows = table, opened[1] if opened else cleaned_rows(table)
        self._split_at = split_column(table, self.rows, options)
        labels_at = columns.label_columns(table, options) if others is None else others
        self._units_at = columns.unit_columns(table, labels_at)
        group_at = columns.group_column(table, options)
        self._group_at = self._units_at.get("patient") if group_at is None else group_at
        taken = {self._split_at, likely_split_column(table, self.rows)}
        self.join = self._join(paths, finders, {*labels_at, *taken})
        if self._group_at is None and len(self.join.columns) > 1:  # the first part of a key is its patient or case
            self._group_at = self.join.columns[0]
        self._taken = {*taken, *self.join.columns, self._group_at, *self._units_at.values()}
        self._labels_at = self._value_columns(labels_at) if others is None else others

    def _value_columns(self, named: list[int]) -> list[int]:
        values = ValueColumns(self.table, self.rows, self.join.keys, self._taken)
        found = named or values.unnamed(self._task)
        is_open = self._task not in (None, "class") and len(found) == 1 and not self.join.findings
        return values.completed(found[0]) if is_open else found

    def warn_of_unused_groups(self) -> None:
        """Warns of a column that may name patients. Call it only if the inputs do not name their own."""
        if self._group_at is None and not self._options.hints and len(set(self.join.keys)) == len(self.rows):
            warn_of_unused_groups(self.table, self.rows, {*self._taken, *self._labels_at})

    @property
    def _task(self) -> str | None:
        return self._options.task or (self._options.hints and self._options.hints.task) or None

    def labelling(self, wanted: Collection[str], unusable: Collection[str] = (), *, shares: bool = False) -> Labelling:
        """Labels the `wanted` inputs, and warns of the rows and inputs that are left over.

        A row may also name a file that is `unusable` as an image.
        """
        inputs, broken = self.inputs(wanted), self._unusable(unusable)
        # A row that names no input, such as a total, must not add a class.
        used = [number for number, key in enumerate(self.join.keys) if inputs.get(key) or key in broken]
        read = self.read(used, shares=shares)
        found = Labelling(read.target, reading={"Labels": read.describe(self._label_names)})
        found.unusable = {path for key, paths in broken.items() if key in read.labels for path in paths}
        self._fill(found, inputs, used, read.labels)
        if not found.label:
            raise ScanshardError(
                f"{self.table.path} has no label for any file in column '{', '.join(self._label_names)}'. "
                "Fill it, or choose another with --label-column."
            )
        self._warn_of_unmatched(found, broken)
        return found

    def add_groups(self, found: Labelling, wanted: Collection[str]) -> None:
        """Gives inputs whose labels come from elsewhere their groups and splits."""
        inputs = self.inputs(wanted)
        self._fill(found, inputs, [number for number, key in enumerate(self.join.keys) if inputs[key]], None)
        self._warn_of_unmatched(found, ())

    def _fill(
        self, found: Labelling, inputs: Mapping[str, list[str]], used: list[int], labels: Mapping[str, Label] | None
    ) -> None:
        found.reading |= self._reading()
        splits = self._splits([self.rows[at] for at in used if labels is None or self.join.keys[at] in labels])
        groups = (
            {} if self._group_at is None else group_names(self.table, self._group_at, [self.rows[at] for at in used])
        )
        said: dict[str, tuple[int, Any]] = {}
        for number in used:
            key, cells = self.join.keys[number], self.rows[number][1]
            label = labels.get(key) if labels else None
            split = None if self._split_at is None else splits.get(cells[self._split_at])
            group = "" if self._group_at is None else groups.get(cells[self._group_at], "")
            own, first_named = (number, (str(label), group, split)), []
            for path in inputs.get(key, ()):
                earlier, statement = said.setdefault(path, own)
                if statement != own[1]:
                    raise disagreement(self._label_row(earlier), self._label_row(number), path)
                if earlier == number:
                    first_named.append(path)
            if first_named:
                self._note(found, first_named, key, cells, group)
                found.label |= {} if label is None else dict.fromkeys(first_named, label)
                found.split |= dict.fromkeys(first_named, split) if split else {}

    def _warn_of_unmatched(self, found: Labelling, broken: Collection[str]) -> None:
        unmatched = {
            key: f"'{_shown(key)}' (line {line})"
            for key, (line, _) in reversed(list(zip(self.join.keys, self.rows, strict=True)))
            if key not in self.join.matches and key not in broken
        }
        if unmatched:
            shown = some_of(list(reversed(unmatched.values())))
            log.warning("%s of %s matched no file: %s.", counted(len(unmatched), "row"), self.table.path, shown)
        found.facts["unmatched_rows"] = len(unmatched)

    def read(self, numbers: Sequence[int], *, shares: bool = False) -> ColumnLabels:
        """The labels of some rows, by their keys."""
        hints = self._options.hints
        expected = hints.names if hints and hints.task == "multilabel" else ()
        rows = [self._label_row(number) for number in numbers]
        if not rows:
            raise ScanshardError(f"No row of {self.table.path} names a file that is kept. Check it, and --where.")
        names = ["finding"] * bool(self.join.findings) + self._label_names
        return read_labels(names, rows, self._task, expected=expected, shares=shares)

    @property
    def _label_names(self) -> list[str]:
        return [self.table.columns[at] for at in self._labels_at]

    def _label_row(self, number: int) -> LabelRow:
        line, cells = self.rows[number]
        own = [*self.join.findings[number : number + 1], *(cells[at] for at in self._labels_at)]
        return LabelRow(self.join.keys[number], self.table.path, line, own)

    def _join(self, paths: Collection[str], finders: Sequence[Finder], taken: Collection[int | None]) -> Join:
        table, options = self.table, self._options
        named = columns.named_columns(table, options.id_column) if options.id_column else []
        if not named and options.hints and options.hints.id_column:
            named = columns.named_columns(table, options.hints.id_column, required=False)
        others = [at for at, name in enumerate(table.columns) if at not in taken and (name or len(table.columns) <= 2)]
        join = (
            join_by_parts(self.rows, named, paths)
            if len(named) > 1
            else choose_join(table, self.rows, named or others, finders)
        )
        if join is None or not join.matches:
            raise ScanshardError(
                f"No row of {table.path} names a file in {self._root}, such as '{next(iter(paths))}'. Give a column of "
                "paths, file names, folders or UIDs, and name it with --id-column. If it takes several columns to name "
                "a file, name them in the path's order with --id-column A,B."
            )
        if (
            len(join.columns) == 1
            and join.is_telling
            and join.finder.by != "folder"
            and join.finder.match({table.columns[join.columns[0]]})
        ):
            raise ScanshardError(
                f"{table.path} has no header: its first row names the input '{table.columns[join.columns[0]]}'. "
                "Add a first line with the columns' names, such as file,label."
            )
        return join

    def inputs(self, wanted: Collection[str]) -> dict[str, list[str]]:
        """The wanted inputs that each row's key names."""
        found: dict[str, list[str]] = {}
        for key, (line, _) in zip(self.join.keys, self.rows, strict=True):
            if key not in found:
                if (paths := self.join.inputs(key)) is None:
                    raise ScanshardError(
                        f"{self.table.path}, line {line}: '{key}' could be any of "
                        f"{some_of(self.join.matches[key], 3)}. Write each path from {self._root}. If it takes several "
                        "columns to name a file, name them in the path's order with --id-column A,B."
                    )
                found[key] = [path for path in paths if path in wanted]
        return found

    def _unusable(self, paths: Collection[str]) -> Mapping[str, Sequence[str]]:
        finder = PartsFinder(paths) if len(self.join.columns) > 1 else FileFinder(list(paths), self._root)
        return finder.match(set(self.join.keys) - self.join.matches.keys() - {""})

    def _splits(self, rows: Sequence[Row]) -> dict[str, str]:
        if self._split_at is None:
            return {}
        places = {cells[self._split_at]: f"{self.table.path}, line {line}" for line, cells in reversed(rows)}
        return read_splits(Column(self.table.columns[self._split_at], places), self._options)

    def _note(self, found: Labelling, paths: Sequence[str], key: str, cells: Sequence[str], group: str) -> None:
        found.group |= dict.fromkeys(paths, pseudonym("patient", group)) if group else {}
        found.person |= dict.fromkeys(paths, person(group)) if group else {}
        for unit, at in self._units_at.items():
            name = group if at == self._group_at else cells[at]
            found.units[unit] |= dict.fromkeys(paths, pseudonym(unit, name)) if name else {}
        if self.join.finder.by == "folder":
            found.folder |= dict.fromkeys(paths, pseudonym("folder", self.join.matches[key][0]))

    def _reading(self) -> dict[str, str]:
        table, join = self.table, self.join
        ids = " and ".join(f"'{table.columns[at]}'" for at in join.columns)
        named = _NAMED_BY.get(join.finder.by, join.finder.by) + " and a finding" * bool(join.findings)
        reading = {"Table": f"{table.path}, whose rows name each {named} in {ids}"}
        if self._group_at is not None:
            reading["Groups"] = f"column '{table.columns[self._group_at]}'"
        if self._split_at is not None:
            reading["Splits"] = f"column '{table.columns[self._split_at]}'"
        return reading


def _shown(key: str) -> str:
    return key.replace(PARTS_JOINED_BY, ", ")
