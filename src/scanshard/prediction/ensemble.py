"""The model or models whose predictions are averaged."""

import os
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from scanshard.fields.schema import Schema
from scanshard.support import storage
from scanshard.support.config.options import UnitName
from scanshard.support.errors import ScanshardError
from scanshard.support.messages import log
from scanshard.tasks.base import Task
from scanshard.training.card import (
    CARD,
    PREVIOUS,
    ModelCard,
    is_intact,
    read_card,
    schema_of,
    task_of,
    was_trained_from,
)
from scanshard.training.folders import Folders
from scanshard.training.seen import COLUMNS, GROUP_COLUMNS, RECORD_COLUMNS, Seen, among
from scanshard.training.stage_cards import ExamCard, PoolingCard, read_exam_card, read_pooling_card

_STRAY_COPIES = 0.02  # a share of the records too small to have moved a threshold


@dataclass(frozen=True)
class Member:
    """A trained model: its folder, its card, and the card of its second stage if it has one."""

    folder: str
    card: ModelCard
    exams: ExamCard | None = None
    pooling: PoolingCard | None = None

    @cached_property
    def schema(self) -> Schema:
        return schema_of(self.card)

    @property
    def task(self) -> Task:
        return task_of(self.card)

    @property
    def embedding_width(self) -> int:
        """How many numbers of each record its second stage reads."""
        return self.pooling.width if self.pooling else self.exams.features if self.exams else 0

    @cached_property
    def seen(self) -> Seen | None:
        return Seen.read(self.folder, self.card.seen_crc32c)


def open_ensemble(model_dir: storage.AnyPath | Sequence[storage.AnyPath]) -> list[Member]:
    """Opens one model's folder, a folder of `fold0`, `fold1`..., or several in a list or joined by commas."""
    names = [model_dir] if isinstance(model_dir, str | os.PathLike | ModelCard) else list(model_dir)
    if any(isinstance(name, ModelCard) for name in names):
        raise ScanshardError("This is what `train` returned. Name the folder that it wrote the model to.")
    members = [_member(folder) for name in names for folder in _folders(os.fspath(name))]
    if not members:
        raise ScanshardError("No model was given. Name a folder that `scanshard train` wrote.")
    first = members[0]
    for other in members[1:]:
        if other.schema.target != first.schema.target:
            raise ScanshardError(
                f"{first.folder} and {other.folder} predict different classes, so they cannot be averaged. "
                "Leave one out."
            )
    are_folds = len(names) == 1 and "," not in os.fspath(names[0])
    if are_folds and len({each.card.training_fingerprint for each in members} - {None}) > 1:
        log.warning("The folds in %s were trained on different data. Remove any that an earlier run left.", names[0])
    return members


def pooled_unit(members: Sequence[Member]) -> UnitName | None:
    """The unit that all the models were trained `--by`, if they were."""
    units = {member.pooling.unit if member.pooling else None: member.folder for member in members}
    for member in members:
        # A run that was stopped between its two stages must not pass for a model that averages.
        if (unit := member.card.options.get("by")) and not (member.pooling or member.exams):
            raise ScanshardError(
                f"{member.folder} was to pool by {unit}, and that part is missing or unfinished. "
                "Run the same `scanshard train` again."
            )
    if len(units) > 1:
        raise ScanshardError(
            f"{' and '.join(units.values())} were not trained --by the same unit, so they cannot be averaged. "
            "Leave one out."
        )
    return next(iter(units))


def folds_among(paths: Iterable[str]) -> set[str]:
    """The names of the folds' folders in a listing of a model's folder."""
    return {match[1] for path in paths if (match := re.match(r"(fold\d+)/", path))}


def retire_other_models(folder: str, current: Collection[str]) -> None:
    """Moves aside the models in a folder that are not `current`, such as those left when `folds` changes."""
    folds = folds_among(file.path for file in storage.list_files(folder))
    for stale in sorted({folder, *(storage.join(folder, fold) for fold in folds)} - set(current)):
        Folders.of(stale).retire_model()


def _member(folder: str) -> Member:
    card, previous = read_card(folder), storage.join(folder, PREVIOUS)
    is_being_replaced = storage.exists(storage.join(previous, CARD)) and read_card(previous) == card
    if is_being_replaced and not is_intact(folder):
        log.warning(
            "A run was stopped while it replaced the model in %s, so the one before is used. Run it again.", folder
        )
        folder = previous
    return Member(folder, card, read_exam_card(folder, card), read_pooling_card(folder, card))


def _folders(name: str) -> list[str]:
    parts = name.split(",")
    if len(parts) > 1 and all(storage.exists(storage.join(storage.absolute(part), CARD)) for part in parts):
        return list(map(storage.absolute, parts))
    folder = storage.absolute(name)
    if storage.exists(storage.join(folder, CARD)):
        if any(storage.exists(storage.join(folder, fold, CARD)) for fold in ("fold0", "fold1")):
            log.warning("%s holds one model, which is used, and folds. To use those, join them by commas.", folder)
        return [folder]
    paths = {file.path for file in storage.list_files(folder)}
    folds = folds_among(paths)
    retired = {fold for fold in folds if f"{fold}/{CARD}" not in paths and f"{fold}/{PREVIOUS}/{CARD}" in paths}
    return [storage.join(folder, fold) for fold in sorted(folds - retired)] or [folder]


class Exposure(IntEnum):
    """How well a model knows a record from its training. Those with the lowest exposure vote on it."""

    NONE = 0
    GROUP = 1  # it trained on the same patient, study or group
    RECORD = 2  # it trained on the same image or text
    SPLIT = 3  # it trained on this very split of this very dataset


def candidates(members: Sequence[Member], fingerprints: Collection[str], split: str) -> list[int]:
    """The positions of the models that may get a vote on some record of a split."""
    everyone = list(range(len(members)))
    return [at for at in everyone if not _trained_on(members[at], fingerprints, split)] or everyone


def exposures(
    members: Sequence[Member], fingerprints: Collection[str], rows: Mapping[str, Sequence[Any]]
) -> NDArray[np.int64]:
    """A row for each model, and a column for each record. `rows` need a `split`."""
    found = np.zeros((len(members), len(rows["split"])), np.int64)
    for own, member in zip(found, members, strict=True):
        if member.seen:
            own[among(member.seen.trained, rows, GROUP_COLUMNS)] = Exposure.GROUP
            own[among(member.seen.trained, rows, RECORD_COLUMNS)] = Exposure.RECORD
        own[[_trained_on(member, fingerprints, split) for split in rows["split"]]] = Exposure.SPLIT
    return found


def voters(
    members: Sequence[Member], fingerprints: Collection[str], rows: Mapping[str, Sequence[Any]], cases: Iterable[Any]
) -> NDArray[np.bool_]:
    """Whether each model votes on each case, given as some of the rows. Prefer models that were not trained on it."""
    of_rows = exposures(members, fingerprints, rows)
    known = np.stack([of_rows[:, own].max(axis=1) for own in cases], axis=1)
    return np.asarray(known == known.min(axis=0))


def were_validated_on(
    members: Sequence[Member], fingerprints: Collection[str], rows: Mapping[str, Sequence[Any]]
) -> bool:
    """Whether these records helped to choose a model's thresholds or its best epoch."""
    return any(
        (was_trained_from(member.card, fingerprints) and member.card.validated_on in set(rows["split"]))
        or (member.seen is not None and among(member.seen.validated, rows, RECORD_COLUMNS).mean() > _STRAY_COPIES)
        for member in members
    )


def telling_columns(rows: pa.Table) -> Mapping[str, Sequence[Any]]:
    """Returns the columns by which a model can recognise the records that it was trained on."""
    return rows.select([name for name in ("split", *COLUMNS) if name in rows.column_names]).to_pydict()


def _trained_on(member: Member, fingerprints: Collection[str], split: str) -> bool:
    return was_trained_from(member.card, fingerprints) and split in member.card.trained_on
