"""`predict`: from models and a dataset, or raw input, to predictions, a submission and metrics."""

import dataclasses
import json
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Unpack

from scanshard.prediction import results
from scanshard.prediction.cautions import cautions
from scanshard.prediction.ensemble import Member, open_ensemble, pooled_unit, require_same_windows
from scanshard.prediction.explaining import require_explainable
from scanshard.prediction.inputs import DatasetInput, Input, is_dataset, refuse_raw_options, require_fit
from scanshard.prediction.parts import Parts
from scanshard.prediction.raw_input import RawInput
from scanshard.results.competitions import exporter_for
from scanshard.results.exports.base import Exporter, Request
from scanshard.results.exports.showcase import with_explanations
from scanshard.results.reports.summaries import describe_metrics, displayed_prediction
from scanshard.shards.dataset import Dataset
from scanshard.shards.drawings import DRAWINGS, PARTS_FOLDER
from scanshard.shards.manifest import MANIFEST, REJECTS
from scanshard.shards.summary import report_rejects
from scanshard.support import storage
from scanshard.support.config.keywords import PredictKeywords
from scanshard.support.config.options import RAW_OPTIONS, DeviceOptions, PredictOptions, affecting
from scanshard.support.config.validation import parse_options
from scanshard.support.errors import ScanshardError, some_of
from scanshard.support.hashing import fingerprint
from scanshard.support.host import process_settings
from scanshard.support.messages import counted, log
from scanshard.tasks.own import with_own
from scanshard.training import devices
from scanshard.training.backends import wait_for_hosts
from scanshard.training.card import CARD, require_intact, schema_of, task_of, was_trained_from

_WRITTEN = f"{PARTS_FOLDER}/written.json"  # the checksum of each result, by which it is known as ours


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
    checked = parse_options(PredictOptions, options)
    members, out = open_ensemble(model_dir), storage.absolute(out)
    pooled = pooled_unit(members)
    checked = dataclasses.replace(checked, by=checked.by or pooled)
    if any(storage.exists(storage.join(out, name)) for name in (MANIFEST, CARD)):
        raise ScanshardError(f"{out} holds a dataset or a model. Give the predictions a folder of their own.")
    _refuse_foreign_files(out)
    input = _open_input(storage.absolute(dataset), out, members, checked)
    for member in members:
        require_intact(member.folder, member.card.network_crc32c)
        require_fit(member, input)
        require_same_windows(member, members[0])
        if checked.explain:
            require_explainable(member)
    request, schema = Request(members, input, checked, out), schema_of(members[0].card)
    exporter = exporter_for(input.kind, schema)
    with_own(task_of(members[0].card), checked.task)  # so that a wrong name is refused before the model runs
    exporter.check(request)
    if checked.min_size and not (input.schema.slide and schema.target.feature == "mask"):
        raise ScanshardError("--min-size is for masks on the kind `slides`. Leave it out.")
    if checked.flips and schema.input.type != "text" and getattr(schema.input, "flips", "none") == "none":
        log.warning("--flips changes nothing here: the left and right of these images differ, so none is mirrored.")
    embed: Any = "whole" if pooled else "exam" if exporter.needs_embeddings(request) else None
    networks = [each.card.model_dump() for each in members]
    key = fingerprint([networks, input.key, affecting(checked, "outputs"), embed])
    if checked.stage == "results":
        return _write_from_outputs(request, exporter, Parts(out, key, None))
    devices.require_reachable(input.name, checked)
    backend = devices.start(checked)
    from scanshard.prediction.inference import infer
    from scanshard.training.networks import precision_policy

    parts = Parts(out, key, f"-{backend.name}-{precision_policy(checked, backend.accelerator)}")
    with _lock(out) if backend.host == 0 else nullcontext():
        if backend.host == 0:
            parts.claim()
        wait_for_hosts(backend)  # the folder is ours
        infer(members, input, parts, backend, checked, embed=embed)
        wait_for_hosts(backend)  # all parts are written
        writes = backend.host == 0 and checked.stage == "all"
        metrics = _write_results(request, exporter, parts) if writes else {}
        wait_for_hosts(backend)  # a job ends when its first host does
    return metrics


def _lock(out: str) -> AbstractContextManager[None]:
    return storage.exclusive(storage.join(out, PARTS_FOLDER, "lock"), out)


def _write_from_outputs(request: Request, exporter: Exporter, parts: Parts) -> dict[str, Any]:
    if missing := sorted({chunk.name for chunk in request.input.chunks} - parts.finished()):
        raise ScanshardError(
            f"{request.out} lacks this model's outputs for {some_of(missing)}. Run `predict --stage outputs` first."
        )
    devices.start(DeviceOptions(accelerator="cpu"))  # a second stage is a small Keras model
    with _lock(request.out):
        return _write_results(request, exporter, parts)


def _results_in(out: str) -> list[str]:
    """The files that have the names of a prediction's. The report is first, since it says that the rest are whole."""
    paths = (f"{name}/{file.path}" for name in DRAWINGS for file in storage.list_files(storage.join(out, name)))
    drawn = list(filter(results.is_result, paths))
    return [name for name in (*reversed(results.FILES), REJECTS) if storage.exists(storage.join(out, name))] + drawn


def _refuse_foreign_files(out: str) -> None:
    found, record = _results_in(out), storage.join(out, _WRITTEN)
    if storage.exists(record):
        ours = json.loads(storage.read_bytes(record))
        found = [name for name in found if ours.get(name) != storage.checksum(storage.join(out, name))]
    elif storage.holds_anything(storage.join(out, PARTS_FOLDER)):
        found = []  # a prediction that was stopped, or the first release's
    if found:
        raise ScanshardError(
            f"{out} holds files that Scanshard would replace and did not write: {some_of(found)}. "
            "Move them away, or choose another folder."
        )


def _open_input(path: str, out: str, members: Sequence[Member], options: PredictOptions) -> Input:
    if is_dataset(path):
        refuse_raw_options(options, RAW_OPTIONS, path)
        dataset = Dataset.open(path)
        return DatasetInput(dataset, _splits(dataset, members, options.split))
    return RawInput.for_model(path, out, members[0], options, results.is_result)


def _splits(dataset: Dataset, members: Sequence[Member], split: str | None) -> list[str]:
    present = list(dataset.manifest.splits)
    held_out = [name for name in present if name in {member.card.validated_on for member in members}]
    if split is None:
        is_training_data = any(was_trained_from(member.card, dataset.manifest.fingerprints) for member in members)
        splits = ["test"] if "test" in present else held_out if held_out and is_training_data else present
    else:
        splits = present if split == "all" else held_out if split == "validation" and held_out else [split]
    return splits


def _write_results(request: Request, exporter: Exporter, parts: Parts) -> dict[str, Any]:
    from scanshard.results.reports.predictions import write_prediction_report

    out, members, input = request.out, request.members, request.input
    rows, rejects = parts.collect([chunk.name for chunk in input.chunks])
    rejects += input.without_records(rows, rejects) if isinstance(input, RawInput) else []
    rejects = sorted([*input.rejects, *rejects], key=lambda reject: reject.path)
    storage.delete([storage.join(out, _WRITTEN)])
    storage.delete(storage.join(out, name) for name in _results_in(out))  # only now that their successors are at hand
    if isinstance(input, RawInput):
        report_rejects(storage.join(out, REJECTS), rejects)
    if not len(rows):
        raise ScanshardError(f"Nothing in {input.name} could be read. {storage.join(out, REJECTS)} gives each reason.")
    found = exporter.write(request, parts, rows, rejects)
    found = with_explanations(request, found) if request.options.explain else found
    found = dataclasses.replace(found, warnings=[*cautions(members, input, rows), *found.warnings])
    if found.metrics:
        storage.write_text(storage.join(out, results.METRICS), json.dumps(found.metrics, indent=1) + "\n")
    dataset = input.dataset if isinstance(input, DatasetInput) else None
    write_prediction_report(
        storage.join(out, results.REPORT), found, [member.card for member in members], input.name, dataset
    )
    written = {name: storage.checksum(storage.join(out, name)) for name in _results_in(out)}
    storage.write_text(storage.join(out, _WRITTEN), json.dumps(written))
    log.info("Wrote predictions for %s to %s.", counted(len(rows), "case" if found.cases else "record"), out)
    for line in describe_metrics(found.metrics, request.options.by):
        log.info("%s", line)
    if (own_task := members[0].card.options.get("task")) and found.metrics and not request.options.task:
        log.info("The model was trained with a task of your own. For any metrics that it has, add --task %s.", own_task)
    for warning in found.warnings:
        log.warning("%s", warning)
    return displayed_prediction(found.metrics, out, request.options.by)
