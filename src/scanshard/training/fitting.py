"""Builds the model on the devices, takes it through the planned steps, and saves it."""

import dataclasses
import math

import keras
import tensorflow as tf

from scanshard import models, storage
from scanshard.feeding.batches import Feed, WaitClock, training_examples
from scanshard.sources.tokenizer import TOKENIZER
from scanshard.storage.documents import write_document
from scanshard.support.console import counted, log
from scanshard.support.errors import ScanshardError, some_of
from scanshard.training import loops
from scanshard.training.backends import Backend, wait_for_hosts
from scanshard.training.card import CARD, FORMAT_VERSION, HISTORY, ModelCard, is_intact, library_versions, read_card
from scanshard.training.checkpoints import Checkpoint, Progress
from scanshard.training.devices import remote_tpu
from scanshard.training.folders import Folders
from scanshard.training.logs import write_history
from scanshard.training.monitor import Monitor, saved_variables
from scanshard.training.networks import precision_policy, save_network, set_precision
from scanshard.training.objectives import Learner, example_losses
from scanshard.training.plan import Plan
from scanshard.training.schedules import Schedule
from scanshard.training.validation import Validator, host_shards


def fit(plan: Plan, backend: Backend, folders: Folders) -> tuple[ModelCard | None, Progress]:
    """Returns the card on the host that wrote it."""
    options = plan.options
    loop = loops.choose_loop(options, backend)
    batch_size = plan.batch_size(backend.replicas, backend.accelerator)
    per_epoch = math.ceil(plan.records / batch_size)
    schedule = Schedule(plan.schedule, plan.learning_rate(backend.replicas), per_epoch, options.epochs)
    identity = plan.identity(batch_size)
    checkpoint = folders.checkpoint_to_resume(identity, options)
    wait_clock = None if remote_tpu(options) else WaitClock()

    with backend.scope():
        model = _build(plan, backend, schedule)
        if checkpoint:
            _restore(model, checkpoint, folders)
        validate = Validator(plan, backend, model.network, batch_size) if plan.validation else None
    wait_for_hosts(backend)  # every host has looked, before host 0 changes anything
    progress = checkpoint.progress if checkpoint else Progress(identity)
    best = checkpoint.best if checkpoint else []
    monitor = Monitor(plan, backend, model, folders, progress, best, schedule, batch_size, validate, wait_clock)
    if backend.host == 0:
        if not checkpoint:
            folders.clear()
        elif monitor.steps_left:
            storage.delete([storage.join(folders.model, CARD)])

    if monitor.steps_left:
        log.info(
            "Training %s (%s weights) on %s: %s of %s, batch %d.",
            plan.spec.name,
            f"{model.network.count_params():,}",
            counted(plan.records, "record"),
            counted(options.epochs, "epoch"),
            counted(per_epoch, "step"),
            batch_size,
        )
        batches = backend.distribute(lambda size: _batches(plan, backend, monitor, size), batch_size)
        with monitor.running():
            if loop == "custom":
                loops.run_custom(
                    model, backend, batches, monitor, batch_size=batch_size, per_call=options.steps_per_execution
                )
            else:
                with backend.scope():
                    loops.run_fit(
                        model,
                        backend,
                        batches,
                        monitor,
                        steps=monitor.steps_left,
                        per_epoch=per_epoch,
                        per_call=options.steps_per_execution,
                    )
    card = None
    if backend.host == 0:  # saving a finished model again would change its file, and so all that depends on it
        is_saved = storage.exists(storage.join(folders.model, CARD)) and is_intact(folders.model)
        card = read_card(folders.model) if is_saved else _save(plan, monitor, folders)
    wait_for_hosts(backend)  # a job ends when its first host does
    return card, progress


def _build(plan: Plan, backend: Backend, schedule: Schedule) -> Learner:
    keras.utils.set_random_seed(plan.options.seed)
    network = models.build(plan.recipe, plan.spec)
    set_precision(network, precision_policy(plan.options, backend.accelerator))
    model = Learner(network, plan.log_odds)
    model.compile(keras.optimizers.Adam(schedule, beta_1=plan.recipe.beta_1), example_losses, auto_scale_loss=False)
    model.optimizer.build(model.trainable_weights)
    return model


def _restore(model: Learner, checkpoint: Checkpoint, folders: Folders) -> None:
    variables = saved_variables(model)
    if [tuple(variable.shape) for variable in variables] != [value.shape for value in checkpoint.values]:
        raise ScanshardError(
            f"The checkpoint in {folders.checkpoints} is of a model with other layers. Add --overwrite to start afresh."
        )
    for variable, value in zip(variables, checkpoint.values, strict=True):
        variable.assign(value.astype(variable.dtype))  # the backends count steps and seeds in different types
    log.info("Resuming from step %s.", f"{checkpoint.progress.step:,}")


def _batches(plan: Plan, backend: Backend, monitor: Monitor, size: int) -> tf.data.Dataset:
    shards = plan.dataset.shards(plan.training)
    if len(shards) < backend.hosts:
        raise ScanshardError(
            f"Each of the {backend.hosts} hosts reads its own shards, and {plan.dataset.folder} has only "
            f"{len(shards)} to train on. Convert with a smaller --shard-mb."
        )
    if backend.hosts > 1:
        log.info(
            "Host %d reads its shards: %s.",
            backend.host,
            some_of([shard.path for shard in host_shards(shards, backend)]),
        )
    feed = Feed(
        plan.dataset,
        host_shards(shards, backend),
        plan.preprocessing,
        plan.stored,
        may_keep=not remote_tpu(plan.options),
    )
    per_step = monitor.batch_size // backend.hosts
    examples = training_examples(
        feed,
        per_epoch=monitor.schedule.steps_per_epoch * per_step,
        first=monitor.progress.step * per_step,
        seed=plan.options.seed + backend.host,
        copies=plan.copies,
        augmented=plan.options.augment,
    )
    # `repeat` never happens, but tells TensorFlow that no batch can be short, which keeps shapes static.
    batches = examples.batch(size, drop_remainder=True).repeat().prefetch(2 * per_step // size)
    return monitor.wait_clock.watch(batches) if monitor.wait_clock else batches


def _save(plan: Plan, monitor: Monitor, folders: Folders) -> ModelCard:
    network, progress, manifest = monitor.model.network, monitor.progress, plan.dataset.manifest
    if plan.keeps_best:
        network.set_weights(monitor.best)
    saved_epoch = progress.history[progress.best_epoch - 1 if plan.keeps_best else -1]
    write_history(storage.join(folders.model, HISTORY), progress.history)
    if plan.preprocessing.input == "text":
        storage.write_bytes(storage.join(folders.model, TOKENIZER), plan.dataset.attachment(TOKENIZER))
    card = ModelCard(
        format_version=FORMAT_VERSION,
        model=plan.spec.name,
        task=plan.spec.task,
        kind=manifest.kind,
        classes=manifest.classes,
        preprocessing=plan.preprocessing,
        dataset_fingerprint=manifest.fingerprint,
        dataset_options=manifest.options,
        trained_on=plan.training,
        validated_on=plan.validation,
        class_shares=plan.class_shares,
        exam_shares=plan.exam_shares,
        options=dataclasses.asdict(plan.options) | {"batch_size": monitor.batch_size, "backend": monitor.backend.name},
        steps=progress.step,
        metrics={
            name: value for name, value in saved_epoch.items() if name in ("epoch", "loss") or name.startswith("val_")
        },
        network_crc32c=save_network(network, folders.model),
        versions=library_versions(),
    )
    write_document(storage.join(folders.model, CARD), card)
    return card
