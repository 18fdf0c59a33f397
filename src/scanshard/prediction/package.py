"""The folder that `package` writes. Each model in it keeps its own files, with ONNX in place of Keras."""

from pydantic import Field

from scanshard.support import storage
from scanshard.support.displayed import Document
from scanshard.support.errors import ScanshardError
from scanshard.support.storage.documents import read_document
from scanshard.training.card import PACKAGE

FORMAT_VERSION = 1
MODEL_CARD = "card.html"
GRAPH = "model.onnx"
GRAPH_WEIGHTS = "model.onnx.data"  # of a large graph


class PackageCard(Document):
    """The content of `package.json`, which is written last."""

    format_version: int
    name: str  # as the column `model` of its predictions has it
    models: dict[str, dict[str, int]] = Field(min_length=1)  # each one's folder, with the checksums of its files
    largest_difference: float  # between its outputs and those of the Keras models
    versions: dict[str, str]


def is_package(folder: str) -> bool:
    return storage.exists(storage.join(folder, PACKAGE))


def read_package(folder: str) -> PackageCard:
    path, remedy = storage.join(folder, PACKAGE), "Run `scanshard package` again."
    card = read_document(path, PackageCard, FORMAT_VERSION, remedy)
    for name in (f"{model}/{file}" for model, files in card.models.items() for file in files):
        if {"", ".."} & set(name.split("/")):
            raise ScanshardError(f"{path} names {name}, which lies outside the package. {remedy}")
    return card


def require_files(folder: str, checksums: dict[str, int]) -> None:
    for name, crc32c in checksums.items():
        if not storage.exists(path := storage.join(folder, name)) or storage.checksum(path) != crc32c:
            raise ScanshardError(
                f"{path} is missing, or is not the file that `package` wrote. Copy the package's whole folder again."
            )


def files_of(folder: str, card: PackageCard) -> list[str]:
    names = [PACKAGE, MODEL_CARD, *(f"{model}/{file}" for model, files in card.models.items() for file in files)]
    return [name for name in names if storage.exists(storage.join(folder, name))]
