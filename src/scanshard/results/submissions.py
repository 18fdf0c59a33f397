"""Scores a submission's table of answers. Its truth is read from a table of labels, just as `convert` reads one."""

import posixpath
import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from scanshard.cases.finders import FileFinder, Finder, FolderFinder
from scanshard.cases.label_table import LabelTable
from scanshard.fields.base import Target, Truth
from scanshard.fields.cells import number_in
from scanshard.fields.classes import BINARY_CLASSES, Class
from scanshard.formats.tables import Table, clean, read_table, unguarded
from scanshard.results.about import About, about
from scanshard.results.files import LABEL_PREFIX, PROBABILITIES, STUDY_COLUMN, TRAILING
from scanshard.support import storage
from scanshard.support.columns import Names
from scanshard.support.config.options import ConvertOptions, Hints, ScoreOptions
from scanshard.support.errors import ScanshardError, some_of
from scanshard.support.messages import log
from scanshard.tasks import task_for
from scanshard.tasks.base import Outputs
from scanshard.tasks.evaluation import nested
from scanshard.tasks.metrics import choice_metrics

ID_COLUMNS = ("id", "file", "path")
ANSWER_COLUMNS = ("label", "toxic", "class", "target")


def open_submission(path: str) -> Table:
    """Takes off the guards and the last columns that `predict` adds to its answers."""
    table = read_table(path, (*ID_COLUMNS, *ANSWER_COLUMNS))
    columns = list(map(unguarded, table.columns))
    for own in (TRAILING, [*TRAILING, STUDY_COLUMN]):
        if columns[-len(own) :] == own:
            columns[-len(own) :] = [""] * len(own)
    return Table(path, columns, table.rows)


def _names_of(table: Table, columns: Iterable[int]) -> list[str]:
    return [table.columns[at].removeprefix(LABEL_PREFIX) for at in columns]


def answers_in(table: Table, columns: Sequence[int]) -> dict[str, list[str]]:
    """Each id's cells in the columns."""
    id_at = table.require(*ID_COLUMNS)
    answers: dict[str, list[str]] = {}
    for line, cells in table.rows():
        id, *answer = (unguarded(clean(cells[at])) for at in (id_at, *columns))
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
    wanted, given = dict.fromkeys(wanted), dict.fromkeys(given)  # searching a list for each would take minutes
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
        self.about = about(submission.path)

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
            blanks=options.blanks,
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
        require_same_ids(wanted, labels, self.path, self._submission, options.partial)
        unseen = self.about.unseen([id for id, label in labels.items() if label is not None], self._submission)
        labels = {id: label if id in unseen else None for id, label in labels.items()}
        if all(label is None for label in labels.values()):
            raise ScanshardError(f"{self.path} has no label for any id of {self._submission}. Check --label-column.")
        return read.target, read.target.stacked(list(labels.values()))


def score_table(
    truth: str, submission: str, options: ScoreOptions, *, probabilities: bool, shares: bool
) -> dict[str, Any]:
    """Returns a table's metrics. With `probabilities`, answers of 0 or 1 about two classes count as probabilities."""
    table = open_submission(submission)
    true = TruthTable(truth, table, options, shares)
    in_truth = read_table(truth, (*ID_COLUMNS, *table.columns), options.table_encoding)
    columns = [at for at, name in enumerate(table.columns) if name and at != table.require(*ID_COLUMNS)]
    if not columns:
        raise ScanshardError(f"{submission} has only ids. Add a column of answers, such as 'label'.")
    has_several = len(columns) > 1 and all(in_truth.find(name) is not None for name in _names_of(table, columns))
    if options.task == "class" or (options.task is None and not has_several and _answers_classes(table)):
        column = next((name for name in ANSWER_COLUMNS if in_truth.find(name) is not None), None)
        return _classes(true, table, column, options, probabilities)
    return _vectors(true, table, columns, options)


def _answers(table: Table) -> list[str]:
    return [answer for (answer,) in answers_in(table, [table.require(*ANSWER_COLUMNS)]).values()]


def _answers_classes(table: Table) -> bool:
    """Whether the table has a usual answer column, and that holds classes or probabilities, not measurements."""
    if table.find(*ANSWER_COLUMNS) is None:
        return False
    numbers = [number for answer in _answers(table) if (number := number_in(answer)) is not None]
    return all(number.is_integer() for number in numbers) or all(0 <= number <= 1 for number in numbers)


def _classes(
    true: TruthTable, table: Table, column: str | None, options: ScoreOptions, probabilities: bool
) -> dict[str, Any]:
    target, truth = true.read("class", column=column)
    if names := _classes_of_model(table):
        own, was_known = Class(names=names), target.is_known(truth)
        given, truth = truth, own.renamed(truth, target.names)
        if strange := sorted({target.names[each] for each in given[was_known & ~own.is_known(truth)]}):
            raise ScanshardError(
                f"{true.path} has the class {some_of(strange)}, and {table.path} is from a model of {some_of(names)}. "
                "Use the model's names."
            )
        if _names_of(table, range(2, len(table.columns))) == names:
            columns = range(3 if len(names) == 2 else 2, len(table.columns))
            return _measured(true.about, own, truth, _outputs(table, columns, True), options)
        target = own

    answers, given_at = _answers(table), table.find("probability")
    numbers = [number_in(answer) for answer in answers]
    has_fractions = any(number % 1 for number in numbers if number)
    are_flags = set(numbers) <= {0, 1} or target.names == BINARY_CLASSES
    if len(target.names) == 2 and (given_at or has_fractions or (probabilities and are_flags)):
        return _measured(
            true.about, target, truth, _outputs(table, [given_at or table.require(*ANSWER_COLUMNS)], True), options
        )
    if has_fractions or options.threshold:
        raise ScanshardError(
            f"{table.path} needs probabilities of two classes for fractions or --threshold, and {true.path} has "
            f"{target.describe()}. Answer with classes, or add --task regression."
        )
    chosen, known = _chosen(target, answers, table.path, are_indices=given_at is not None), target.is_known(truth)
    return choice_metrics(truth[known], np.array(chosen)[known], np.ones(known.sum())) | {"records": int(known.sum())}


def _classes_of_model(table: Table) -> list[str]:
    """A submission has only indices, and the file that `predict` wrote beside it says which class each one is."""
    path = storage.join(storage.parent(table.path), PROBABILITIES)
    beside = table if table.columns[:2] == ["id", "class"] else open_submission(path) if storage.exists(path) else None
    if not beside or beside.columns[:2] != ["id", "class"]:
        return []
    is_its_own = answers_in(beside, []).keys() >= answers_in(table, []).keys()
    return _names_of(beside, range(2, len(beside.columns))) if is_its_own and len(beside.columns) > 3 else []


def _chosen(target: Target, answers: Sequence[str], path: str, are_indices: bool) -> list[int]:
    are_numbers = all(number_in(name) is not None for name in target.names)
    has_names = not are_numbers and not any(map(str.isdecimal, target.names))
    if all(map(str.isdecimal, answers)) and (are_indices or has_names):
        if max(map(int, answers)) >= len(target.names):
            raise ScanshardError(
                f"{path} answers with indices, and the truth has too few classes to say what they stand for. "
                f"Score the {PROBABILITIES} that `predict` wrote, or answer with names."
            )
        return list(map(int, answers))
    position = {name: at for at, name in enumerate(target.names)}
    spelled = [f"{number:g}" if are_numbers and (number := number_in(each)) is not None else each for each in answers]
    return [position.setdefault(each, len(position)) for each in spelled]


def _vectors(true: TruthTable, table: Table, columns: Sequence[int], options: ScoreOptions) -> dict[str, Any]:
    """The submission has a column for each label or number. Probabilities of what is 0 or 1 are multi-label."""
    names, outputs = _names_of(table, columns), _outputs(table, columns, options.task == "multilabel")
    might_be_labels = options.task is None and ((outputs >= 0) & (outputs <= 1)).all()
    try:
        target, truth = true.read("multilabel" if might_be_labels else options.task or "regression", names)
    except ScanshardError as first:
        if not might_be_labels:
            raise
        try:
            target, truth = true.read("regression", names)
        except ScanshardError:
            raise first from None
    own = target.model_copy(update={"names": names})
    if len(names) > 1 or len(target.names) > 1:
        if missing := own.lacking_in(target.names):
            if missing == names:
                raise ScanshardError(f"{true.path} has no truth for {some_of(names)}. Use those names in the table.")
            log.warning("%s has no truth for %s, so that is left out of the metrics.", true.path, some_of(missing))
        truth = own.renamed(truth, target.names)
    return _measured(true.about, own, truth, outputs, options)


def _outputs(table: Table, columns: Sequence[int], probabilities: bool) -> Outputs:
    return np.array(list(numbers_in(table, columns, probabilities=probabilities).values()))


def _measured(made: About, target: Target, truth: Truth, outputs: Outputs, options: ScoreOptions) -> dict[str, Any]:
    task, known = task_for(target).of_records("A table holds no masks."), target.is_known(truth)
    decision = task.decide([], options.threshold, options.positive)
    if (own := made.decision) and made.names == target.names and not options.threshold:
        is_turned = options.positive and own.positive != decision.positive
        thresholds = [1 - each for each in own.thresholds] if is_turned else own.thresholds
        decision = replace(decision, thresholds=thresholds, source=own.source) if options.positive else own
    measure = task.measure(truth[known], outputs[known], decision)
    return nested(measure.of(np.ones(known.sum()))) | {"records": int(known.sum()), **measure.details}
