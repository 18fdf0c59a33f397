"""Builds a model on the devices, takes it through the planned steps, validates it and saves it."""

import dataclasses
import math
import secrets
from collections.abc import Iterator
from functools import partial
from typing import Any, cast

import keras
import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from scanshard.feeding import likeness
from scanshard.feeding.adapters import AnyPreprocessing
from scanshard.feeding.augmentation import mixed
from scanshard.feeding.reading import untuned
from scanshard.feeding.stored import modalities_in
from scanshard.feeding.supply import Sampling, WaitClock, from_numpy, row_drawer
from scanshard.fields.tokens import TOKENIZER
from scanshard.models.pooling import Centring, of_one_record
from scanshard.models.running import run_batches
from scanshard.shards.verification import explain_mismatch
from scanshard.support import storage
from scanshard.support.errors import ScanshardError
from scanshard.support.messages import counted, log
from scanshard.support.storage.documents import write_document
from scanshard.tasks.evaluation import Interval, validation_intervals
from scanshard.training import loops
from scanshard.training.backends import Backend
from scanshard.training.card import (
    CARD,
    FORMAT_VERSION,
    HISTORY,
    ModelCard,
    is_intact,
    library_versions,
    read_card,
)
from scanshard.training.checkpoints import Progress
from scanshard.training.devices import remote_tpu
from scanshard.training.folders import Folders
from scanshard.training.monitor import Monitor, write_history
from scanshard.training.networks import (
    Learner,
    Scorer,
    precision_policy,
    save_network,
    seed_generators,
    set_precision,
    training_losses,
)
from scanshard.training.optimizer import Optimizer, Schedule
from scanshard.training.plan import Plan
from scanshard.training.seen import Seen, groups_in

_SCORED_AT_ONCE = 1024


class Embedded:
    """Trains only the head of a model, whose frozen encoder has already embedded every record.

    The embeddings have a row for each example of the plan's splits, training first.
    """

    def __init__(self, plan: Plan, embeddings: NDArray[np.float32]) -> None:
        self._plan, self._embeddings, self._count = plan, embeddings, plan.records
        self._truth = plan.dataset.truth(plan.splits).astype(plan.task.target.label_dtype)
        self._centring = Centring.of(embeddings, np.arange(self._count))

    def head(self) -> keras.Model:
        features = of_one_record(self._centring, self._plan.spec.dropout_or(0.2))
        head = keras.Model(features.inputs, self._plan.task.head(features), name=features.name)
        if self._plan.earlier:
            head.layers[-1].set_weights(self._centring.taken_out_of(*self._plan.network().layers[-1].get_weights()))
        return head

    def batches(self, first_step: int, size: int) -> tf.data.Dataset:
        copies = self._plan.copies
        weights = np.take(copies, self._truth[: self._count]) if copies else None
        rows_at = row_drawer(self._count, size, self._plan.options.seed, weights)

        def batch_at(step: int) -> Any:
            rows = rows_at(step)
            return self._embeddings[rows], self._truth[rows]

        return from_numpy(batch_at, first_step)

    def held_out(self, ids: list[str]) -> Iterator[tuple[list[str], dict[str, Any]]]:
        for start in range(0, len(ids), _SCORED_AT_ONCE):
            own = slice(self._count + start, self._count + start + _SCORED_AT_ONCE)
            batch = {"inputs": {"seen": np.array(self._embeddings[own])}, "label": self._truth[own]}
            yield ids[start : start + _SCORED_AT_ONCE], batch

    def whole(self, head: keras.Model) -> keras.Model:
        """Returns the whole network: the frozen encoder with the trained head on top."""
        plan = self._plan
        seed_generators(plan.options.seed)
        network = plan.network()
        network.layers[-1].set_weights(self._centring.folded_into(*head.layers[-1].get_weights()))
        return network


class Validator:
    """Scores the held-out split after each epoch, on every host. Every record counts once, and padding not at all."""

    def __init__(
        self, plan: Plan, backend: Backend, network: keras.Model, batch_size: int, embedded: Embedded | None = None
    ) -> None:
        assert plan.validation
        self._plan, self._backend, self._shards = plan, backend, plan.dataset.shards([plan.validation])
        ids = plan.dataset.examples(["id"], [plan.validation])["id"].to_pylist()
        self._row_of = {id: row for row, id in enumerate(ids)}
        self._truth = plan.dataset.truth([plan.validation])
        if embedded:
            self._batches: Any = partial(embedded.held_out, list(self._row_of))
            self._repeats, self._size = 1, min(len(self._row_of), _SCORED_AT_ONCE)
        else:
            supply = plan.preprocessing.supply(plan.dataset, [plan.validation], plan.stored)
            share = slice(backend.host, None, backend.hosts)
            examples, self._repeats = supply.validation(share, stays_here=not remote_tpu(plan.options))
            self._size = batch_size // backend.hosts
            self._batches = list if examples is None else partial(_batches_of, examples, self._size)
        self._score = backend.forward(Scorer(network, plan.task))
        self._values: NDArray[Any] | None = None  # of the last call

    def __call__(self) -> dict[str, float]:
        task = self._plan.task
        table = np.zeros((len(self._truth), 2 + task.validation_width), np.float32)
        for id, found in run_batches(self._score, self._batches(), self._size):
            if id not in self._row_of:
                explain_mismatch(self._plan.dataset, self._shards)
            table[self._row_of[id]] += np.concatenate([(1, found["loss"]), found["values"]], dtype=np.float32)
        table = self._backend.sum_over_hosts(table) / self._repeats
        if not np.allclose(table[:, 0], 1):
            explain_mismatch(self._plan.dataset, self._shards)
        losses, values = table[:, 1], table[:, 2:].astype(np.float64)
        self._values = values
        return self._plan.held_out.report(
            lambda own: task.validation_scores(self._truth[own], losses[own], values[own])
        )

    def intervals(self) -> dict[str, Interval]:
        """Those of the weights that are kept. They are scored again unless they were the last to be."""
        plan, own = self._plan, self._plan.held_out.scores
        if self._values is None or plan.options.keeps_best:
            self()
        groups = groups_in(plan.dataset, [str(plan.validation)])
        return validation_intervals(plan.task, self._truth[own], cast(Any, self._values)[own], groups[own])


def _batches_of(examples: tf.data.Dataset, size: int) -> Iterator[tuple[list[str], dict[str, Any]]]:
    """The ids stay on the host, since a TPU takes no strings."""
    for batch in untuned(examples).batch(size).prefetch(2).as_numpy_iterator():
        yield [id.decode() for id in batch.pop("id")], batch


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
    clock = None if embedded or remote_tpu(options) else WaitClock()

    with backend.scope():
        model = _build(plan, backend, schedule, embedded)
        validate = Validator(plan, backend, model.network, batch_size, embedded) if plan.validation else None
    identity |= {"run": secrets.token_hex(8)}
    noun = plan.preprocessing.examples_are
    monitor = Monitor(
        options, backend, model, folders, schedule, batch_size, identity, checkpoint, validate, noun, clock
    )
    progress = monitor.progress
    backend.wait_for_hosts()  # every host has looked, before host 0 changes anything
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
            rates = share * schedule.peak, schedule.peak
            log.info("The pretrained layers learn at up to %.2g, and the new ones at %.2g.", *rates)
        batches = partial(embedded.batches, progress.step) if embedded else partial(_batches, plan, monitor)
        loops.take_steps(monitor, batches, loop)
    # Saving a finished model again would change its file, and so all that depends on it.
    card = read_card(folders.model) if backend.host == 0 and is_intact(folders.model) else None
    is_saved = card is not None and (card.run, card.steps) == (progress.identity.get("run"), progress.step)
    if not backend.sum_over_hosts(np.array([is_saved], np.float32))[0]:
        monitor.finish()
        intervals = validate.intervals() if validate else {}
        network = embedded.whole(model.network) if embedded else model.network
        if backend.host == 0:
            _save(plan, monitor, network, intervals)
    backend.wait_for_hosts()  # a job ends when its first host does
    return progress, not is_saved


def _build(plan: Plan, backend: Backend, schedule: Schedule, embedded: Embedded | None) -> Learner:
    options = plan.options
    seed_generators(options.seed)
    if embedded:
        network = embedded.head()
    else:
        network = plan.network()
        set_precision(network, precision_policy(options, backend.accelerator))
        backend.adapt(network)
    optimizer = Optimizer(network, schedule, options, plan.recipe.beta_1, plan.encoder_share(schedule.peak))
    model = Learner(network, plan.task.logit_shift(plan.drawn))
    losses = training_losses(plan.task, options.label_smoothing, bool(options.mixup))
    model.compile(optimizer, losses, auto_scale_loss=False)
    return model


def _batches(plan: Plan, monitor: Monitor, size: int) -> tf.data.Dataset:
    backend, per_step = monitor.backend, monitor.batch_size // monitor.backend.hosts
    per_epoch, first = monitor.schedule.steps_per_epoch * per_step, monitor.progress.step * per_step
    options, seed = plan.options, plan.options.seed + backend.host
    how = Sampling(
        per_epoch,
        first,
        seed,
        backend.host,
        backend.hosts,
        plan.copies,
        augments=bool(options.augment),
        moves=plan.task.moves_image,
        may_keep=not remote_tpu(options),
        stays_here=not remote_tpu(options),
    )
    examples = plan.preprocessing.supply(plan.dataset, plan.training, plan.stored).training(how)
    if options.mixup:
        examples = mixed(examples, options.mixup, per_step, first, seed)
    # `repeat` never happens, but tells TensorFlow that no batch can be short, which keeps shapes static.
    batches = examples.batch(size, drop_remainder=True).repeat().prefetch(2 * per_step // size)
    return monitor.wait_clock.watch(batches) if monitor.wait_clock else batches


def _save(plan: Plan, monitor: Monitor, network: keras.Model, intervals: dict[str, Interval]) -> None:
    progress, folders = monitor.progress, monitor.folders
    manifest, schema, earlier = plan.dataset.manifest, plan.dataset.schema, plan.earlier
    checksum = save_network(network, folders.model)  # first: until the card follows, readers take the copy in previous/
    write_history(storage.join(folders.model, HISTORY), progress.history)
    if TOKENIZER in manifest.attachments:
        tokenizer = plan.stored.tokenizer or plan.dataset.attachment(TOKENIZER)
        storage.write_bytes(storage.join(folders.model, TOKENIZER), tokenizer)
    groups = {"training": groups_in(plan.dataset, plan.training)}
    if plan.validation:
        groups["validation"] = groups_in(plan.dataset, [plan.validation])[plan.held_out.scores]
    family = plan.transformer.config["model_type"] if plan.transformer else None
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
        metrics=progress.scores(plan.options.keeps_best),
        network_crc32c=checksum,
        versions=library_versions(),
        schema=schema,
        statistics=plan.task.statistics,
        thresholds=dict.fromkeys(["record", *schema.units], plan.task.thresholds) if plan.task.thresholds else {},
        modalities=modalities_in(plan.dataset.index(["modality", "hounsfield"], plan.training)),
        saw=likeness.saw_in(plan.preprocessing, schema, plan.dataset.examples(likeness.COLUMNS, plan.splits)),
        seen_crc32c=Seen.of(
            plan.dataset, plan.training, plan.validation, plan.held_out, earlier.seen if earlier else None
        ).write(folders.model),
        training_fingerprint=manifest.training_fingerprint,
        run=progress.identity.get("run"),
        transformer=earlier.card.transformer if earlier else family,
        started_from=earlier.lineage if earlier else None,
        intervals=intervals,
        cohort={use: (len(own), len(np.unique(own))) for use, own in groups.items()},
    )
    write_document(storage.join(folders.model, CARD), card)
