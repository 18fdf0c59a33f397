"""`train_exams`: adds the second stage to a trained slice model."""

from typing import Unpack

import numpy as np

from scanshard.prediction.decoders import embedding_key
from scanshard.prediction.ensemble import Member
from scanshard.prediction.inference import infer
from scanshard.prediction.inputs import DatasetInput, require_fit
from scanshard.prediction.parts import Parts
from scanshard.results.reports.summaries import spelled_scores
from scanshard.shards.dataset import Dataset
from scanshard.shards.drawings import PARTS_FOLDER
from scanshard.support import storage
from scanshard.support.config.keywords import ExamKeywords
from scanshard.support.config.options import ExamOptions, affecting
from scanshard.support.config.validation import parse_options
from scanshard.support.hashing import fingerprint
from scanshard.support.host import process_settings
from scanshard.support.messages import log
from scanshard.support.storage.documents import write_document
from scanshard.training import devices
from scanshard.training.backends import Backend, wait_for_hosts
from scanshard.training.card import CARD, read_card
from scanshard.training.chunk_store import MAP_COLUMNS
from scanshard.training.exam_plan import exam_splits
from scanshard.training.folders import Folders
from scanshard.training.stage_cards import EXAMS, FORMAT_VERSION, ExamCard, read_exam_card


@process_settings()
def train_exams(
    dataset: storage.AnyPath, model_dir: storage.AnyPath, **options: Unpack[ExamKeywords]
) -> ExamCard | None:
    """Train RSNA's second stage on the embeddings of the slice model in `model_dir`, and store it there.

    `predict` then uses it. `options` are the command's flags. Hosts other than the first return None.
    """
    checked = parse_options(ExamOptions, options)
    folder = storage.absolute(model_dir)
    card = add_exam_stage(Dataset.open(dataset), folder, checked)
    return card and card.displayed_as(f"The exam stage in {folder}\n  {spelled_scores(card.metrics)}")


def add_exam_stage(data: Dataset, folder: str, checked: ExamOptions, backend: Backend | None = None) -> ExamCard | None:
    """Starts the devices itself, unless it is given a `backend`."""
    member, out = Member(folder, read_card(folder)), storage.join(folder, EXAMS)
    splits = exam_splits(data, folder, member.card)
    settings = affecting(checked, "run")
    existing = read_exam_card(folder, member.card, warn=False)
    if existing and existing.options == settings and existing.dataset_fingerprint in data.manifest.fingerprints:
        log.info("%s is up to date.", out)
        return existing

    input = DatasetInput(data, splits)
    require_fit(member, input)
    devices.require_reachable(data.folder, checked)
    backend = backend or devices.start(checked)
    from scanshard.prediction.keras_runtime import KerasRuntime
    from scanshard.training.exams import fit_exams
    from scanshard.training.networks import save_network

    key = fingerprint([member.card.network_crc32c, input.key, checked.precision])
    parts = Parts(out, key)
    infer([member], input, parts, KerasRuntime(backend, checked), "exam")
    wait_for_hosts(backend)
    card = None
    if backend.host == 0:
        rows = parts.collect([chunk.name for chunk in input.chunks])[0]
        features = np.stack([parts.read_map(row)[embedding_key(0)] for row in rows.select(MAP_COLUMNS).to_pylist()])
        storage.delete([storage.join(out, CARD)])
        folders = Folders(out, storage.join(out, PARTS_FOLDER, "checkpoints"), storage.join(out, "logs"))
        identity = {"embeddings": key, **settings}
        network, progress = fit_exams(rows, features, member.card.validated_on, checked, backend, folders, identity)
        card = ExamCard(
            format_version=FORMAT_VERSION,
            slice_network_crc32c=member.card.network_crc32c,
            dataset_fingerprint=data.manifest.training_fingerprint or data.manifest.fingerprint,
            length=network.input_shape[0][1],
            features=features.shape[1],
            options=settings,
            metrics=progress.scores(checked.epochs),
            network_crc32c=save_network(network, out),
        )
        write_document(storage.join(out, CARD), card)
        parts.delete_all()
        log.info("Wrote the exam stage to %s.", out)
    wait_for_hosts(backend)
    return card
