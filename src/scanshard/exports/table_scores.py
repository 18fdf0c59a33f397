"""Scores a table of answers against a table of labels, which is read just as `convert` reads it."""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from scanshard import storage
from scanshard.config.options import ConvertOptions, Hints, ScoreOptions
from scanshard.exports.submissions import (
    ANSWER_COLUMNS,
    ID_COLUMNS,
    answers_in,
    numbers_in,
    open_submission,
    require_same_ids,
)
from scanshard.fields.base import Target, Truth
from scanshard.fields.cells import number_in
from scanshard.fields.classes import BINARY_CLASSES
from scanshard.sources.labelling.finders import ExactFinder, FileFinder, Finder, FolderFinder
from scanshard.sources.labelling.table import LabelTable
from scanshard.support.errors import ScanshardError, some_of
from scanshard.tables import Table, read_table
from scanshard.tasks import task_for
from scanshard.tasks.base import Outputs, RecordTask
from scanshard.tasks.evaluation import nested
from scanshard.tasks.metrics import choice_metrics


class _Truth:
    """The truth's table, joined to a submission's ids."""

    def __init__(self, path: str, submission: Table, options: ScoreOptions, shares: bool) -> None:
        self.path, self._submission, self._options, self._shares = path, submission.path, options, shares
        self._ids = list(answers_in(submission, []))
        require_same_ids(self._ids, self._ids, path, submission.path, True)

    def read(self, task: str, names: Sequence[str] = (), column: str | None = None) -> tuple[Target, Truth]:
        """The labels of the submission's ids, in their order. `names` and `column` say where to look first."""
        options = self._options
        files = {id: re.sub(r"#\d+$", "", id) for id in self._ids}  # the frames of a file share its label
        inputs, root = {*files, *files.values()}, storage.parent(self.path)
        finders: list[Finder] = [
            ExactFinder(files),
            FileFinder(set(files.values()), root),
            FolderFinder(set(files.values()), root),
        ]
        hints = Hints(task, tuple(names), label_column=column)
        named = ConvertOptions(
            labels=self.path, label_column=options.label_column, id_column=options.id_column, hints=hints
        )
        table = LabelTable(named, self._submission, inputs, finders)
        read, named_by = table.read(range(len(table.rows)), shares=self._shares), table.inputs(inputs)
        label_of = {input: label for key, label in read.labels.items() for input in named_by[key]}
        labels = {id: label_of.get(id, label_of.get(file)) for id, file in files.items()}
        wanted = [*(id for id in labels if labels[id] is not None), *(key for key in read.labels if not named_by[key])]
        require_same_ids(dict.fromkeys(wanted), labels, self.path, self._submission, options.partial)
        return read.target, read.target.stacked(list(labels.values()))


def score_table(
    truth: str, submission: str, options: ScoreOptions, *, probabilities: bool, shares: bool
) -> dict[str, Any]:
    """With `probabilities`, even an answer of 0 or 1 about two classes is taken as one."""
    table = open_submission(submission)
    true, answer_at = _Truth(truth, table, options, shares), table.find(*ANSWER_COLUMNS)
    columns = [at for at, name in enumerate(table.columns) if name and at != table.require(*ID_COLUMNS)]
    in_truth = read_table(truth, (*ID_COLUMNS, *table.columns))
    has_several = len(columns) > 1 and all(in_truth.find(table.columns[at]) is not None for at in columns)
    if options.task == "class" or (options.task is None and answer_at is not None and not has_several):
        answer_at = table.require(*ANSWER_COLUMNS)
        numbers = [number_in(answer) for (answer,) in answers_in(table, [answer_at]).values()]
        has_fractions = None not in numbers and any(number % 1 for number in numbers if number)
        is_likelihood = None not in numbers and all(0 <= number <= 1 for number in numbers if number)
        if options.task or is_likelihood or not has_fractions:
            column = next((name for name in ANSWER_COLUMNS if in_truth.find(name) is not None), None)
            target, labels = true.read("class", column=column)
            given_at = table.find("probability") if len(target.names) == 2 else None
            if len(target.names) == 2 and (
                given_at or has_fractions or (probabilities and (is_likelihood or target.names == BINARY_CLASSES))
            ):
                return _measured(target, labels, _outputs(table, [given_at or answer_at], probabilities=True), options)
            if not has_fractions:
                return _choices(target, labels, answers_in(table, [answer_at]), options)
            raise ScanshardError(
                f"{submission} answers with fractions, and {truth} has {target.describe()}. "
                "Answer with classes, or add --task regression."
            )
    return _vectors(true, table, columns, options)


def _vectors(true: _Truth, table: Table, columns: Sequence[int], options: ScoreOptions) -> dict[str, Any]:
    """The submission has a column for each label or number. Probabilities of what is 0 or 1 are multi-label."""
    names, outputs = (
        [table.columns[at] for at in columns],
        _outputs(table, columns, probabilities=options.task == "multilabel"),
    )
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
        if missing := _unmatched(own, target.names):
            raise ScanshardError(
                f"{true.path} has no truth for {some_of(missing)}. Name its columns with --label-column."
            )
        truth = own.renamed(truth, target.names)
    return _measured(own, truth, outputs, options)


def _unmatched(own: Target, names: Collection[str]) -> list[str]:
    found = {own.position_of(name) for name in names}
    return [name for at, name in enumerate(own.names) if at not in found]


def _outputs(table: Table, columns: Sequence[int], *, probabilities: bool) -> Outputs:
    return np.array(list(numbers_in(table, columns, probabilities=probabilities).values()))


def _measured(target: Target, truth: Truth, outputs: Outputs, options: ScoreOptions) -> dict[str, Any]:
    task = task_for(target)
    assert isinstance(task, RecordTask)
    measure = task.measure(truth, outputs, task.decide([], options.threshold, None))
    return nested(measure.of(np.ones(len(truth)))) | {"records": len(truth), **measure.details}


def _choices(target: Target, truth: Truth, answers: Mapping[str, list[str]], options: ScoreOptions) -> dict[str, Any]:
    if options.threshold:
        raise ScanshardError("--threshold needs probabilities, and the submission answers with classes. Leave it out.")
    given, are_numbers = (
        [answer for (answer,) in answers.values()],
        all(number_in(name) is not None for name in target.names),
    )
    if not are_numbers and all(map(str.isdecimal, given)) and not any(map(str.isdecimal, target.names)):
        chosen = list(map(int, given))  # `predict` answers with indices where the classes have names
    else:
        position = {name: at for at, name in enumerate(target.names)}
        spelled = [f"{number:g}" if are_numbers and (number := number_in(each)) is not None else each for each in given]
        chosen = [position.setdefault(each, len(position)) for each in spelled]
    both = np.unique([truth, chosen], return_inverse=True)[1].reshape(2, -1)
    return choice_metrics(both[0], both[1], np.ones(len(truth))) | {"records": len(truth)}
