"""Remembers which cloud jobs have run, so that a pipeline with nothing to do queues for no accelerator."""

import json
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from scanshard.commands.predict import has_work
from scanshard.commands.search import FAILURE
from scanshard.shards.dataset import Dataset
from scanshard.support import storage
from scanshard.support.errors import ScanshardError
from scanshard.support.hashing import fingerprint
from scanshard.support.messages import log
from scanshard.training import embeddings
from scanshard.training.card import CARD, is_intact, read_card, read_exam_card, read_pooling_card
from scanshard.training.checkpoints import Checkpoints
from scanshard.training.folders import Folders


class Job(NamedTuple):
    """A command that runs on an accelerator."""

    command: str
    model: str
    dataset: str
    destination: str
    options: dict[str, Any]
    image: str


def is_needed(job: Job, path: str) -> bool:
    """Whether anything that the job reads or writes has changed since `record`. It is described in `path` for that.

    If its options say `overwrite`, the old checkpoints are deleted now, so that a restarted job keeps its own.
    """
    storage.write_text(path, json.dumps(job._asdict()))
    if job.command == "predict":  # whose own store knows what it holds
        has_changed = has_work(job.model, job.dataset, job.destination, **job.options)
    elif has_changed := bool(job.options.get("overwrite")):
        if job.command == "train":
            Checkpoints(Folders.of(job.destination).checkpoints).clear()
        elif found := embeddings.Embeddings.find(job.destination):
            found.claim(afresh=True)
    else:
        has_changed = True
        with suppress(ScanshardError):  # whatever is missing, the job will write it or say what is wrong
            has_changed = storage.read_bytes(f"{path}.done").decode() != _state(job)
    if not has_changed:
        log.info("Nothing has changed for %s, so no job is started.", job.command)
    return has_changed


def record(path: str) -> str:
    """Notes that the job in the file has finished. Returns its destination."""
    job = Job(**json.loads(storage.read_bytes(path)))
    if storage.exists(storage.join(job.destination, FAILURE)):  # a trial, which the next run tries again
        storage.delete([f"{path}.done"])
    else:
        storage.write_text(f"{path}.done", _state(job))
    return job.destination


def _state(job: Job) -> str:
    named = [value for value in job.options.values() if isinstance(value, str) and value.startswith(("/", "gs://"))]
    named += [storage.join(job.options["embeddings"], embeddings.CARD)] if "embeddings" in job.options else []
    named += [storage.join(job.options["weights"], CARD)] if job.options.get("weights") in named else []
    files = [storage.checksum(path) for path in sorted(named) if storage.exists(path)]
    if job.command == "train":
        return fingerprint([job, files, _of_training(job.dataset, job.destination)])
    return fingerprint([job, files, _of_embedding(job.model, job.dataset, job.destination)])


def _of_training(dataset: str, model: str) -> Sequence[Any]:
    manifest = Dataset.open(dataset).manifest
    card = read_card(model)
    stages = [read_pooling_card(model, card), read_exam_card(model, card, warn=False)]
    state = manifest.training_fingerprint or manifest.fingerprint, is_intact(model), card.network_crc32c
    return *state, *(stage.network_crc32c for stage in stages if stage)


def _of_embedding(model: str, dataset: str, out: str) -> Sequence[Any]:
    manifest, found = Dataset.open(dataset).manifest, embeddings.Embeddings.open(out)
    is_trained = found.card.is_trained and read_card(model).network_crc32c
    return manifest.fingerprint, [shard.model_dump() for shard in manifest.shards], is_trained, sorted(found.written())
