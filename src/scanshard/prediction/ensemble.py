"""The model or models whose predictions are averaged."""

import os
import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import pyarrow as pa

from scanshard.feeding.likeness import Saw, saw_in
from scanshard.fields.schema import Schema
from scanshard.prediction.package import GRAPH, is_package, read_package, require_files
from scanshard.shards.upgrade import examples_of_model, schema_of_model
from scanshard.support import storage
from scanshard.support.config.options import UnitName
from scanshard.support.errors import ScanshardError
from scanshard.support.messages import log
from scanshard.support.storage.previous import PREVIOUS
from scanshard.tasks import task_for
from scanshard.tasks.base import Task
from scanshard.training.card import (
    CARD,
    EXAMS,
    POOLING,
    Embed,
    ExamCard,
    ModelCard,
    PoolingCard,
    is_intact,
    read_card,
    read_exam_card,
    read_pooling_card,
    require_intact,
    short_name,
)
from scanshard.training.folders import Folders
from scanshard.training.heads import AttentionHead, ExamHead, Head
from scanshard.training.seen import Seen


@dataclass(frozen=True)
class Member:
    """A trained model: its folder, its card, and the card of its second stage if it has one."""

    folder: str
    card: ModelCard
    exams: ExamCard | None = None
    pooling: PoolingCard | None = None
    packaged: dict[str, int] | None = None  # in a package: the checksum of each of its files

    @cached_property
    def schema(self) -> Schema:
        return self.card.record_schema or schema_of_model(self.card.model_dump())

    @property
    def task(self) -> Task:
        statistics = self.card.statistics or {"shares": self.card.class_shares}
        return task_for(self.schema.target, statistics).trained_with(self.card.options)

    @property
    def unit_task(self) -> Task:
        """With pooling, it has the statistics of the training units' labels."""
        return replace(self.task, statistics=self.pooling.statistics) if self.pooling else self.task

    @property
    def stage(self) -> str:
        """The folder of its second stage, inside its own. It is empty if there is none."""
        return POOLING if self.pooling else EXAMS if self.exams else ""

    @property
    def embed(self) -> Embed:
        """The embedding that its second stage reads."""
        return "whole" if self.pooling else "exam" if self.exams else None

    @property
    def head(self) -> Head:
        return ExamHead(self.exams.length) if self.exams and not self.pooling else AttentionHead()

    @property
    def embedding_width(self) -> int:
        """How many numbers of each record its second stage reads."""
        return self.pooling.width if self.pooling else self.exams.features if self.exams else 0

    @property
    def saw(self) -> Saw:
        """An earlier release's card gives what it can."""
        if self.card.saw is not None:
            return self.card.saw
        rows = pa.Table.from_pylist(examples_of_model(self.card.model_dump()))
        return saw_in(self.card.preprocessing, self.schema, rows)

    @cached_property
    def seen(self) -> Seen | None:
        return Seen.read(self.folder, self.card.seen_crc32c)

    def require_intact(self) -> None:
        if self.packaged:
            require_files(self.folder, self.packaged)
        else:
            require_intact(self.folder, self.card.network_crc32c)
        _ = self.seen  # stops now if that file is lost, and not after the long part

    def was_trained_from(self, fingerprints: Collection[str]) -> bool:
        """Whether a dataset that has these fingerprints is the one that the model's splits were taken from."""
        return self.card.dataset_fingerprint in fingerprints or self.card.training_fingerprint in fingerprints


def open_ensemble(model_dir: storage.AnyPath | Sequence[storage.AnyPath]) -> list[Member]:
    """Opens one model's folder, a folder of `fold0`, `fold1`..., a package, or several, listed or joined by commas."""
    names = [model_dir] if isinstance(model_dir, str | os.PathLike | ModelCard) else list(model_dir)
    if any(isinstance(name, ModelCard) for name in names):
        raise ScanshardError("This is what `train` returned. Name the folder that it wrote the model to.")
    members = [member for name in names for folder in _folders(os.fspath(name)) for member in _members(folder)]
    if not members:
        raise ScanshardError("No model was given. Name a folder that `scanshard train` wrote.")
    first = members[0]
    for other in members[1:]:
        if other.schema.target != first.schema.target:
            raise ScanshardError(
                f"{first.folder} and {other.folder} predict different classes, so they cannot be averaged. "
                "Leave one out."
            )
        if bool(other.packaged) != bool(first.packaged):
            raise ScanshardError(f"Only one of {first.folder} and {other.folder} is packaged. Package them all.")
    are_folds = len(names) == 1 and "," not in os.fspath(names[0]) and not first.packaged
    if are_folds and len({each.card.training_fingerprint for each in members} - {None}) > 1:
        raise ScanshardError(
            f"The folds in {names[0]} were trained on different data. Train those again that an earlier run left, "
            "or name the ones to average, joined by commas."
        )
    return members


def name_of(members: Sequence[Member]) -> str:
    return short_name([card for each in members for card in (each.card, each.pooling, each.exams)])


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


def _members(folder: str) -> list[Member]:
    if is_package(folder):
        return [_packaged(storage.join(folder, name), own) for name, own in read_package(folder).models.items()]
    if storage.exists(storage.join(folder, GRAPH)) and not is_intact(folder):
        raise ScanshardError(f"{folder} is a part of a package. Name the folder above it.")
    return [_member(folder)]


def _packaged(folder: str, checksums: dict[str, int]) -> Member:
    require_files(folder, {name: own for name, own in checksums.items() if name.endswith(CARD)})
    card = read_card(folder)
    return Member(folder, card, read_exam_card(folder, card), read_pooling_card(folder, card), checksums)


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
    parts = list(map(storage.absolute, name.split(",")))
    if len(parts) > 1 and all(storage.exists(storage.join(part, CARD)) or is_package(part) for part in parts):
        return parts
    if is_package(folder := storage.absolute(name)):
        return [folder]
    if storage.exists(storage.join(folder, CARD)):
        if any(storage.exists(storage.join(folder, fold, CARD)) for fold in ("fold0", "fold1")):
            log.info("%s holds one model, which is used, and folds. To use those, join them by commas.", folder)
        return [folder]
    paths = {file.path for file in storage.list_files(folder)}
    folds = folds_among(paths)
    retired = {fold for fold in folds if f"{fold}/{CARD}" not in paths and f"{fold}/{PREVIOUS}/{CARD}" in paths}
    return [storage.join(folder, fold) for fold in sorted(folds - retired)] or [folder]
