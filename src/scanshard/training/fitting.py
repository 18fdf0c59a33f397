"""Builds the model on the devices, takes it through the planned steps, and saves it."""

import dataclasses
import math
import secrets

import keras
import numpy as np
import tensorflow as tf

from scanshard import storage
from scanshard.feeding.batches import WaitClock
from scanshard.feeding.preprocessing import modalities_in
from scanshard.fields.tokens import TOKENIZER
from scanshard.storage.documents import write_document
from scanshard.support.console import counted, log
from scanshard.support.errors import ScanshardError
from scanshard.training import loops
from scanshard.training.backends import Backend, wait_for_hosts
from scanshard.training.card import CARD, HISTORY, ModelCard, is_intact, library_versions, read_card
from scanshard.training.checkpoints import Progress
from scanshard.training.devices import remote_tpu
from scanshard.training.examples import examples_to_learn
from scanshard.training.folders import Folders
from scanshard.training.logs import write_history
from scanshard.training.monitor import Monitor
from scanshard.training.networks import precision_policy, save_network, set_precision
from scanshard.training.objectives import Learner
from scanshard.training.plan import Plan
from scanshard.training.schedules import Schedule
from scanshard.training.seeding import seed_generators
from scanshard.training.seen import Seen
from scanshard.training.steps import restore, take_steps
from scanshard.training.validation import Validator


def fit(plan: Plan, backend: Backend, folders: Folders) -> tuple[ModelCard | None, Progress, bool]:
    """Returns the card on the first host, the run's progress, and whether the model is new."""
    options = plan.options
    if plan.records < backend.hosts:
        raise ScanshardError(f"{plan.dataset.folder} has fewer training records than hosts. Use a smaller machine.")
    batch_size = plan.batch_size(backend.replicas, backend.accelerator)
    per_epoch = math.ceil(plan.epoch_length / batch_size)
    loop = loops.choose_loop(options, backend, per_epoch)
    schedule = Schedule(plan.schedule, plan.learning_rate(backend.replicas), per_epoch, options.epochs)
    identity = plan.identity(batch_size)
    checkpoint = folders.checkpoint_to_resume(identity, options, plan.dataset.manifest.fingerprints)
    wait_clock = None if remote_tpu(options) else WaitClock()

    with backend.scope():
        model = _build(plan, backend, schedule)
        if checkpoint:
            restore(model, checkpoint, folders.checkpoints)
        validate = Validator(plan, backend, model.network, batch_size) if plan.validation else None
    wait_for_hosts(backend)  # every host has looked, before host 0 changes anything
    progress = checkpoint.progress if checkpoint else Progress(identity | {"run": secrets.token_hex(8)})
    best = checkpoint.best if checkpoint else []
    monitor = Monitor(
        options, backend, model, folders, progress, best, schedule, batch_size, validate, wait_clock, plan.examples_are
    )
    if backend.host == 0:
        if monitor.steps_left:
            folders.keep_finished_model()
        if not checkpoint:
            folders.clear()

    if monitor.steps_left:
        log.info(
            "Training %s (%s weights) on %s: %s of %s, batch %d.",
            plan.spec.name,
            f"{model.network.count_params():,}",
            plan.describe_examples(),
            counted(options.epochs, "epoch"),
            counted(per_epoch, "step"),
            batch_size,
        )
        take_steps(monitor, lambda size: _batches(plan, backend, monitor, size), loop)
    # Saving a finished model again would change its file, and so all that depends on it.
    card = read_card(folders.model) if backend.host == 0 and is_intact(folders.model) else None
    is_saved = card is not None and (card.run, card.steps) == (progress.identity.get("run"), progress.step)
    if not backend.sum_over_hosts(np.array([is_saved], np.float32))[0]:
        if options.keeps_best:
            with backend.scope():
                model.network.set_weights(monitor.best)
        thresholds = validate.thresholds(weights_changed=options.keeps_best) if validate else {}
        card = _save(plan, monitor, thresholds) if backend.host == 0 else None
    wait_for_hosts(backend)  # a job ends when its first host does
    return card, progress, not is_saved


def _build(plan: Plan, backend: Backend, schedule: Schedule) -> Learner:
    seed_generators(plan.options.seed)
    network = plan.task.network(plan.recipe, plan.spec)
    set_precision(network, precision_policy(plan.options, backend.accelerator))
    model = Learner(network, plan.task, plan.drawn)
    model.compile(keras.optimizers.Adam(schedule, beta_1=plan.recipe.beta_1), plan.task.losses, auto_scale_loss=False)
    model.optimizer.build(model.trainable_weights)
    return model


def _batches(plan: Plan, backend: Backend, monitor: Monitor, size: int) -> tf.data.Dataset:
    per_step = monitor.batch_size // backend.hosts
    per_epoch, first = monitor.schedule.steps_per_epoch * per_step, monitor.progress.step * per_step
    examples = examples_to_learn(plan, backend, per_epoch, first)
    # `repeat` never happens, but tells TensorFlow that no batch can be short, which keeps shapes static.
    batches = examples.batch(size, drop_remainder=True).repeat().prefetch(2 * per_step // size)
    return monitor.wait_clock.watch(batches) if monitor.wait_clock else batches


def _save(plan: Plan, monitor: Monitor, thresholds: dict[str, list[float]]) -> ModelCard:
    network, progress, folders = monitor.model.network, monitor.progress, monitor.folders
    manifest, schema = plan.dataset.manifest, plan.dataset.schema
    checksum = save_network(network, folders.model)  # first: until the card follows, readers take the copy in previous/
    write_history(storage.join(folders.model, HISTORY), progress.history)
    if TOKENIZER in manifest.attachments:
        storage.write_bytes(storage.join(folders.model, TOKENIZER), plan.dataset.attachment(TOKENIZER))
    card = ModelCard(
        format_version=schema.format_version,
        model=plan.spec.name,
        task=plan.spec.task,
        kind=manifest.kind,
        classes=manifest.classes,
        preprocessing=plan.preprocessing,
        dataset_fingerprint=manifest.fingerprint,
        dataset_options=manifest.options,
        trained_on=plan.training,
        validated_on=plan.validation,
        class_shares=plan.task.statistics.get("shares", []),
        exam_shares=plan.study_shares,
        options=dataclasses.asdict(plan.options) | {"batch_size": monitor.batch_size, "backend": monitor.backend.name},
        steps=progress.step,
        metrics=progress.scores(progress.best_epoch if plan.options.keeps_best else len(progress.history)),
        network_crc32c=checksum,
        versions=library_versions(),
        schema=schema,
        statistics=plan.task.statistics,
        thresholds=thresholds,
        modalities=modalities_in(plan.dataset.index(["modality", "hounsfield"], plan.training)),
        seen_crc32c=Seen.of(plan.dataset, plan.training, plan.validation).write(folders.model),
        training_fingerprint=manifest.training_fingerprint,
        run=progress.identity.get("run"),
    )
    write_document(storage.join(folders.model, CARD), card)
    return card
