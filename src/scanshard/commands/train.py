"""`train` and `train_exams`: from a dataset to a model's folder, and to the second stage in it."""

import dataclasses
from contextlib import nullcontext
from typing import Any, Unpack, cast

import numpy as np

from scanshard.prediction.decoders import embedding_key
from scanshard.prediction.embedding import embed_into
from scanshard.prediction.ensemble import Member
from scanshard.prediction.inference import infer
from scanshard.prediction.inputs import DatasetInput, require_fit
from scanshard.prediction.lazy_runtime import embedding_runtime
from scanshard.results.reports.summaries import displayed_model, spelled_scores
from scanshard.shards.dataset import Dataset
from scanshard.shards.drawings import PARTS_FOLDER
from scanshard.support import storage
from scanshard.support.config.keywords import ExamKeywords, TrainKeywords
from scanshard.support.config.options import ExamOptions, TrainOptions, affecting
from scanshard.support.config.validation import parse_options
from scanshard.support.errors import ScanshardError
from scanshard.support.hashing import fingerprint
from scanshard.support.host import process_settings
from scanshard.support.messages import log
from scanshard.support.storage.documents import write_document
from scanshard.training import devices
from scanshard.training.backends import Backend, SingleDevice
from scanshard.training.card import (
    CARD,
    EXAMS,
    POOLING,
    REPORT,
    STAGE_VERSION,
    ExamCard,
    ModelCard,
    read_card,
    read_exam_card,
)
from scanshard.training.checkpoints import Checkpoints
from scanshard.training.chunk_store import MAP_COLUMNS, Parts
from scanshard.training.embeddings import IN_MODEL, Embeddings
from scanshard.training.encoders import Embedder, pretrained_embedder, trained_embedder
from scanshard.training.exam_plan import (
    asked_exam_stage,
    exam_options_of,
    exam_splits,
    pools_exams,
    require_whole_exams,
)
from scanshard.training.folders import Folders
from scanshard.training.plan import EMBEDS_ONCE, Plan, for_accelerator, make_plan
from scanshard.training.pooling_plan import PoolingPlan, plan_pooling
from scanshard.training.seen import HeldOut


@process_settings()
def train(
    dataset: storage.AnyPath, model_dir: storage.AnyPath | None = None, **options: Unpack[TrainKeywords]
) -> ModelCard:
    """Train a model, resuming from the last checkpoint in `model_dir` if there is one.

    `options` are the command's flags. Returns the content of `model.json`.
    """
    checked = parse_options(TrainOptions, options)
    folders = Folders.of(model_dir)
    if checked.weights == folders.model:
        raise ScanshardError(f"--weights names {folders.model} itself. Give the new model a folder of its own.")
    plan = _continuing(make_plan(Dataset.open(dataset), checked), checked, folders)
    if has_exams := pools_exams(plan.dataset.manifest.kind, checked):
        require_whole_exams(plan.dataset)
    pooling = plan_pooling(plan, plan.options.by) if plan.options.by and not has_exams else None
    exams = asked_exam_stage(plan.dataset, checked)
    folders.refuse_foreign_files()
    devices.require_reachable(plan.dataset.folder, checked)
    backend = devices.start(checked)
    from scanshard.feeding.reading import naming_damage, naming_faults

    lock = storage.exclusive(folders.lock, folders.model)
    with (
        lock if backend.host == 0 else nullcontext(),
        naming_damage(plan.dataset, plan.dataset.manifest.shards),
        naming_faults(),
    ):
        card = _fit_stages(for_accelerator(plan, backend.accelerator), pooling, backend, folders)
        if has_exams:
            _add_exam_stage(plan.dataset, folders.model, *exam_options_of(checked), backend)
        elif exams:
            _add_exam_stage(plan.dataset, folders.model, exams, {}, backend)
    return displayed_model(card, folders.model)


def _continuing(plan: Plan, asked: TrainOptions, folders: Folders) -> Plan:
    """Adapts the plan to resume a frozen run of the first release, which ran the encoder at every step."""
    may_be_one = plan.embeds_once and not (asked.overwrite or asked.embeddings)
    checkpoint = Checkpoints(folders.checkpoints).latest() if may_be_one else None
    if checkpoint is None or EMBEDS_ONCE in (before := checkpoint.progress.identity) or not before.get("freeze"):
        return plan
    options = dataclasses.replace(plan.options, augment=asked.augment is not False)
    return dataclasses.replace(plan, options=options, embeds_once=False)


def _fit_stages(plan: Plan, pooling: PoolingPlan | None, backend: Backend, folders: Folders) -> ModelCard:
    """Fits the model of single records, and then the pooling on its embeddings. A head trains on the first host."""
    from scanshard.results.reports.training import write_training_report
    from scanshard.training.fitting import Embedded, fit
    from scanshard.training.pooling import fit_pooling

    is_first, embeddings, encoder = backend.host == 0, None, None
    if plan.embeds_once:
        if not plan.options.refresh:  # another run's folder is refused before the long part
            identity = plan.identity(plan.batch_size(1, "cpu", warn=False))
            folders.checkpoint_to_resume(identity, plan.options, plan.dataset.manifest.fingerprints)
        frozen = (
            trained_embedder(plan.earlier.folder, plan.earlier.card)
            if plan.earlier
            else pretrained_embedder(
                plan.recipe, plan.spec, plan.preprocessing, plan.stored.tokenizer, plan.transformer, plan.options.seed
            )
        )
        embeddings, encoder = _embeddings(plan, frozen, backend, folders), frozen.key
        if is_first:
            progress, is_new = fit(plan, SingleDevice(backend), folders, Embedded(plan, embeddings))
        backend.wait_for_hosts()
    else:
        progress, is_new = fit(plan, backend, folders)
    card, pooled = read_card(folders.model), None
    if is_first and (card.options.get("by"), card.encoder) != (plan.options.by, encoder):
        if card.options.get("by") != plan.options.by:  # the model of records is the same with and without it
            folders.keep_stage(POOLING)
        card = card.model_copy(update={"options": card.options | {"by": plan.options.by}, "encoder": encoder})
        write_document(storage.join(folders.model, CARD), card)
    if pooling and not plan.embeds_once:
        embeddings = _embeddings(plan, trained_embedder(folders.model, card), backend, folders)
    if is_first:
        if pooling:
            pooled = fit_pooling(plan, pooling, cast(Any, embeddings), card, backend, folders)
        elif storage.exists(stale := storage.join(folders.model, POOLING, CARD)):
            storage.delete([stale])
        write_training_report(storage.join(folders.model, REPORT), card, plan.dataset, progress.history, pooled)
        outcome = f"Wrote the model to {folders.model}." if is_new or pooled else f"{folders.model} is up to date."
        log.info("%s Its curves are in %s.", outcome, REPORT)
    backend.wait_for_hosts()  # a job ends when its first host does
    return card


def _embeddings(plan: Plan, embedder: Embedder, backend: Backend, folders: Folders) -> Any:
    """Returns an embedding for each example of the plan's splits. Hosts other than the first return None."""
    if plan.options.embeddings:
        found = Embeddings.open(plan.options.embeddings)
        if found.card.encoder != embedder.key:
            raise ScanshardError(
                f"{found.folder} was made by {found.card.model}, and {embedder.model} has other weights than that had. "
                "Name the same model, or embed again."
            )
    else:
        out, input = storage.join(folders.model, IN_MODEL), DatasetInput(plan.dataset, plan.splits)
        on_devices = plan.options
        if plan.embeds_once and (on_devices.batch_size or 0) > plan.recipe.batch_size * backend.replicas:
            # A head's batch may be too large for an encoder.
            on_devices = dataclasses.replace(on_devices, batch_size=None)
        runtime = embedding_runtime(embedder, on_devices, lambda: backend)
        found = embed_into(out, embedder, input, runtime, may_replace=True)
    rows = plan.dataset.examples(["id", "digest"], plan.splits)
    return found.of_records(rows, plan.dataset.folder) if backend.host == 0 else None


@process_settings()
def train_exams(
    dataset: storage.AnyPath, model_dir: storage.AnyPath, **options: Unpack[ExamKeywords]
) -> ExamCard | None:
    """Train RSNA's second stage on the embeddings of the slice model in `model_dir`, and store it there.

    `predict` then uses it. `options` are the command's flags. Hosts other than the first return None.
    """
    checked = parse_options(ExamOptions, options)
    folder = storage.absolute(model_dir)
    card = _add_exam_stage(Dataset.open(dataset), folder, checked, {})
    return card and card.displayed_as(f"The exam stage in {folder}\n  {spelled_scores(card.metrics)}")


def _add_exam_stage(
    data: Dataset, folder: str, checked: ExamOptions, recipe: dict[str, Any], backend: Backend | None = None
) -> ExamCard | None:
    """Starts the devices itself, unless it is given a `backend`."""
    member, out = Member(folder, read_card(folder)), storage.join(folder, EXAMS)
    splits = exam_splits(data, folder, member.card)
    settings = affecting(checked, "run") | recipe
    existing = read_exam_card(folder, member.card, warn=False)
    if existing and existing.options == settings and existing.dataset_fingerprint in data.manifest.fingerprints:
        log.info("%s is up to date.", out)
        return existing

    input = DatasetInput(data, splits)
    require_fit(member, input)
    devices.require_reachable(data.folder, checked)
    backend = backend or devices.start(checked)
    from scanshard.prediction.keras_runtime import KerasRuntime
    from scanshard.training.networks import save_network
    from scanshard.training.pooling import fit_exams

    key = fingerprint([member.card.network_crc32c, input.key, checked.precision])
    parts = Parts(out, key)
    infer([member], input, parts, KerasRuntime(backend, checked), "exam")
    backend.wait_for_hosts()
    card = None
    if backend.host == 0:
        rows = parts.collect([chunk.name for chunk in input.chunks])[0]
        features = np.stack([parts.read_map(row)[embedding_key(0)] for row in rows.select(MAP_COLUMNS).to_pylist()])
        Folders.of(folder).keep_stage(EXAMS)
        storage.delete([storage.join(out, CARD)])
        folders = Folders(out, storage.join(out, PARTS_FOLDER, "checkpoints"), storage.join(out, "logs"))
        identity = {"embeddings": key, **settings}
        validation, scoring, choosing = member.card.validated_on, set[str](), set[str]()
        if validation in splits:
            uses = HeldOut.of(
                data,
                member.card.trained_on,
                validation,
                member.card.options,
                member.seen if member.card.started_from else None,
            )
            groups = data.examples(["group"], [validation])["group"]
            scoring, choosing = (set(groups.filter(own).to_pylist()) for own in (uses.scores, uses.chooses))
        held_out = scoring, choosing
        network, progress = fit_exams(rows, features, validation, checked, recipe, held_out, backend, folders, identity)
        card = ExamCard(
            format_version=STAGE_VERSION,
            slice_network_crc32c=member.card.network_crc32c,
            dataset_fingerprint=data.manifest.training_fingerprint or data.manifest.fingerprint,
            length=network.input_shape[0][1],
            features=features.shape[1],
            options=settings,
            metrics=progress.scores(TrainOptions(**recipe).keeps_best),
            network_crc32c=save_network(network, out),
        )
        write_document(storage.join(out, CARD), card)
        parts.delete_all()
        log.info("Wrote the exam stage to %s.", out)
    backend.wait_for_hosts()
    return card
