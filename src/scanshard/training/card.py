"""A model's folder, and each `model.json` in it: all that is needed to use the network beside it."""

import posixpath
from collections.abc import Sequence
from contextlib import suppress
from importlib import metadata
from typing import Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field

from scanshard.feeding.adapters import AnyPreprocessing
from scanshard.feeding.likeness import Saw
from scanshard.fields.schema import Schema
from scanshard.support import storage
from scanshard.support.config.options import UnitName
from scanshard.support.displayed import Document
from scanshard.support.errors import ScanshardError
from scanshard.support.hashing import fingerprint
from scanshard.support.messages import log
from scanshard.support.storage.documents import read_document
from scanshard.tasks.base import Statistics

FORMAT_VERSION = 3
CARD = "model.json"
NETWORK = "model.keras"
PACKAGE = "package.json"  # in place of the card, if the folder is a package
HISTORY = "history.csv"
REPORT = "report.html"
STAGE_VERSION = 1  # of a second stage's card
POOLING, EXAMS = "pooling", "exams"  # the folders of the second stages, inside the model's

Embed = Literal["whole", "exam"] | None  # which embedding a second stage reads
Card = TypeVar("Card", bound=BaseModel)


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
    thresholds: dict[str, list[float]] = Field({})  # for records and each unit; prediction takes the task's
    modalities: list[str] = Field([])  # of the training images
    saw: Saw | None = None  # what its examples were like; earlier releases kept only the modalities
    seen_crc32c: int | None = None
    training_fingerprint: str | None = None  # of the dataset without its test split
    run: str | None = None  # tells apart the runs that have used this folder
    transformer: str | None = None  # the family of a pretrained one
    encoder: str | None = None  # the key of the frozen one, if only a head was trained on its embeddings
    intervals: dict[str, tuple[float, float]] = Field({})  # of the validation metrics, at 95%
    cohort: dict[str, tuple[int, int]] = Field({})  # the examples and the groups of training and of validation
    started_from: str | None = None  # the trained model that it was fine-tuned from


def read_card(folder: str) -> ModelCard:
    path = storage.join(folder, CARD)
    if not storage.exists(path):
        raise ScanshardError(
            f"{folder} holds no finished model: it has no {CARD}. Check the path, or let `scanshard train` finish."
        )
    return read_document(path, ModelCard, FORMAT_VERSION, "Run `scanshard train` again.")


def short_name(cards: Sequence[Any]) -> str:
    """A name for some models and their second stages, which changes with any of their weights."""
    return f"{posixpath.basename(cards[0].model)}-{fingerprint([own.network_crc32c for own in cards if own])[:8]}"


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
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions


class PoolingCard(BaseModel):
    """The content of `pooling/model.json`."""

    format_version: int
    record_network_crc32c: int  # of the model whose embeddings it reads
    unit: UnitName
    ordered: bool
    folder_depth: int = 0  # if each unit was one folder: how many levels above its files
    width: int  # of an embedding
    statistics: Statistics  # of the training units' labels
    thresholds: list[float]
    options: dict[str, Any]
    steps: int
    metrics: dict[str, float]
    network_crc32c: int
    intervals: dict[str, tuple[float, float]] = Field({})


class ExamCard(Document):
    """The content of `exams/model.json`."""

    format_version: int
    slice_network_crc32c: int  # of the model whose embeddings it reads
    dataset_fingerprint: str
    length: int  # steps of its input
    features: int  # for each slice: the logit, then the embedding
    options: dict[str, Any]
    metrics: dict[str, float]
    network_crc32c: int


def read_pooling_card(model_folder: str, card: ModelCard) -> PoolingCard | None:
    """The pooling that belongs to this model, if it was trained with `--by`."""
    found = _read_stage(storage.join(model_folder, POOLING, CARD), PoolingCard, "train")
    return found if found and found.record_network_crc32c == card.network_crc32c else None


def read_exam_card(model_folder: str, card: ModelCard, *, warn: bool = True) -> ExamCard | None:
    """RSNA's exam stage that belongs to this slice model, if there is one."""
    found = _read_stage(path := storage.join(model_folder, EXAMS, CARD), ExamCard, "train-exams")
    if found is None or found.slice_network_crc32c == card.network_crc32c:
        return found
    if warn:
        log.warning(
            "%s was trained on an earlier slice model, and is not used. Run `scanshard train-exams` again.", path
        )
    return None


def _read_stage(path: str, card: type[Card], command: str) -> Card | None:
    remedy = f"Run `scanshard {command}` again."
    return read_document(path, card, STAGE_VERSION, remedy) if storage.exists(path) else None
