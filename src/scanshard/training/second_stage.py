"""Trains a small network on a model's embeddings. One device is enough, since the embedding was the costly part."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, cast

import keras

from scanshard.feeding.drawn import RowNumbers, numpy_batches, row_drawer
from scanshard.support.config.options import TrainOptions
from scanshard.training.backends import Backend
from scanshard.training.backends.single_device import SingleDevice
from scanshard.training.checkpoints import Checkpoints, Progress
from scanshard.training.folders import Folders
from scanshard.training.monitor import Monitor
from scanshard.training.optimizer import Optimizer, take_averages
from scanshard.training.schedules import Schedule
from scanshard.training.steps import restore, take_steps

BATCH = 8  # units


@dataclass(frozen=True)
class TrainingUnits:
    """The units that a second stage learns from."""

    name: str  # in the plural
    count: int
    batch_of: Callable[[RowNumbers, int], Any]  # the inputs and the targets of some units, at a step
    least_steps: int  # in an epoch, so that a handful of units still trains
    validate: Callable[[], dict[str, float]] | None
    weights: Any = None  # how often each is drawn, if not equally
    free_axis: int | None = 1  # of the inputs, whose length differs from batch to batch


def fit_second_stage(
    model: keras.Model,
    losses: Callable[[Any, Any], Any],
    units: TrainingUnits,
    options: TrainOptions,
    backend: Backend,
    folders: Folders,
    identity: dict[str, Any],
) -> Progress:
    """Goes on from a checkpoint in `folders` if it has the same `identity`. Leaves the weights to keep in the model."""
    assert options.learning_rate
    per_epoch = max(units.count // BATCH, units.least_steps)
    schedule = Schedule("cosine", options.learning_rate, per_epoch, options.epochs, options.warm_up)
    optimizer = Optimizer(model.network, schedule, decay=options.weight_decay, ema=options.ema)
    model.compile(optimizer, losses, auto_scale_loss=False)
    checkpoints, progress, best = Checkpoints(folders.checkpoints), Progress(identity), []
    checkpoint = None if options.overwrite else checkpoints.latest()
    if (
        checkpoint
        and checkpoint.progress.identity == identity
        and checkpoint.progress.step <= per_epoch * options.epochs
    ):
        restore(model, checkpoint, folders.checkpoints)
        progress, best = checkpoint.progress, checkpoint.best
    else:
        checkpoints.clear()
        folders.clear_logs()

    device, first = cast(Backend, SingleDevice(backend)), progress.step
    rows_at = row_drawer(units.count, BATCH, options.seed, units.weights)
    monitor = Monitor(
        options, device, model, folders, progress, best, schedule, BATCH, units.validate, None, units.name
    )
    if monitor.steps_left:
        take_steps(
            monitor,
            lambda _: numpy_batches(lambda step: units.batch_of(rows_at(step), step), first, units.free_axis),
        )
    take_averages(model, device)
    if options.keeps_best:
        model.network.set_weights(monitor.best)
    return progress
