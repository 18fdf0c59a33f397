"""The cards of a model's second stages, which read its embeddings. Each lies in a folder inside the model's."""

from typing import Any, Literal, TypeVar

from pydantic import BaseModel

from scanshard.support import storage
from scanshard.support.config.options import UnitName
from scanshard.support.displayed import Document
from scanshard.support.messages import log
from scanshard.support.storage.documents import read_document
from scanshard.tasks.base import Statistics
from scanshard.training.card import CARD, ModelCard

FORMAT_VERSION = 1
POOLING, EXAMS = "pooling", "exams"  # the folders

Embed = Literal["whole", "exam"] | None  # which embedding a second stage reads
Card = TypeVar("Card", bound=BaseModel)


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
    found = _read(storage.join(model_folder, POOLING, CARD), PoolingCard, "train")
    return found if found and found.record_network_crc32c == card.network_crc32c else None


def read_exam_card(model_folder: str, card: ModelCard, *, warn: bool = True) -> ExamCard | None:
    """RSNA's exam stage that belongs to this slice model, if there is one."""
    found = _read(path := storage.join(model_folder, EXAMS, CARD), ExamCard, "train-exams")
    if found is None or found.slice_network_crc32c == card.network_crc32c:
        return found
    if warn:
        log.warning(
            "%s was trained on an earlier slice model, and is not used. Run `scanshard train-exams` again.", path
        )
    return None


def _read(path: str, card: type[Card], command: str) -> Card | None:
    remedy = f"Run `scanshard {command}` again."
    return read_document(path, card, FORMAT_VERSION, remedy) if storage.exists(path) else None
