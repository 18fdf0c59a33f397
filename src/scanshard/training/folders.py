"""The folders that a run writes to, and the rules for resuming, keeping or replacing what is already in them."""

import os
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, Self

from scanshard.fields.tokens import TOKENIZER
from scanshard.support import storage
from scanshard.support.config.options import TrainOptions
from scanshard.support.errors import ScanshardError, some_of
from scanshard.support.messages import log
from scanshard.support.storage.previous import PREVIOUS, make_room
from scanshard.training.card import (
    CARD,
    EXAMS,
    HISTORY,
    NETWORK,
    PACKAGE,
    POOLING,
    REPORT,
    is_intact,
    read_card,
    read_exam_card,
    read_pooling_card,
)
from scanshard.training.checkpoints import Checkpoint, Checkpoints
from scanshard.training.seen import SEEN

OUR_EVENTS = ".scanshard"  # ends the names of the TensorBoard files that a new run may delete

_COPIED = "README"  # among the checkpoints, if the model is a search's winner
_STAGE_FILES = [f"{stage}/{name}" for stage in (EXAMS, POOLING) for name in (NETWORK, HISTORY, CARD)]
_MODEL_FILES = (NETWORK, HISTORY, REPORT, TOKENIZER, SEEN, *_STAGE_FILES, CARD)  # the card is last, as it is written
# Options that a checkpoint of the first release does not name, because its run did without them. An option that a
# checkpoint lacks counts as unchanged, so without these a run with --mixup would resume one that had none.
_UNSET_AT_FIRST = dict.fromkeys(("encoder rate", "warm up", "weight decay", "label smoothing", "mixup", "ema", "task"))


@dataclass(frozen=True)
class Folders:
    """The three places that a run writes to."""

    model: str
    checkpoints: str
    logs: str

    @classmethod
    def of(cls, model_dir: storage.AnyPath | None) -> Self:
        """Vertex AI names a training job's folders in `AIP_*` variables."""
        model = model_dir or os.environ.get("AIP_MODEL_DIR")
        if not model:
            raise ScanshardError("MODEL_DIR is missing. Name the folder that the model should be written to.")
        model = storage.absolute(model)
        return cls(
            model,
            storage.absolute(os.environ.get("AIP_CHECKPOINT_DIR") or storage.join(model, "checkpoints")),
            storage.absolute(os.environ.get("AIP_TENSORBOARD_LOG_DIR") or storage.join(model, "logs")),
        )

    @property
    def lock(self) -> str:
        return storage.join(self.checkpoints, ".lock")

    def refuse_foreign_files(self) -> None:
        """Stops if a run would replace files that no run wrote."""
        if storage.exists(storage.join(self.model, PACKAGE)):
            raise ScanshardError(f"{self.model} holds a package. Give the model a folder of its own.")
        marks = self.lock, storage.join(self.checkpoints, _COPIED)
        has_run = any(map(storage.exists, marks)) or Checkpoints(self.checkpoints).paths()
        if storage.exists(storage.join(self.model, CARD)):
            read_card(self.model)  # refuses another program's, and a later release's
        elif not has_run:
            names = [*_MODEL_FILES, *(f"{PREVIOUS}/{name}" for name in _MODEL_FILES)]
            if found := [name for name in names if storage.exists(storage.join(self.model, name))]:
                raise ScanshardError(
                    f"{self.model} holds files that Scanshard would replace and did not write: {some_of(found)}. "
                    "Choose another folder."
                )

    def keep_finished_model(self) -> None:
        """Copies the model that this run will replace. The original stays in use until its successor is whole."""
        if is_intact(self.model):
            log.info("The finished model in %s will be replaced, and is kept in %s.", self.model, self._copy_aside())

    def keep_stage(self, stage: str) -> None:
        """Copies the model if it has this second stage, which is about to be replaced."""
        card = read_card(self.model)
        if read_pooling_card(self.model, card) if stage == POOLING else read_exam_card(self.model, card, warn=False):
            self.keep_finished_model()

    def retire_model(self) -> None:
        """Moves a model that the run no longer trains into `previous/`, so that it is no longer opened."""
        if is_intact(self.model):
            previous = self._copy_aside()
            storage.delete([storage.join(self.model, CARD)])
            storage.delete(storage.join(self.model, name) for name in _MODEL_FILES)
            log.info("The model in %s is no longer part of this run, and is kept in %s.", self.model, previous)

    def take_model(self, source: str) -> None:
        """Copies another folder's model here, and keeps the one that it replaces."""
        self.refuse_foreign_files()
        if not is_intact(self.model) or _cards_in(self.model) != _cards_in(source):
            self.keep_finished_model()
            storage.write_text(storage.join(self.checkpoints, _COPIED), f"This model was trained in {source}.\n")
            _copy_model(source, self.model)

    def _copy_aside(self) -> str:
        previous = storage.join(self.model, PREVIOUS)
        if not is_intact(previous) or _cards_in(previous) != _cards_in(self.model):
            if storage.exists(storage.join(previous, CARD)):
                make_room(previous, _MODEL_FILES)
            _copy_model(self.model, previous)
        return previous

    def checkpoint_to_resume(
        self, identity: dict[str, Any], options: TrainOptions, fingerprints: Collection[str]
    ) -> Checkpoint | None:
        """Returns the checkpoint to resume, or None to start afresh. Refuses to resume or replace another run.

        `fingerprints` are all of the dataset's, since a checkpoint of the first release names it by an older one.
        """
        if options.overwrite:
            return None
        checkpoint = Checkpoints(self.checkpoints).latest()
        if checkpoint is None:
            is_taken = storage.exists(storage.join(self.model, NETWORK))
            problem = "a model without checkpoints" if is_taken else None
        else:
            before = _UNSET_AT_FIRST | {
                name: value
                for name, value in checkpoint.progress.identity.items()
                if name != "dataset" or value not in fingerprints
            }
            changed = [name for name, value in identity.items() if before.get(name, value) != value]
            problem = f"a run with another {', '.join(changed)}" if changed else None
            if not changed and len(checkpoint.progress.history) + bool(checkpoint.progress.epoch_loss) > options.epochs:
                problem = f"a run that is already past epoch {options.epochs}"
        if problem and not options.refresh:
            raise ScanshardError(
                f"{self.model} holds {problem}. Add --overwrite to start afresh, or choose another folder."
            )
        if problem:
            log.info("%s holds %s, so training starts afresh.", self.model, problem)
        return None if problem else checkpoint

    def clear(self) -> None:
        """Deletes what an earlier run left, except for a finished model."""
        if not storage.exists(storage.join(self.model, CARD)):
            storage.delete(storage.join(self.model, name) for name in (NETWORK, HISTORY, SEEN, TOKENIZER))
        self.clear_progress()

    def clear_progress(self) -> None:
        Checkpoints(self.checkpoints).clear()
        events = [file.path for file in storage.list_files(self.logs) if file.path.endswith(OUR_EVENTS)]
        storage.delete(storage.join(self.logs, name) for name in events)


def _copy_model(source: str, destination: str) -> None:
    for names in ([CARD], _MODEL_FILES):  # without its card, the folder is not taken for a model
        storage.delete(storage.join(destination, name) for name in names)
    for name in _MODEL_FILES:
        if storage.exists(path := storage.join(source, name)):
            storage.write_bytes(storage.join(destination, name), storage.read_bytes(path))


def _cards_in(folder: str) -> list[bytes]:
    paths = (storage.join(folder, name) for name in _MODEL_FILES if name.endswith(CARD))
    return [storage.read_bytes(path) for path in paths if storage.exists(path)]
