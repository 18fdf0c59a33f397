"""Remembers which cloud jobs have run, so that a pipeline with nothing to do queues for no accelerator.

A job is described by JSON text: its `command`, `paths`, `options` and `image`, and the file of its `record`.
A prediction that follows training also names the folder of the `models`.
"""

import json
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from scanshard.prediction.ensemble import open_ensemble, retire_other_models
from scanshard.shards.dataset import Dataset
from scanshard.shards.drawings import PARTS_FOLDER
from scanshard.support import storage
from scanshard.support.errors import ScanshardError
from scanshard.support.hashing import fingerprint
from scanshard.support.messages import log
from scanshard.training import embeddings
from scanshard.training.card import is_intact, read_card, read_exam_card, read_pooling_card
from scanshard.training.checkpoints import Checkpoints
from scanshard.training.chunk_store import PARTS_VERSION
from scanshard.training.folders import Folders


def job_is_needed(job: str) -> bool:
    """Whether anything that the job reads or writes has changed since `record_job`. Pipelines ask this on a CPU.

    If the job's options say `overwrite`, the old checkpoints are deleted now, so that a restarted job keeps its own.
    """
    described = json.loads(job)
    if "models" in described:  # all are trained by now
        retire_other_models(described["models"], described["paths"][0].split(","))
    if described["options"].get("overwrite"):
        if described["command"] != "embed":
            Checkpoints(Folders.of(described["paths"][1]).checkpoints).clear()
        elif found := embeddings.Embeddings.find(described["paths"][2]):
            found.claim(afresh=True)
        return True
    with suppress(ScanshardError):  # whatever is missing, the job will write it or say what is wrong
        if storage.read_bytes(described["record"]).decode() == _state(described):
            log.info("Nothing has changed for %s, so no job is started.", described["command"])
            return False
    return True


def record_job(job: str) -> None:
    """Notes that the job has finished."""
    described = json.loads(job)
    storage.write_text(described["record"], _state(described))


def _state(job: dict[str, Any]) -> str:
    named = [value for value in job["options"].values() if isinstance(value, str) and storage.is_remote(value)]
    named += [storage.join(job["options"]["embeddings"], embeddings.CARD)] if "embeddings" in job["options"] else []
    files = [storage.checksum(path) for path in named if storage.exists(path)]
    return fingerprint([job, files, _STATES[job["command"]](*job["paths"])])


def _of_training(dataset: str, model: str) -> Sequence[Any]:
    manifest = Dataset.open(dataset).manifest
    card = read_card(model)
    stages = [read_pooling_card(model, card), card.options.get("by") and read_exam_card(model, card, warn=False)]
    state = manifest.training_fingerprint or manifest.fingerprint, is_intact(model), card.network_crc32c
    return *state, *(stage.network_crc32c for stage in stages if stage)


def _of_embedding(model: str, dataset: str, out: str) -> Sequence[Any]:
    manifest, found = Dataset.open(dataset).manifest, embeddings.Embeddings.open(out)
    is_trained = found.card.is_trained and read_card(model).network_crc32c
    return manifest.fingerprint, [shard.model_dump() for shard in manifest.shards], is_trained, sorted(found.written())


def _of_exams(dataset: str, model: str) -> Sequence[Any]:
    exams = read_exam_card(model, read_card(model), warn=False)
    return *_of_training(dataset, model), exams and exams.network_crc32c


def _of_prediction(models: str, dataset: str, out: str) -> Sequence[Any]:
    manifest = Dataset.open(dataset).manifest
    cards = [(each.card.model_dump(mode="json"), bool(each.exams)) for each in open_ensemble(models)]
    outputs = [file[:2] for file in storage.list_files(storage.join(out, PARTS_FOLDER)) if "/" in file.path]
    return manifest.fingerprint, [shard.model_dump() for shard in manifest.shards], cards, outputs, PARTS_VERSION


_STATES: dict[str, Any] = {
    "train": _of_training,
    "train-exams": _of_exams,
    "embed": _of_embedding,
    "predict": _of_prediction,
}
