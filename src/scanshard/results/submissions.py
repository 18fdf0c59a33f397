"""Reads a submission's table, and checks that it covers the truth."""

from collections.abc import Collection, Sequence

from scanshard.fields.cells import number_in
from scanshard.formats.tables import Table, clean, read_table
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
