"""Builds the model on the devices, takes it through the planned steps, and saves it."""

import dataclasses
import math
import secrets
from functools import partial
from typing import cast

import keras
import numpy as np
import tensorflow as tf

from scanshard.feeding.adapters import AnyPreprocessing
from scanshard.feeding.batches import WaitClock
from scanshard.feeding.mixup import mixed
from scanshard.feeding.stored import modalities_in
from scanshard.feeding.supply import Drawing
from scanshard.fields.tokens import TOKENIZER
from scanshard.support import storage
from scanshard.support.errors import ScanshardError
from scanshard.support.messages import counted, log
from scanshard.support.storage.documents import write_document
from scanshard.training import loops
from scanshard.training.backends import Backend, wait_for_hosts
from scanshard.training.card import CARD, FORMAT_VERSION, HISTORY, ModelCard, is_intact, library_versions, read_card
from scanshard.training.checkpoints import Progress
from scanshard.training.devices import remote_tpu
from scanshard.training.folders import Folders
from scanshard.training.frozen import Embedded
from scanshard.training.logs import write_history
from scanshard.training.monitor import Monitor
from scanshard.training.networks import precision_policy, save_network, set_precision
from scanshard.training.objectives import Learner, training_losses
from scanshard.training.optimizer import Optimizer, take_averages
from scanshard.training.plan import Plan
from scanshard.training.schedules import Schedule
from scanshard.training.seeding import seed_generators
from scanshard.training.seen import Seen
from scanshard.training.steps import restore, take_steps
from scanshard.training.validation import Validator


def fit(plan: Plan, backend: Backend, folders: Folders, embedded: Embedded | None = None) -> tuple[Progress, bool]:
    """Returns the run's progress, and whether the model is new.

    With `embedded`, only the head is built and checkpointed, and it joins its encoder when the model is saved.
    """
    options = plan.options
    if plan.records < backend.hosts:
        raise ScanshardError(f"{plan.dataset.folder} has fewer training records than hosts. Use a smaller machine.")
    batch_size = plan.batch_size(backend.replicas, backend.accelerator)
    per_epoch = math.ceil(plan.epoch_length / batch_size)
    loop = "fit" if embedded else loops.choose_loop(options, backend, per_epoch)
    schedule = Schedule(plan.schedule, plan.learning_rate(backend.replicas), per_epoch, options.epochs, options.warm_up)
    identity = plan.identity(batch_size)
    checkpoint = folders.checkpoint_to_resume(identity, options, plan.dataset.manifest.fingerprints)
    wait_clock = None if embedded or remote_tpu(options) else WaitClock()

    with backend.scope():
        model = _build(plan, backend, schedule, embedded)
        if checkpoint:
            restore(model, checkpoint, folders.checkpoints)
        validate = Validator(plan, backend, model.network, batch_size, embedded) if plan.validation else None
    wait_for_hosts(backend)  # every host has looked, before host 0 changes anything
    progress = checkpoint.progress if checkpoint else Progress(identity | {"run": secrets.token_hex(8)})
    best = checkpoint.best if checkpoint else []
    noun = plan.preprocessing.examples_are
    monitor = Monitor(
        options, backend, model, folders, progress, best, schedule, batch_size, validate, wait_clock, noun
    )
    if backend.host == 0:
        if monitor.steps_left:
            folders.keep_finished_model()
        if not checkpoint:
            folders.clear()

    if monitor.steps_left:
        log.info(
            "Training %s (%s weights) on %s: %s of %s, batch %d.",
            f"a head on {plan.spec.name}" if embedded else plan.spec.name,
            f"{model.network.count_params():,}",
            plan.preprocessing.describe(plan.records),
            counted(options.epochs, "epoch"),
            counted(per_epoch, "step"),
            batch_size,
        )
        if (share := plan.encoder_share(schedule.peak)) != 1:
            log.info(
                "The pretrained layers learn at up to %.2g, and the new ones at %.2g.",
                share * schedule.peak,
                schedule.peak,
            )
        batches = (
            partial(embedded.batches, first_step=progress.step)
            if embedded
            else partial(_batches, plan, backend, monitor)
        )
        take_steps(monitor, batches, loop)
    # Saving a finished model again would change its file, and so all that depends on it.
    card = read_card(folders.model) if backend.host == 0 and is_intact(folders.model) else None
    is_saved = card is not None and (card.run, card.steps) == (progress.identity.get("run"), progress.step)
    if not backend.sum_over_hosts(np.array([is_saved], np.float32))[0]:
        take_averages(model, backend)
        if options.keeps_best:
            with backend.scope():
                model.network.set_weights(monitor.best)
        thresholds = validate.thresholds(weights_changed=options.keeps_best) if validate else {}
        network = embedded.whole(model.network) if embedded else model.network
        if backend.host == 0:
            _save(plan, monitor, network, thresholds)
    wait_for_hosts(backend)  # a job ends when its first host does
    return progress, not is_saved


def _build(plan: Plan, backend: Backend, schedule: Schedule, embedded: Embedded | None) -> Learner:
    options = plan.options
    seed_generators(options.seed)
    if embedded:
        network = embedded.head()
    else:
        network = plan.task.network(plan.recipe, plan.spec)
        set_precision(network, precision_policy(options, backend.accelerator))
    optimizer = Optimizer(
        network,
        schedule,
        beta_1=plan.recipe.beta_1,
        decay=options.weight_decay,
        encoder_share=plan.encoder_share(schedule.peak),
        ema=options.ema,
    )
    model = Learner(network, plan.task.logit_shift(plan.drawn))
    losses = training_losses(plan.task, options.label_smoothing, bool(options.mixup))
    model.compile(optimizer, losses, auto_scale_loss=False)
    return model


def _batches(plan: Plan, backend: Backend, monitor: Monitor, size: int) -> tf.data.Dataset:
    per_step = monitor.batch_size // backend.hosts
    per_epoch, first = monitor.schedule.steps_per_epoch * per_step, monitor.progress.step * per_step
    options, seed = plan.options, plan.options.seed + backend.host
    varied = bool(options.augment), plan.task.moves_image
    drawing = Drawing(
        backend.host, backend.hosts, seed, per_epoch, first, plan.copies, *varied, not remote_tpu(options)
    )
    examples = plan.preprocessing.supply(plan.dataset, plan.training, plan.stored).training(drawing)
    if options.mixup:
        examples = mixed(examples, options.mixup, per_step, first, seed)
    # `repeat` never happens, but tells TensorFlow that no batch can be short, which keeps shapes static.
    batches = examples.batch(size, drop_remainder=True).repeat().prefetch(2 * per_step // size)
    return monitor.wait_clock.watch(batches) if monitor.wait_clock else batches


def _save(plan: Plan, monitor: Monitor, network: keras.Model, thresholds: dict[str, list[float]]) -> None:
    progress, folders = monitor.progress, monitor.folders
    manifest, schema = plan.dataset.manifest, plan.dataset.schema
    checksum = save_network(network, folders.model)  # first: until the card follows, readers take the copy in previous/
    write_history(storage.join(folders.model, HISTORY), progress.history)
    if TOKENIZER in manifest.attachments:
        tokenizer = plan.stored.tokenizer or plan.dataset.attachment(TOKENIZER)
        storage.write_bytes(storage.join(folders.model, TOKENIZER), tokenizer)
    card = ModelCard(
        format_version=FORMAT_VERSION,
        model=plan.spec.name,
        task=plan.spec.task,
        kind=manifest.kind,
        classes=manifest.classes,
        preprocessing=cast(AnyPreprocessing, plan.preprocessing),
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
        transformer=plan.transformer.config["model_type"] if plan.transformer else None,
    )
    write_document(storage.join(folders.model, CARD), card)
