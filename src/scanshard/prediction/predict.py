"""`predict`: from models and a dataset, or raw input, to predictions, a submission and metrics."""

import json
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, Unpack

import numpy as np

from scanshard import storage
from scanshard.config.keywords import PredictKeywords
from scanshard.config.options import PredictOptions
from scanshard.config.validation import parse_options
from scanshard.console import counted, log
from scanshard.errors import ScanshardError
from scanshard.hashing import fingerprint
from scanshard.prediction import results
from scanshard.prediction.ensemble import Member, open_ensemble
from scanshard.prediction.inputs import DatasetInput, Input, RawInput, open_input, require_fit
from scanshard.prediction.parts import FOLDER, Parts
from scanshard.shards.manifest import MANIFEST, REJECTS
from scanshard.shards.summary import report_rejects
from scanshard.training import devices
from scanshard.training.card import CARD, NETWORK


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
    if any(storage.exists(storage.join(out, name)) for name in (MANIFEST, CARD)):
        raise ScanshardError(f"{out} holds a dataset or a model. Give the predictions a folder of their own.")
    input = open_input(storage.absolute(dataset), out, members, checked)
    for member in members:
        require_fit(member, input)
    devices.require_reachable(input.name, checked)
    backend = devices.start(checked)
    from scanshard.prediction.classification import has_exam_stage
    from scanshard.prediction.inference import infer
    from scanshard.training.networks import precision_policy

    embed = has_exam_stage(members, input)
    networks = [(storage.stat(storage.join(each.folder, NETWORK)), each.card.model_dump()) for each in members]
    chunks = [chunk.name for chunk in input.chunks]
    precision = precision_policy(checked, backend.accelerator)
    parts = Parts(
        out, fingerprint([networks, input.fingerprint, chunks, checked.flips, embed, precision, backend.name])
    )
    was_ours = bool(storage.list_files(storage.join(out, FOLDER)))
    with storage.exclusive(storage.join(out, FOLDER, "lock"), out) if backend.host == 0 else nullcontext():
        if backend.host == 0:
            parts.delete_stale()
            storage.delete(storage.join(out, name) for name in results.FILES)
            slides = storage.join(out, results.SLIDES_FOLDER)
            storage.delete(
                storage.join(slides, f.path)
                for f in storage.list_files(slides)
                if was_ours and f.path.endswith((".png", ".geojson"))
            )
        infer(members, input, parts, backend, checked, embed=embed)
        backend.sum_over_hosts(np.zeros(1, np.float32))  # all parts are written
        metrics = _write_results(out, members, input, parts) if backend.host == 0 else {}
        backend.sum_over_hosts(np.zeros(1, np.float32))  # a job ends when its first host does
    return metrics


def _write_results(out: str, members: Sequence[Member], input: Input, parts: Parts) -> dict[str, Any]:
    from scanshard.prediction.classification import write_classes
    from scanshard.prediction.segmentation import write_masks
    from scanshard.reports.predictions import write_prediction_report

    card = members[0].card
    rows, rejects = parts.collect([chunk.name for chunk in input.chunks])
    rejects = sorted([*input.rejects, *rejects], key=lambda reject: reject.path)
    if isinstance(input, RawInput):
        report_rejects(storage.join(out, REJECTS), rejects)
    if not len(rows):
        raise ScanshardError(f"Nothing in {input.name} could be read. {storage.join(out, REJECTS)} gives each reason.")
    found = (
        write_masks(out, rows, parts, input)
        if card.task == "segment"
        else write_classes(out, rows, rejects, input, members)
    )
    if found.metrics:
        storage.write_text(storage.join(out, results.METRICS), json.dumps(found.metrics, indent=1) + "\n")
    dataset = input.dataset if isinstance(input, DatasetInput) else None
    write_prediction_report(
        storage.join(out, results.REPORT), found, [member.card for member in members], input.name, dataset
    )
    log.info("Wrote predictions for %s to %s. Their report is %s.", counted(len(rows), "record"), out, results.REPORT)
    if scores := {name: value for name, value in found.metrics.items() if isinstance(value, float)}:
        log.info("  %s", "  ".join(f"{name} {value:.4f}" for name, value in scores.items()))
    return found.metrics
