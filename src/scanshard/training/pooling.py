"""Trains a second stage, which pools a model's embeddings of each unit: by attention, or as RSNA's exams need.

One device is enough, since the embedding was the costly part.
"""

import dataclasses
from collections.abc import Callable, Collection
from dataclasses import dataclass
from itertools import compress
from typing import Any

import keras
import numpy as np
import pyarrow as pa
from keras import ops
from numpy.typing import NDArray
from scipy.special import logit

from scanshard.feeding.supply import RowNumbers, from_numpy, row_drawer
from scanshard.models.pooling import Centring, exam_network, of_each_record, pooled_by_attention
from scanshard.models.running import run_model, stacked
from scanshard.support import storage
from scanshard.support.config.options import ExamOptions, TrainOptions
from scanshard.support.messages import counted, log, plural
from scanshard.support.storage.documents import write_document
from scanshard.tasks.evaluation import Interval, validation_intervals
from scanshard.tasks.exams import EXAM_WEIGHTS, SLICE_WEIGHT, Exam, exam_truths, rsna_loss
from scanshard.tasks.units import Bag, ordered_exams
from scanshard.training.backends import Backend, SingleDevice
from scanshard.training.card import CARD, HISTORY, POOLING, STAGE_VERSION, ModelCard, PoolingCard, read_pooling_card
from scanshard.training.checkpoints import Checkpoints, Progress
from scanshard.training.folders import Folders
from scanshard.training.heads import AttentionHead, ExamHead, answers
from scanshard.training.loops import take_steps
from scanshard.training.monitor import Monitor, write_history
from scanshard.training.networks import (
    Learner,
    Plain,
    Scorer,
    load_network,
    save_network,
    seed_generators,
    training_losses,
)
from scanshard.training.optimizer import Optimizer, Schedule
from scanshard.training.plan import FINE_TUNING_SHARE, Plan, equal_copies
from scanshard.training.pooling_plan import PoolingPlan
from scanshard.training.seen import HeldOut, groups_in

_BATCH = 8  # units
_RATE, _DROPOUT, _LEAST_STEPS = 1e-3, 0.5, 32
_MOST_RECORDS = 4096  # of a unit in one step of training; validation and prediction take them all
# The options of `train` that also apply to the pooling.
_RECIPE = ("dropout", "balance", "warm_up", "weight_decay", "label_smoothing", "ema")
_SHARED = ("by", "epochs", "seed", *_RECIPE, "keep", "patience")
_LEAST_EXAM_STEPS = 8
# The metric ignores the slices of negative exams, but one left above a half makes the whole exam positive.
_LEAST_POSITIVE_SHARE = 0.02


@dataclass(frozen=True)
class TrainingUnits:
    """The units that a second stage learns from."""

    name: str  # in the plural
    count: int
    batch_of: Callable[[RowNumbers, int], Any]  # the inputs and the targets of some units, at a step
    least_steps: int  # in an epoch, so that a handful of units still trains
    validate: Callable[[], dict[str, float]] | None
    weights: Any = None  # how often each is drawn, if not equally
    free_axis: int | None = None  # of the inputs, whose length differs from batch to batch


def _fit_units(
    model: Learner,
    losses: Callable[[Any, Any], Any],
    units: TrainingUnits,
    options: TrainOptions,
    backend: Backend,
    folders: Folders,
    identity: dict[str, Any],
) -> Progress:
    """Goes on from a checkpoint in `folders` if it has the same `identity`. Leaves the weights to keep in the model."""
    assert options.learning_rate
    per_epoch = max(units.count // _BATCH, units.least_steps)
    schedule = Schedule("cosine", options.learning_rate, per_epoch, options.epochs, options.warm_up)
    model.compile(Optimizer(model.network, schedule, options), losses, auto_scale_loss=False)
    checkpoint = None if options.overwrite else Checkpoints(folders.checkpoints).latest()
    if not checkpoint or checkpoint.progress.identity != identity or checkpoint.progress.step > schedule.steps:
        checkpoint = None
        folders.clear_progress()
    device, rows_at = SingleDevice(backend), row_drawer(units.count, _BATCH, options.seed, units.weights)
    monitor = Monitor(
        options, device, model, folders, schedule, _BATCH, identity, checkpoint, units.validate, units.name
    )

    def batches(_: int) -> Any:
        first = monitor.progress.step
        return from_numpy(lambda step: units.batch_of(rows_at(step), step), first, free_axis=units.free_axis)

    if monitor.steps_left:
        take_steps(monitor, batches)
    monitor.finish()
    return monitor.progress


def fit_pooling(
    plan: Plan, pooling: PoolingPlan, embeddings: NDArray[Any], card: ModelCard, backend: Backend, folders: Folders
) -> tuple[PoolingCard, Progress]:
    """`embeddings` are those that the model of `card` gives to the examples of the plan's splits."""
    task, training, held_out = pooling.task, pooling.training, pooling.validation
    settings = {name: getattr(plan.options, name) for name in _SHARED}
    options = TrainOptions(**settings, learning_rate=_RATE, steps_per_execution=1, overwrite=plan.options.overwrite)
    options = options if held_out.bags else dataclasses.replace(options, keep=None, patience=None)
    seed_generators(options.seed)
    dropout = _DROPOUT if options.dropout is None else options.dropout
    features = of_each_record(Centring.of(embeddings, np.concatenate(training.bags)), pooling.ordered, dropout)
    network = pooled_by_attention(features, task.head(features))
    earlier = plan.earlier
    if (
        earlier
        and earlier.pooling
        and (earlier.pooling.ordered, earlier.schema.target) == (pooling.ordered, task.target)
    ):
        network = load_network(storage.join(earlier.folder, POOLING), earlier.pooling.network_crc32c)
        options = dataclasses.replace(options, learning_rate=_RATE * FINE_TUNING_SHARE)
    head, score, counts = AttentionHead(), Scorer(network, task).predict_on_batch, task.target.counts(training.truth)
    copies = equal_copies(counts) if plan.balanced else [1.0] * len(counts)

    def batch_of(units: RowNumbers, step: int) -> Any:
        random = np.random.default_rng([options.seed, step])
        bags = [_at_most(training.bags[at], random) for at in units]
        inputs = stacked([head.inputs_of(embeddings[bag], max(map(len, bags))) for bag in bags])
        return inputs["seen"], training.truth[units].astype(task.target.label_dtype)

    def held_out_example(at: int) -> Any:
        label = held_out.truth[at].astype(task.target.label_dtype)
        return {"inputs": head.inputs_of(embeddings[held_out.bags[at]]), "label": label}

    def held_out_outputs() -> tuple[NDArray[Any], NDArray[Any]]:
        found = stacked([own for _, own in run_model(score, range(len(held_out.bags)), held_out_example, 1)])
        return found["loss"], found["values"].astype(np.float64)

    def intervals() -> dict[str, Interval]:
        own, groups = pooling.held_out.scores, groups_in(plan.dataset, plan.splits)[[bag[0] for bag in held_out.bags]]
        return validation_intervals(task, held_out.truth[own], held_out_outputs()[1][own], groups[own])

    def validate() -> dict[str, float]:
        losses, values = held_out_outputs()
        return pooling.held_out.report(
            lambda own: task.validation_scores(held_out.truth[own], losses[own], values[own])
        )

    amount = counted(len(training.bags), pooling.unit)
    log.info("Training attention pooling on %s%s.", amount, ", with their slices in order" if pooling.ordered else "")
    weights = np.take(copies, training.truth) if plan.balanced else None
    own = Folders(*(storage.join(each, POOLING) for each in (folders.model, folders.checkpoints, folders.logs)))
    identity = {name: value for name, value in settings.items() if name not in ("epochs", "patience")}
    identity |= {"keep": options.keeps_best, "network": card.network_crc32c, "run": card.run}
    name, count = plural(pooling.unit), len(training.bags)
    units = TrainingUnits(name, count, batch_of, _LEAST_STEPS, validate if held_out.bags else None, weights, 1)
    model = Learner(network, task.logit_shift(np.multiply(counts, copies).tolist()))
    progress = _fit_units(model, training_losses(task, options.label_smoothing), units, options, backend, own, identity)
    before = read_pooling_card(folders.model, card)
    if before and (before.options, before.steps) != (settings, progress.step):
        folders.keep_stage(POOLING)
    storage.delete([storage.join(own.model, CARD)])
    write_history(storage.join(own.model, HISTORY), progress.history)
    found = PoolingCard(
        format_version=STAGE_VERSION,
        record_network_crc32c=card.network_crc32c,
        unit=pooling.unit,
        ordered=pooling.ordered,
        folder_depth=pooling.folder_depth,
        width=embeddings.shape[1],
        statistics=task.statistics,
        thresholds=task.thresholds,
        options=settings,
        steps=progress.step,
        metrics=progress.scores(options.keeps_best),
        intervals=intervals() if held_out.bags else {},
        network_crc32c=save_network(network, own.model),
    )
    write_document(storage.join(own.model, CARD), found)
    return found, progress


def _at_most(bag: Bag, random: np.random.Generator) -> Bag:
    return bag if len(bag) <= _MOST_RECORDS else bag[np.sort(random.choice(len(bag), _MOST_RECORDS, replace=False))]


def _exam_losses(target: Any, outputs: Any) -> Any:
    truth, weights, known_logits = target[:, 0], target[:, 1], target[:, 2]
    return ops.sum(weights * ops.binary_crossentropy(truth, outputs + known_logits, from_logits=True), axis=1)


def _exam_example(head: ExamHead, features: NDArray[Any], truth: Exam) -> list[NDArray[Any]]:
    """An exam's steps, their counts of slices, and the target that `_exam_losses` takes."""
    slices, counts = head.in_steps(features)
    slice_weight = SLICE_WEIGHT * max(truth.slices.mean(), _LEAST_POSITIVE_SHARE)
    target = [
        [*truth.labels, *head.in_steps(truth.slices[:, None].astype(np.float32))[0][:, 0]],
        [*EXAM_WEIGHTS.values(), *(slice_weight * counts)],
        [*np.zeros(len(EXAM_WEIGHTS)), *slices[:, 0]],
    ]
    return [slices, counts, np.array(target, np.float32)]


def fit_exams(
    rows: pa.Table,
    features: NDArray[Any],
    held_out: str | None,
    options: ExamOptions,
    recipe: dict[str, Any],
    held_out_groups: tuple[Collection[str], Collection[str]],
    backend: Backend,
    folders: Folders,
    identity: dict[str, Any],
) -> tuple[keras.Model, Progress]:
    """RSNA's head and loss. `features` has a row for each slice. The exams of the split `held_out` only validate.

    `recipe` has further options of `train`, and `held_out_groups` the groups that score and those that choose.
    """
    exams, split_of = list(ordered_exams(rows).values()), rows["split"].to_pylist()
    labelled = [(own, truth) for own, truth in zip(exams, exam_truths(rows, exams), strict=True) if truth]
    training = [exam for exam in labelled if split_of[exam[0][0]] != held_out]
    validation = [exam for exam in labelled if split_of[exam[0][0]] == held_out]
    log.info("Training the exam stage on %s.", counted(len(training), "exam"))
    seed_generators(options.seed)
    head = ExamHead(min(options.length, max(len(own) for own, _ in training)))
    shares = np.clip(np.mean([truth.labels for _, truth in training], axis=0), 0.002, 0.998)
    network = exam_network(head.length, features.shape[1], logit(shares).tolist(), recipe.get("dropout"))
    forward = Plain(network).predict_on_batch

    def batch_of(chosen: RowNumbers, step: int) -> Any:
        *inputs, targets = stacked([_exam_example(head, features[training[at][0]], training[at][1]) for at in chosen])
        return tuple(inputs), targets

    def validate() -> dict[str, float]:
        found = answers([head], [forward], ([features[own]] for own, _ in validation))
        pairs = [(truth, Exam(*answer)) for (_, truth), (answer,) in zip(validation, found, strict=True)]
        groups = [rows["group"][own[0]].as_py() for own, _ in validation]
        uses = HeldOut(*(np.array([group in own for group in groups]) for own in held_out_groups))
        return uses.report(lambda own: {"val_rsna_loss": rsna_loss([*compress(pairs, own)])})

    units = TrainingUnits("exams", len(training), batch_of, _LEAST_EXAM_STEPS, validate if validation else None)
    plain = TrainOptions(epochs=options.epochs, learning_rate=options.learning_rate, seed=options.seed, **recipe)
    return network, _fit_units(Learner(network), _exam_losses, units, plain, backend, folders, identity)
