"""The files of attention pooling, which lie in a folder inside the model's."""

from typing import Any

from pydantic import BaseModel

from scanshard.support import storage
from scanshard.support.config.options import UnitName
from scanshard.support.storage.documents import read_document
from scanshard.tasks.base import Statistics
from scanshard.training.card import CARD, ModelCard

FORMAT_VERSION = 1
FOLDER = "pooling"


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


def read_pooling_card(model_folder: str, card: ModelCard) -> PoolingCard | None:
    """The pooling that belongs to this model, if it was trained with `--by`."""
    path = storage.join(model_folder, FOLDER, CARD)
    if not storage.exists(path):
        return None
    found = read_document(path, PoolingCard, FORMAT_VERSION, "Run `scanshard train` again.")
    return found if found.record_network_crc32c == card.network_crc32c else None
