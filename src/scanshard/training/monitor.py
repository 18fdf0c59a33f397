"""Does all that happens between steps, in any training loop: ending epochs, validating, checkpointing and stopping."""

import math
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import keras
from numpy.typing import NDArray

from scanshard.feeding.batches import WaitClock
from scanshard.support import storage
from scanshard.support.config.options import TrainOptions
from scanshard.support.errors import ScanshardError, Stopped
from scanshard.support.messages import log
from scanshard.support.progress import progress
from scanshard.training.backends import Backend
from scanshard.training.card import HISTORY
from scanshard.training.checkpoints import Checkpoint, Checkpoints, Progress
from scanshard.training.folders import Folders
from scanshard.training.logs import Board, Tracer, write_history
from scanshard.training.loops import steps_per_call
from scanshard.training.optimizer import with_averages
from scanshard.training.schedules import Schedule

_NOTABLE_LOSS = 0.2
_INPUT_BOUND_SHARE = 0.3
_INPUT_BOUND_SECONDS = 5.0  # less waiting than this in an epoch is not worth a warning


def saved_variables(model: keras.Model) -> list[Any]:
    """The variables that a checkpoint holds. They include dropout's random state, but not the running loss."""
    return [*model.network.variables, *model.optimizer.variables]


@dataclass
class Monitor:
    """Watches one run, whichever loop takes its steps."""

    options: TrainOptions
    backend: Backend
    model: keras.Model
    folders: Folders
    progress: Progress
    best: list[NDArray[Any]]
    schedule: Schedule
    batch_size: int
    validate: Callable[[], dict[str, float]] | None
    wait_clock: WaitClock | None
    examples: str = "images"  # what the pace counts

    def __post_init__(self) -> None:
        self._per_epoch, self._first_step = self.schedule.steps_per_epoch, self.progress.step
        self._terminated = self._warned = False
        self._board: Board | None = None
        self._tracer: Tracer | None = None
        self._show: Callable[[int], None] = lambda _: None
        self._restart_pace()
        self._last_saved = time.monotonic()

    @property
    def steps_left(self) -> int:
        patience, history = self.options.patience, self.progress.history
        if patience and history and len(history) - self.progress.best_epoch >= patience:
            return 0
        return self._per_epoch * self.options.epochs - self.progress.step

    def steps_left_in_epoch(self) -> int:
        return self._per_epoch - self.progress.step % self._per_epoch

    @contextmanager
    def running(self) -> Iterator[None]:
        options = self.options
        with ExitStack() as stack:
            if threading.current_thread() is threading.main_thread():
                previous = signal.signal(signal.SIGTERM, lambda *_: setattr(self, "_terminated", True))
                stack.callback(signal.signal, signal.SIGTERM, previous)
            if self.backend.host == 0:
                self._board = Board(self.folders.logs)
                stack.callback(self._board.close)
                self._show = stack.enter_context(progress("Training", self.steps_left, "steps"))
                if options.profile:
                    self._tracer = Tracer(options.profile_steps, self.steps_left, self.backend, self.folders.logs)
                    stack.callback(self._tracer.close)
                    self._tracer.before_steps(0, steps_per_call(options, self.backend))
            self._restart_pace()
            yield

    def after_steps(self, count: int, mean_loss: float) -> bool:
        is_first_call = self.progress.step == self._first_step
        self.progress.step += count
        self.progress.epoch_loss += mean_loss * count
        self._require_finite(mean_loss)
        self._show(self.progress.step - self._first_step)
        if self._tracer:
            self._tracer.before_steps(self.progress.step - self._first_step, count)

        ends_epoch = self.progress.step % self._per_epoch == 0
        self._paced_steps += count
        if ends_epoch:
            self._end_epoch()
        if ends_epoch or self._terminated or time.monotonic() - self._last_saved >= self.options.checkpoint_seconds:
            self._save()
        if ends_epoch or is_first_call:  # compiling and validating are not part of the pace
            self._restart_pace()
        if self._terminated and self.steps_left:
            raise Stopped(
                f"Stopped by SIGTERM at step {self.progress.step:,}, with a checkpoint in {self.folders.checkpoints}. "
                "Run the same command to go on."
            )
        return self.steps_left > 0

    def _require_finite(self, loss: float) -> None:
        if not math.isfinite(loss):
            raise ScanshardError(
                f"The loss became NaN or infinite at step {self.progress.step:,}, so training stopped and nothing "
                "from then was saved. Start afresh with --overwrite and a lower --learning-rate."
            )

    def _restart_pace(self) -> None:
        self._paced_steps, self._paced_from = 0, time.monotonic()
        self._waited_before = self.wait_clock.seconds() if self.wait_clock else 0.0

    def _end_epoch(self) -> None:
        state, seconds = self.progress, time.monotonic() - self._paced_from
        pace = {"images_per_second": self._paced_steps * self.batch_size / seconds}
        if self.wait_clock:
            pace["input_wait"] = min((self.wait_clock.seconds() - self._waited_before) / seconds, 1.0)
        self.backend.refresh_variables(self.model)
        with with_averages(self.model, self.backend):
            scores = {"loss": state.epoch_loss / self._per_epoch, **(self.validate() if self.validate else {})}
            weights = self.model.network.get_weights() if self.options.keeps_best else []
        self._require_finite(scores.get("val_loss", 0))
        epoch, rate = state.step // self._per_epoch, float(self.schedule(state.step - 1))
        state.history.append({"epoch": epoch, "step": state.step, **scores, "learning_rate": rate, **pace})
        state.epoch_loss = 0.0
        if self.options.keeps_best and state.best_epoch == epoch:
            self.best = weights
        if self._board is None:
            return

        self._board.add(state.history[-1])
        write_history(storage.join(self.folders.model, HISTORY), state.history)
        waiting = f", {pace['input_wait']:.0%} waiting for input" if self.wait_clock else ""
        shown = "  ".join(f"{name} {value:.4f}" for name, value in scores.items())
        log.info(
            "Epoch %d/%d  %s  (%.0f %s/s%s)",
            epoch,
            self.options.epochs,
            shown,
            pace["images_per_second"],
            self.examples,
            waiting,
        )
        share = pace.get("input_wait", 0)
        if share > _INPUT_BOUND_SHARE and share * seconds > _INPUT_BOUND_SECONDS and not self._warned:
            self._warned = True
            log.warning(
                "Input is the bottleneck. Convert with --size to store smaller images, or keep the shards nearer."
            )
        if not self.steps_left and epoch < self.options.epochs:
            log.info("Stopping early: the validation loss was least in epoch %d.", state.best_epoch)
        if not self.steps_left and "val_loss" in scores and not self.options.keeps_best:
            self._warn_of_overfitting()

    def _warn_of_overfitting(self) -> None:
        last, least = self.progress.history[-1], min(self.progress.history, key=lambda epoch: epoch["val_loss"])
        if last["val_loss"] > max(2 * least["val_loss"], least["val_loss"] + _NOTABLE_LOSS):
            log.warning(
                "The validation loss rose from %.3g in epoch %d to %.3g in the last, which is the one that is kept. "
                "The model may have learnt its training data by heart: try fewer epochs, or more data.",
                *(least["val_loss"], least["epoch"], last["val_loss"]),
            )

    def _save(self) -> None:
        self._last_saved = time.monotonic()
        if self.backend.host == 0:
            self.backend.refresh_variables(self.model)
            values = [variable.numpy() for variable in saved_variables(self.model)]
            Checkpoints(self.folders.checkpoints).save(Checkpoint(self.progress, values, self.best))
