"""Finds the adapter of an input field."""

from collections.abc import Sequence

from scanshard.feeding.images import ImagePreprocessing
from scanshard.feeding.preprocessing import Choice, Preprocessing
from scanshard.feeding.texts import TextPreprocessing, TransformerText
from scanshard.feeding.volumes import VolumePreprocessing
from scanshard.fields.schema import Schema
from scanshard.shards.dataset import Dataset

AnyPreprocessing = ImagePreprocessing | TransformerText | TextPreprocessing | VolumePreprocessing  # as a card has it

_ADAPTERS: dict[str, type[Preprocessing]] = {
    "image": ImagePreprocessing,
    "text": TextPreprocessing,
    "volume": VolumePreprocessing,
}


def adapter_for(schema: Schema) -> type[Preprocessing]:
    """Records of any other layout get the base class, which reads them and refuses to prepare them."""
    return _ADAPTERS.get(schema.input.type, Preprocessing)


def choose_preprocessing(dataset: Dataset, choice: Choice, splits: Sequence[str] = ()) -> Preprocessing:
    """Without `splits` it is chosen over the whole dataset, so that all its splits have one shape."""
    return adapter_for(dataset.schema).choose(dataset, splits or list(dataset.manifest.splits), choice)
