"""Where a run writes, and what it does with what it finds there."""

import os
from dataclasses import dataclass
from typing import Any, Self

from scanshard import storage
from scanshard.config.options import TrainOptions
from scanshard.support.console import log
from scanshard.support.errors import ScanshardError
from scanshard.training.card import CARD, HISTORY, NETWORK, REPORT, read_card
from scanshard.training.checkpoints import Checkpoint, Checkpoints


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

    def checkpoint_to_resume(self, identity: dict[str, Any], options: TrainOptions) -> Checkpoint | None:
        """None means to start afresh. Refuses to go on from, or write over, another run."""
        if options.overwrite:
            return None
        checkpoint = Checkpoints(self.checkpoints).latest()
        if storage.exists(storage.join(self.model, CARD)):
            read_card(self.model)  # refuses a later release's
        if checkpoint is None:
            is_taken = storage.exists(storage.join(self.model, NETWORK))
            problem = "a model without checkpoints" if is_taken else None
        else:
            before = checkpoint.progress.identity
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
        """Delete an earlier run's files, and no others."""
        storage.delete(storage.join(self.model, name) for name in (CARD, NETWORK, HISTORY, REPORT))
        Checkpoints(self.checkpoints).clear()
        logs = [file.path for file in storage.list_files(self.logs)]
        storage.delete(
            storage.join(self.logs, name) for name in logs if name.startswith(("events.out.", "plugins/profile/"))
        )
