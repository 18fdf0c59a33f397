"""Reads a submission's table, and its truth from a table of labels, just as `convert` reads such a table."""

import posixpath
import re
from collections.abc import Collection, Sequence

from scanshard.cases.finders import FileFinder, Finder, FolderFinder
from scanshard.cases.label_table import LabelTable
from scanshard.fields.base import Target, Truth
from scanshard.fields.cells import number_in
from scanshard.formats.tables import Table, clean, read_table
from scanshard.support import storage
from scanshard.support.columns import Names
from scanshard.support.config.options import ConvertOptions, Hints, ScoreOptions
from scanshard.support.errors import ScanshardError, some_of

ID_COLUMNS = ("id", "file", "path")
ANSWER_COLUMNS = ("label", "toxic", "class", "target")


def open_submission(path: str) -> Table:
    return read_table(path, (*ID_COLUMNS, *ANSWER_COLUMNS))


def answers_in(table: Table, columns: Sequence[int]) -> dict[str, list[str]]:
    """Each id's cells in the columns."""
    id_at = table.require(*ID_COLUMNS)
    answers: dict[str, list[str]] = {}
    for line, cells in table.rows():
        id, answer = clean(cells[id_at]), [clean(cells[at]) for at in columns]
        if not all(answer) or answers.setdefault(id, answer) != answer:
            raise ScanshardError(f"{table.path}, line {line}: '{id}' has no answer, or two. Give it one.")
    return answers


def numbers_in(table: Table, columns: Sequence[int], *, probabilities: bool) -> dict[str, list[float]]:
    def parsed(id: str, answer: str) -> float:
        number = number_in(answer)
        if number is None or (probabilities and not 0 <= number <= 1):
            wanted = "a number from 0 to 1" if probabilities else "a number"
            raise ScanshardError(f"{table.path}: '{answer}' for '{id}' is not {wanted}. Correct it.")
        return number

    return {id: [parsed(id, answer) for answer in own] for id, own in answers_in(table, columns).items()}


def require_same_ids(
    wanted: Collection[str], given: Collection[str], truth: str, submission: str, partial: bool
) -> None:
    if extra := [id for id in given if id not in wanted]:
        raise ScanshardError(
            f"{submission} has ids that {truth} lacks: {some_of(extra)}. Check that the two belong together."
        )
    missing = [id for id in wanted if id not in given]
    if not given or (missing and not partial):
        raise ScanshardError(
            f"{submission} has no row for {some_of(missing) or 'anything'}. "
            "Add the rows, or score the rest with --partial."
        )


class TruthTable:
    """The truth's table, joined to a submission's ids."""

    def __init__(self, path: str, submission: Table, options: ScoreOptions, shares: bool) -> None:
        self.path, self._submission, self._options, self._shares = path, submission.path, options, shares
        self._ids = list(answers_in(submission, []))
        require_same_ids(self._ids, self._ids, path, submission.path, True)

    def read(self, task: str, names: Sequence[str] = (), column: str | None = None) -> tuple[Target, Truth]:
        """The labels of the submission's ids, in their order. `names` and `column` say where to look first."""
        options = self._options
        files = {id: re.sub(r"#\d+$", "", id) for id in self._ids}  # the frames of a file share its label
        # Where tables of text repeat their ids, a record's id begins with the name of its table.
        prefix = re.compile(rf"^(.*/)?{re.escape(posixpath.basename(self.path))}:")
        files = {id: prefix.sub("", file) for id, file in files.items()}
        inputs, root = Names.of(sorted({*files, *files.values()})), storage.parent(self.path)
        finders = [Finder(inputs), FileFinder(inputs, root), FolderFinder(inputs, root)]
        hints = Hints(task, tuple(names), label_column=column)
        named = ConvertOptions(
            labels=self.path,
            label_column=options.label_column,
            id_column=options.id_column,
            table_encoding=options.table_encoding,
            hints=hints,
        )
        table = LabelTable(named, self._submission, inputs, finders)
        read = table.read(range(len(table.rows)), shares=self._shares)
        named_by = {key: [inputs[at] for at in own] for key, own in table.inputs().items()}
        label_of = {input: label for key, label in read.labels.items() for input in named_by[key]}
        labels = {id: label_of.get(id, label_of.get(file)) for id, file in files.items()}
        # A row without a label is one more thing that a partial score may leave out.
        listed = {input for inputs in named_by.values() for input in inputs} if options.partial else label_of.keys()
        wanted = [
            *(id for id, file in files.items() if id in listed or file in listed),
            *(key for key in read.labels if not named_by[key]),
        ]
        require_same_ids(dict.fromkeys(wanted), labels, self.path, self._submission, options.partial)
        if all(label is None for label in labels.values()):
            raise ScanshardError(f"{self.path} has no label for any id of {self._submission}. Check --label-column.")
        return read.target, read.target.stacked(list(labels.values()))
