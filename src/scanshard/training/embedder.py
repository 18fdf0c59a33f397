"""Builds the network that turns a record into one vector: a pretrained backbone, or a trained model less its head."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from scanshard.feeding.preprocessing import Preprocessing
from scanshard.models import ModelSpec, Recipe
from scanshard.models.transformers.files import Transformer
from scanshard.support import plugins
from scanshard.support.hashing import fingerprint
from scanshard.training.card import ModelCard
from scanshard.training.embeddings import COLUMN
from scanshard.training.pretrained import starting_weights


@dataclass(frozen=True)
class Embedder:
    """A network that embeds records. Two embedders have the same `key` only if they give the same vectors."""

    model: str
    preprocessing: Preprocessing
    tokenizer: bytes | None
    key: str
    network: Callable[[], Any]  # builds a Keras model, from what the network sees to the vector
    weights: str | None = None
    is_trained: bool = False


def pretrained_embedder(
    recipe: Recipe,
    spec: ModelSpec,
    preprocessing: Preprocessing,
    tokenizer: bytes | None,
    transformer: Transformer | None,
    seed: int = 0,
) -> Embedder:
    def network() -> Any:
        import keras

        from scanshard.training.seeding import seed_generators

        seed_generators(seed)  # random weights must be the same each time that they are made
        features = plugins.resolve(recipe.builder)(spec, "pooled")
        return keras.Model(features.inputs, {COLUMN: features.pooled})

    start = starting_weights(spec.name, spec.weights, transformer)
    key = fingerprint([start, seed if spec.weights == "none" else None, preprocessing.model_dump(mode="json")])
    return Embedder(spec.name, preprocessing, tokenizer, key, network, spec.weights)


def trained_embedder(folder: str, card: ModelCard) -> Embedder:
    def network() -> Any:
        import keras

        from scanshard.training.networks import load_model
        from scanshard.training.objectives import embedding_of

        whole = load_model(folder, card)
        return keras.Model(whole.inputs[0], {COLUMN: embedding_of(whole)})

    key = fingerprint([card.network_crc32c, card.preprocessing.model_dump(mode="json")])
    return Embedder(
        folder, card.preprocessing, card.preprocessing.read_tokenizer(folder), key, network, is_trained=True
    )
