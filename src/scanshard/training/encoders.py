"""Encoders whose weights are given: what each needs of its input, how it is identified, and how it embeds."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import google_crc32c

from scanshard.feeding.preprocessing import Preprocessing
from scanshard.feeding.texts import TransformerText
from scanshard.models import ModelSpec, Recipe
from scanshard.models.transformers.files import Transformer, find_transformer, is_folder
from scanshard.sources.tokenizer import Encoder, load_tokenizer
from scanshard.support import plugins, storage
from scanshard.support.errors import ScanshardError
from scanshard.support.hashing import fingerprint
from scanshard.support.messages import log
from scanshard.training.card import ModelCard
from scanshard.training.embeddings import COLUMN

if TYPE_CHECKING:
    from scanshard.models.transformers.graphs import EncoderGraph


def checked_transformer(name: str, weights: str | None) -> Transformer | None:
    transformer = find_transformer(name, weights)
    if transformer and weights not in (None, "imagenet", "none") and not is_folder(weights):
        raise ScanshardError(f"{name} brings its own weights. Leave out --weights, or give a copy of its folder.")
    return transformer


def with_own_tokens(form: Preprocessing, transformer: Transformer | None) -> tuple[Preprocessing, bytes | None]:
    """For a transformer of text, returns its own tokens, as many as `form` has, and its tokenizer."""
    if not (transformer and transformer.has_tokenizer):
        return form, None
    (length,) = form.shape
    tokenizer, sizes = load_tokenizer(transformer.tokenizer_path), transformer.architecture
    encoder = Encoder(tokenizer)
    if encoder.vocabulary > sizes.vocabulary:
        raise ScanshardError(
            f"The tokenizer of {transformer.place} has {encoder.vocabulary:,} tokens, and its model knows "
            f"{sizes.vocabulary:,}. Take both from one model."
        )
    if length <= len(encoder.encode("")):
        raise ScanshardError(f"{length} tokens leave {transformer.name} no room for text. Raise --max-tokens.")
    if length > sizes.most_tokens:
        log.warning("%s reads only the first %d tokens of each text.", transformer.name, sizes.most_tokens)
    form = TransformerText(
        max_tokens=min(length, sizes.most_tokens),
        vocabulary=sizes.vocabulary,
        tokenizer_crc32c=google_crc32c.value(tokenizer),
        padding=-1,
    )
    return form, tokenizer


def starting_weights(name: str, weights: str | None, transformer: Transformer | None) -> Any:
    """Identifies the starting weights. Files are identified by content, so a copy elsewhere counts as the same."""
    if transformer:
        return fingerprint(transformer.config) if weights == "none" else transformer.digest
    return [name.lower(), checksum_of_weights(weights) or weights or "imagenet"]


def checksum_of_weights(weights: str | None) -> int | None:
    return storage.checksum(weights) if weights and is_folder(weights) and storage.exists(weights) else None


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
    graph: "Callable[[], EncoderGraph] | None" = None  # builds the same in ONNX, if that can be done without Keras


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

        from scanshard.training.networks import seed_generators

        seed_generators(seed)  # random weights must be the same each time that they are made
        features = plugins.resolve(recipe.builder)(spec, "pooled")
        return keras.Model(features.inputs, {COLUMN: features.pooled})

    def graph() -> "EncoderGraph":
        from scanshard.models.transformers.graphs import EncoderGraph

        assert transformer
        return EncoderGraph(transformer, spec.input_shape, COLUMN)

    has_graph = transformer and spec.weights != "none"
    start = starting_weights(spec.name, spec.weights, transformer)
    key = fingerprint([start, seed if spec.weights == "none" else None, preprocessing.model_dump(mode="json")])
    return Embedder(spec.name, preprocessing, tokenizer, key, network, spec.weights, graph=graph if has_graph else None)


def trained_embedder(folder: str, card: ModelCard) -> Embedder:
    def network() -> Any:
        import keras

        from scanshard.training.networks import load_model, with_embedding

        whole = with_embedding(load_model(folder, card), "whole")
        return keras.Model(whole.inputs[0], {COLUMN: whole.output["embedding"]})

    key = fingerprint([card.network_crc32c, card.preprocessing.model_dump(mode="json")])
    tokenizer = card.preprocessing.read_tokenizer(folder)
    return Embedder(folder, card.preprocessing, tokenizer, key, network, is_trained=True)
