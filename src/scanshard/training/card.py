"""A model's folder, and `model.json`: all that is needed to use the network beside it."""

from importlib import metadata
from typing import Any, Literal

import google_crc32c
from pydantic import BaseModel

from scanshard import storage
from scanshard.feeding.preprocessing import Preprocessing
from scanshard.storage.documents import read_document
from scanshard.support.errors import ScanshardError

FORMAT_VERSION = 1
CARD = "model.json"
NETWORK = "model.keras"
HISTORY = "history.csv"
REPORT = "report.html"

Task = Literal["classify", "segment"]


class ModelCard(BaseModel):
    """The content of a model's `model.json`."""

    format_version: int
    model: str
    task: Task
    kind: str
    classes: list[str]
    preprocessing: Preprocessing
    dataset_fingerprint: str
    dataset_options: dict[str, Any]
    trained_on: list[str]
    validated_on: str | None
    class_shares: list[float]  # true prevalence in the training data, for the constant baseline
    exam_shares: dict[str, float]  # RSNA: the same for each exam label
    options: dict[str, Any]
    steps: int
    metrics: dict[str, float]  # of the saved epoch
    network_crc32c: int
    versions: dict[str, str]


def read_card(folder: str) -> ModelCard:
    path = storage.join(folder, CARD)
    if not storage.exists(path):
        raise ScanshardError(
            f"{folder} holds no finished model: it has no {CARD}. Check the path, or let `scanshard train` finish."
        )
    return read_document(path, ModelCard, FORMAT_VERSION, "Run `scanshard train` again.")


def is_intact(folder: str) -> bool:
    path = storage.join(folder, NETWORK)
    return storage.exists(path) and google_crc32c.value(storage.read_bytes(path)) == read_card(folder).network_crc32c


def library_versions() -> dict[str, str]:
    names = {"scanshard", "keras", "tensorflow", "tensorflow-cpu", "tensorflow-tpu", "jax", "numpy"}
    versions = {}
    for name in sorted(names):
        try:
            versions[name] = metadata.version(name)
        except metadata.PackageNotFoundError:
            continue
    return versions
