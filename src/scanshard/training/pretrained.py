"""Checks what a pretrained model needs of its input, and identifies the weights that it starts from."""

from typing import Any

import google_crc32c

from scanshard.feeding.preprocessing import Preprocessing
from scanshard.feeding.texts import TransformerText
from scanshard.models.transformers.files import Transformer, find_transformer, is_folder
from scanshard.sources.tokenizer import Encoder, load_tokenizer
from scanshard.support import storage
from scanshard.support.errors import ScanshardError
from scanshard.support.hashing import fingerprint
from scanshard.support.messages import log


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
