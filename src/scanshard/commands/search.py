"""The two halves of a search: training each trial, and choosing among them on validation."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import Any

from scanshard.commands.train import train
from scanshard.formats.tables import write_table
from scanshard.prediction.ensemble import Member, open_ensemble, retire_other_models
from scanshard.results.reports.page import Page, Section, settings
from scanshard.results.scores import is_error
from scanshard.support import masking, storage
from scanshard.support.errors import ScanshardError, Stopped, StorageError
from scanshard.support.messages import counted, log
from scanshard.support.storage.previous import PREVIOUS, make_room, move_files
from scanshard.training.folders import Folders

FAILURE = "failure.txt"  # in the folder of a model that could not be trained
TABLE, REPORT = "search.csv", "search.html"


def run_trial(dataset: str, folder: str, **options: Any) -> None:
    """Trains one model. Values that cannot be trained, such as a rate that diverges, do not end the search."""
    note = storage.join(storage.absolute(folder), FAILURE)
    storage.delete([note])
    options["trial"] = True
    try:
        train(dataset, folder, **options)
    except (Stopped, StorageError):
        raise
    except ScanshardError as error:
        log.info("This trial is left out. %s", error)
        storage.write_text(note, masking.current().in_message(str(error)))


@dataclass(frozen=True)
class _Trial:
    number: int
    values: Mapping[str, Any]
    folder: str
    members: list[Member]  # one for each fold
    failure: str

    def scores(self, of_units: bool) -> dict[str, list[float]]:
        """Each fold's value of each metric that all of them have, in the task's order and with the loss last."""
        each = [((of_units and (own.pooling or own.exams)) or own.card).metrics for own in self.members]
        names = [name for name in each[0] if name.startswith("val_") and all(name in own for own in each)]
        return {name[4:]: [own[name] for own in each] for name in sorted(names, key="val_loss".__eq__)}

    @property
    def unit(self) -> str | None:
        """What its second stage answers for, if it has one."""
        first = self.members[0]
        return first.pooling.unit if first.pooling else "exam" if first.exams else None


def choose(trials: Sequence[Mapping[str, Any]], folds: Sequence[str], output: str) -> str:
    """Copies the best trial's models to `model/`, and writes the table and the report. Returns that folder.

    A trial has its `folder` in the output and its `values`. `folds` are the folders inside each, if it has several.
    """
    found = [_open(number, own, folds, output) for number, own in enumerate(trials)]
    if not (trained := [each for each in found if not each.failure]):
        raise ScanshardError(f"No trial could be trained. The first says: {found[0].failure}")
    units = {each.unit for each in trained}
    scores = {each.number: each.scores(len(units) == 1) for each in trained}
    names = [name for name in scores[trained[0].number] if all(name in own for own in scores.values())]
    if not names:
        raise ScanshardError("The trials have no validation scores to be chosen by. Convert with `validation: 0.2`.")

    def rank(trial: _Trial) -> list[float]:
        """The loss settles a tie."""
        return [fmean(scores[trial.number][name]) * (1 if is_error(name) else -1) for name in (names[0], names[-1])]

    ranked, folder = sorted(trained, key=rank), storage.join(output, "model")
    places = [storage.join(folder, fold) for fold in folds] or [folder]
    for member, place in zip(ranked[0].members, places, strict=True):
        Folders.of(place).take_model(member.folder)
    retire_other_models(folder, places)
    unit = (len(units) == 1 and units.pop()) or "record"
    _write([*ranked, *(each for each in found if each.failure)], scores, names, unit, output)
    return folder


def retire_search(output: str) -> None:
    """Moves an earlier search's table and report aside, once `model/` is no longer its winner."""
    names, previous = [REPORT, TABLE], storage.join(output, "trials", PREVIOUS)
    if storage.holds_anything(storage.join(output, "trials")) and storage.exists(storage.join(output, TABLE)):
        make_room(previous, names)
        move_files([name for name in names if storage.exists(storage.join(output, name))], output, previous)


def _open(number: int, trial: Mapping[str, Any], folds: Sequence[str], output: str) -> _Trial:
    folder = storage.join(output, trial["folder"])
    places = [storage.join(folder, fold) for fold in folds] or [folder]
    notes = filter(storage.exists, (storage.join(place, FAILURE) for place in places))
    failure = next((storage.read_bytes(note).decode() for note in notes), "")
    return _Trial(number, dict(trial["values"]), trial["folder"], [] if failure else open_ensemble(places), failure)


def _write(
    ranked: Sequence[_Trial], scores: Mapping[int, Mapping[str, list[float]]], names: Sequence[str], unit: str, out: str
) -> None:
    best, folds = ranked[0], len(ranked[0].members)
    spread = [f"val_{names[0]}_sd"] if folds > 1 else []
    header = ["trial", *best.values, *(f"val_{name}" for name in names), *spread, "chosen", "folder", "failure"]
    rows = []
    for trial in ranked:
        numbers = [""] * (len(names) + len(spread))
        if own := scores.get(trial.number):
            means = [fmean(own[name]) for name in names]
            numbers = [f"{value:.6g}" for value in (*means, *(stdev(own[names[0]]) for _ in spread))]
        rows.append([trial.number, *trial.values.values(), *numbers, int(trial is best), trial.folder, trial.failure])
    write_table(storage.join(out, TABLE), header, rows)
    failed = sum(bool(trial.failure) for trial in ranked)
    summary = (
        f"Trial {best.number} ({settings(best.values)}) is the best of "
        f"{len(ranked)}, with a validation {names[0]} of {fmean(scores[best.number][names[0]]):.4f} by {unit}"
        + (f", as the mean of {folds} folds." if folds > 1 else ".")
        + (f" {counted(failed, 'trial')} could not be trained." if failed else "")
    )
    note = (
        "The best of several scores is too high, so do not report it. predictions/report.html scores the winner on "
        "records that had no part in the choice: the test split, or else the other half of validation."
    )
    page = Page(f"A search of {counted(len(ranked), 'trial')}", summary, [Section("Trials", note, [header, *rows])])
    page.write(storage.join(out, REPORT))
    log.info("%s All are in %s.", summary, storage.join(out, REPORT))
