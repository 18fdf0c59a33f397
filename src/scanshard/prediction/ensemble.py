"""The model or models whose predictions are averaged."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass

from scanshard import storage
from scanshard.support.errors import ScanshardError
from scanshard.training.card import CARD, ModelCard, read_card
from scanshard.training.exam_card import ExamCard, read_exam_card


@dataclass(frozen=True)
class Member:
    """A trained model: its folder, its card, and the card of its second stage if it has one."""

    folder: str
    card: ModelCard
    exams: ExamCard | None = None


def open_ensemble(model_dir: storage.AnyPath | Sequence[storage.AnyPath]) -> list[Member]:
    """Opens one model's folder, a folder of `fold0`, `fold1`..., or several in a list or joined by commas."""
    names = [model_dir] if isinstance(model_dir, str | os.PathLike) else model_dir
    members = [_member(folder) for name in names for folder in _folders(os.fspath(name))]
    if not members:
        raise ScanshardError("No model was given. Name a folder that `scanshard train` wrote.")
    first = members[0]
    for other in members[1:]:
        if (other.card.task, other.card.classes) != (first.card.task, first.card.classes):
            raise ScanshardError(
                f"{first.folder} and {other.folder} predict different classes, so they cannot be averaged. "
                "Leave one out."
            )
    return members


def _member(folder: str) -> Member:
    card = read_card(folder)
    return Member(folder, card, read_exam_card(folder, card))


def _folders(name: str) -> list[str]:
    parts = name.split(",")
    if len(parts) > 1 and all(storage.exists(storage.join(storage.absolute(part), CARD)) for part in parts):
        return list(map(storage.absolute, parts))
    folder = storage.absolute(name)
    if storage.exists(storage.join(folder, CARD)):
        return [folder]
    folds = {match[1] for file in storage.list_files(folder) if (match := re.match(r"(fold\d+)/", file.path))}
    return [storage.join(folder, fold) for fold in sorted(folds)] or [folder]


def voters(members: Sequence[Member], fingerprint: str, split: str) -> list[Member]:
    """Those that have not seen the split's labels, if there are any: folds are predicted out of fold."""
    return [member for member in members if not has_seen(member, fingerprint, split)] or list(members)


def has_seen(member: Member, fingerprint: str, split: str) -> bool:
    return member.card.dataset_fingerprint == fingerprint and split in member.card.trained_on
