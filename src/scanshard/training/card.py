"""A model's folder, and `model.json`: all that is needed to use the network beside it."""

from collections.abc import Collection
from importlib import metadata
from typing import Any

from pydantic import ConfigDict, Field

from scanshard.feeding.adapters import AnyPreprocessing
from scanshard.fields.schema import Schema
from scanshard.shards.upgrade import schema_of_model
from scanshard.support import storage
from scanshard.support.displayed import Document
from scanshard.support.errors import ScanshardError
from scanshard.support.storage.documents import read_document
from scanshard.tasks import task_for
from scanshard.tasks.base import Statistics, Task

FORMAT_VERSION = 3
CARD = "model.json"
NETWORK = "model.keras"
HISTORY = "history.csv"
REPORT = "report.html"
PREVIOUS = "previous"  # the folder that keeps the model before


class ModelCard(Document):
    """The content of a model's `model.json`."""

    model_config = ConfigDict(serialize_by_alias=True)

    format_version: int
    model: str
    task: str  # as in `ModelSpec`
    kind: str
    classes: list[str]
    preprocessing: AnyPreprocessing
    dataset_fingerprint: str
    dataset_options: dict[str, Any]
    trained_on: list[str]
    validated_on: str | None
    class_shares: list[float]  # true prevalence in the training data, for the constant baseline
    exam_shares: dict[str, float]  # the same for each of the schema's `study_labels`
    options: dict[str, Any]
    steps: int
    metrics: dict[str, float]  # of the saved epoch
    network_crc32c: int
    versions: dict[str, str]
    record_schema: Schema | None = Field(None, alias="schema")  # of the training data; the first release wrote none
    statistics: Statistics = Field({})  # of the training labels
    thresholds: dict[str, list[float]] = Field({})  # chosen on the validation split, for records and for each unit
    modalities: list[str] = Field([])  # of the training images
    seen_crc32c: int | None = None
    training_fingerprint: str | None = None  # of the dataset without its test split
    run: str | None = None  # tells apart the runs that have used this folder
    transformer: str | None = None  # the family of a pretrained one


def was_trained_from(card: ModelCard, fingerprints: Collection[str]) -> bool:
    """Whether a dataset that has these fingerprints is the one that the model's splits were taken from."""
    return card.dataset_fingerprint in fingerprints or card.training_fingerprint in fingerprints


def schema_of(card: ModelCard) -> Schema:
    return card.record_schema or schema_of_model(card.model_dump())


def task_of(card: ModelCard) -> Task:
    return task_for(schema_of(card).target, card.statistics or {"shares": card.class_shares})


def read_card(folder: str) -> ModelCard:
    path = storage.join(folder, CARD)
    if not storage.exists(path):
        raise ScanshardError(
            f"{folder} holds no finished model: it has no {CARD}. Check the path, or let `scanshard train` finish."
        )
    return read_document(path, ModelCard, FORMAT_VERSION, "Run `scanshard train` again.")


def is_intact(folder: str) -> bool:
    """Whether the folder holds a finished model whose network is the one that its card describes."""
    path = storage.join(folder, NETWORK)
    is_there = storage.exists(storage.join(folder, CARD)) and storage.exists(path)
    return is_there and storage.checksum(path) == read_card(folder).network_crc32c


def require_intact(folder: str, crc32c: int) -> None:
    path = storage.join(folder, NETWORK)
    if storage.checksum(path) != crc32c:
        raise ScanshardError(
            f"{path} fails the checksum in the {CARD} beside it. "
            "It is not the file that `train` wrote: copy it again, or rerun `scanshard train`."
        )


def library_versions() -> dict[str, str]:
    names = {"scanshard", "keras", "tensorflow", "tensorflow-cpu", "tensorflow-tpu", "jax", "numpy"}
    versions = {}
    for name in sorted(names):
        try:
            versions[name] = metadata.version(name)
        except metadata.PackageNotFoundError:
            continue
    return versions
