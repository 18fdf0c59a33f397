"""`predict`: from models and a dataset, or raw input, to predictions, a submission and metrics."""

import dataclasses
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, Unpack

from scanshard.prediction.decoders import decoder_for
from scanshard.prediction.embedded_input import EmbeddedInput, embeddings_at_hand
from scanshard.prediction.ensemble import Member, open_ensemble, pooled_unit
from scanshard.prediction.explaining import require_explainable
from scanshard.prediction.inference import infer
from scanshard.prediction.inputs import DatasetInput, Input, is_dataset, refuse_raw_options, require_fit
from scanshard.prediction.lazy_runtime import runtime_for
from scanshard.prediction.night import Night
from scanshard.prediction.piece_store import PieceStore
from scanshard.prediction.runtime import Runtime, require_runnable
from scanshard.results.base import Exporter, Request
from scanshard.results.competitions import exporter_for
from scanshard.results.files import is_result, refuse_foreign_files
from scanshard.results.nightly import write_night
from scanshard.results.writing import write_results
from scanshard.shards.dataset import Dataset
from scanshard.shards.destination import require_unedited_table
from scanshard.shards.drawings import PARTS_FOLDER
from scanshard.shards.manifest import MANIFEST
from scanshard.support import storage
from scanshard.support.config.keywords import PredictKeywords
from scanshard.support.config.options import RAW_OPTIONS, PredictOptions, affecting
from scanshard.support.config.validation import parse_options
from scanshard.support.errors import ScanshardError, some_of
from scanshard.support.hashing import fingerprint
from scanshard.support.host import process_settings
from scanshard.support.messages import log
from scanshard.tasks.own import with_own
from scanshard.training import devices
from scanshard.training.card import CARD, PACKAGE
from scanshard.training.chunk_store import Parts
from scanshard.training.seen import has_labelled_test


@process_settings()
def predict(
    model_dir: storage.AnyPath | Sequence[storage.AnyPath],
    dataset: storage.AnyPath,
    out: storage.AnyPath,
    **options: Unpack[PredictKeywords],
) -> dict[str, Any]:
    """Predict each record of a dataset, or of raw input, averaging if there are several models.

    `options` are the command's flags. Returns the metrics, which are empty without labels.
    """
    return _run(*_prepared(model_dir, dataset, out, parse_options(PredictOptions, options)))


def predict_as_rivals(
    model: str, rival: str, dataset: str, outs: Sequence[str], options: PredictOptions, of_rival: dict[str, Any]
) -> list[dict[str, Any]]:
    """Scores two models on those of the first one's held-out cases that neither has seen.

    `of_rival` are the options in which the second differs.
    """
    data, found = Dataset.open(dataset), []
    held_out = {member.card.validated_on for member in open_ensemble(model)} | {
        "test" if has_labelled_test(data) else None
    }
    asked = dataclasses.replace(options, split="all", any_input=True)
    for own, other, out in zip((model, rival), (rival, model), outs, strict=True):
        input = DatasetInput(data, [name for name in data.manifest.splits if name in held_out])
        input.rivals = open_ensemble(other)
        request, exporter, key = _prepared(own, dataset, out, asked, input)
        found.append(_run(request, exporter, key))
        asked = dataclasses.replace(request.options, **of_rival)
    return found


def _run(request: Request, exporter: Exporter, key: str) -> dict[str, Any]:
    input, checked, stage = request.input, request.options, request.options.stage
    if stage == "results":
        _require_outputs(request, key)
    else:
        devices.require_reachable(input.name, checked)
    runtime = _runtime_for(request)
    if isinstance(input, Night):
        parts: Parts = input.store
    else:
        parts = Parts(request.out, key, None if stage == "results" else f"-{runtime.backend}-{runtime.precision}")
    is_first, metrics = runtime.host == 0, {}
    with storage.exclusive(request.path(f"{PARTS_FOLDER}/lock"), request.out) if is_first else nullcontext():
        if is_first:
            input.begin(parts, is_running=stage != "results")
        if stage != "results":
            runtime.wait_for_hosts()  # the folder is ours
            infer(request.members, input, parts, runtime, exporter.embed(request))
            runtime.wait_for_hosts()  # all parts are written
            if is_first:
                input.end()
        if is_first and stage != "outputs":
            metrics = _write(request, exporter, parts, runtime)
        runtime.wait_for_hosts()  # a job ends when its first host does
    return metrics


@process_settings()
def has_work(
    model_dir: storage.AnyPath | Sequence[storage.AnyPath],
    dataset: storage.AnyPath,
    out: storage.AnyPath,
    **options: Unpack[PredictKeywords],
) -> bool:
    """Whether `predict --stage outputs` would run a model on anything. It writes nothing, and needs no TensorFlow."""
    checked = dataclasses.replace(parse_options(PredictOptions, options), stage="outputs")
    request, _, key = _prepared(model_dir, dataset, out, checked)
    if isinstance(request.input, Night):
        return bool(request.input.pending)
    return bool(_lacking(request, key))


def _prepared(
    model_dir: storage.AnyPath | Sequence[storage.AnyPath],
    dataset: storage.AnyPath,
    out: storage.AnyPath,
    checked: PredictOptions,
    input: Input | None = None,
) -> tuple[Request, Exporter, str]:
    members, out = open_ensemble(model_dir), storage.absolute(out)
    pooled = pooled_unit(members)
    require_runnable(members[0], checked)
    if pooled and checked.by not in (None, pooled) and not checked.any_input:
        raise ScanshardError(
            f"{members[0].folder} learnt to pool the records of a {pooled}, not of a {checked.by}. "
            "Leave out --by, or add --any-input."
        )
    if any(storage.exists(storage.join(out, name)) for name in (MANIFEST, CARD, PACKAGE)):
        raise ScanshardError(f"{out} holds a dataset or a model. Give the predictions a folder of their own.")
    refuse_foreign_files(out)
    input = input or _open_input(storage.absolute(dataset), out, members, checked)
    input.shares_ids = not checked.new_patients
    exporter = exporter_for(input.kind, members[0].schema)
    if isinstance(input, EmbeddedInput):
        checked = dataclasses.replace(checked, embeddings=input.folder)
    checked = dataclasses.replace(checked, by=checked.by or pooled or exporter.unit_of(members[0], input))
    request = Request(members, input, checked, out)
    _check_models(request)
    exporter.check(request)
    embed = exporter.embed(request)
    models = [each.packaged or each.card.model_dump() for each in members]
    key = fingerprint([models, input.key, affecting(checked, "outputs"), embed])
    if isinstance(input, Night):
        input.open(PieceStore(out, key))
    return request, exporter, key


def _check_models(request: Request) -> None:
    """Refuses models that do not suit the input, the options or each other, before any of them runs."""
    members, options = request.members, request.options
    for member in members:
        member.require_intact()
        require_fit(member, request.input, insists=options.any_input)
        if options.explain:
            require_explainable(member)
    decoder_for(members[0].schema, request.input.schema).check(members)
    with_own(members[0].task, options.task)
    if options.flips and not members[0].schema.input.flipped_axes:
        log.info("--flips changes nothing here: only 2-D images whose left and right are alike are mirrored.")


def _runtime_for(request: Request) -> Runtime:
    """A night with nothing to run starts no backend, unless other hosts are waiting for this one."""
    options, input = request.options, request.input
    is_needed = not isinstance(input, Night) or (
        options.stage != "results" and (bool(input.pending) or devices.may_have_other_hosts(options))
    )
    return runtime_for(request.members, options, starts=is_needed)


def _write(request: Request, exporter: Exporter, parts: Parts, runtime: Runtime) -> dict[str, Any]:
    if isinstance(request.input, Night):
        return write_night(request, exporter, request.input, runtime)
    return write_results(request, exporter, parts, runtime)


def _lacking(request: Request, key: str) -> list[str]:
    if isinstance(request.input, Night):
        return request.input.lacking
    parts = Parts(request.out, key, None)
    written = parts.written()
    return sorted(chunk.name for chunk in request.input.chunks if parts.file_of(chunk.name) not in written)


def _require_outputs(request: Request, key: str) -> None:
    if missing := _lacking(request, key):
        raise ScanshardError(
            f"{request.out} lacks this model's outputs for {some_of(missing)}. Run `predict --stage outputs` first."
        )


def _open_input(path: str, out: str, members: Sequence[Member], options: PredictOptions) -> Input:
    if options.embeddings and (options.flips or not is_dataset(path)):
        raise ScanshardError("--embeddings are those of a dataset as it is, with no --flips. Leave the option out.")
    if is_dataset(path):
        refuse_raw_options(options, (*RAW_OPTIONS, "convert"), path)
        dataset = Dataset.open(path)
        splits, stored = _splits(dataset, members, options.split), options.embeddings
        is_as_trained = not options.flips and options.precision == "auto"
        if not stored and is_as_trained and (stored := embeddings_at_hand(dataset, splits, members)):
            log.info("The frozen encoder need not run, since its embeddings are in %s.", stored)
        return EmbeddedInput(dataset, splits, stored, members) if stored else DatasetInput(dataset, splits)
    input = Night(path, out, members, options, is_result)
    require_unedited_table(input.tonight.converting)
    return input


def _splits(dataset: Dataset, members: Sequence[Member], split: str | None) -> list[str]:
    present = list(dataset.manifest.splits)
    held_out = [name for name in present if name in {member.card.validated_on for member in members}]
    if split is None:
        is_training_data = any(member.was_trained_from(dataset.manifest.fingerprints) for member in members)
        held_out = held_out if is_training_data else []
        if "test" in present:  # folds give a score of their own, and a search's winner must get one
            is_wanted = len(held_out) > 1 or (members[0].card.options.get("trial") and not has_labelled_test(dataset))
            return ["test", *held_out] if is_wanted else ["test"]
        return held_out or present
    return present if split == "all" else held_out if split == "validation" and held_out else [split]
