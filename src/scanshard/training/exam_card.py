"""The files of RSNA's exam stage, which lie in a folder inside the slice model's folder."""

from typing import Any

from scanshard.support import storage
from scanshard.support.displayed import Document
from scanshard.support.messages import log
from scanshard.support.storage.documents import read_document
from scanshard.training.card import CARD, ModelCard

FORMAT_VERSION = 1
FOLDER = "exams"


class ExamCard(Document):
    """The content of the second stage's `model.json`."""

    format_version: int
    slice_network_crc32c: int  # of the model whose embeddings it reads
    dataset_fingerprint: str
    length: int  # steps of its input
    features: int  # for each slice: the logit, then the embedding
    options: dict[str, Any]
    metrics: dict[str, float]
    network_crc32c: int


def read_exam_card(model_folder: str, card: ModelCard, *, warn: bool = True) -> ExamCard | None:
    """The second stage that belongs to this slice model, if there is one."""
    path = storage.join(model_folder, FOLDER, CARD)
    if not storage.exists(path):
        return None
    found = read_document(path, ExamCard, FORMAT_VERSION, "Run `scanshard train-exams` again.")
    if found.slice_network_crc32c == card.network_crc32c:
        return found
    if warn:
        log.warning(
            "%s was trained on an earlier slice model, and is not used. Run `scanshard train-exams` again.", path
        )
    return None
