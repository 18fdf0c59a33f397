"""Copies a config's pretrained transformers into its bucket, so that no step or job needs an outside network."""

import dataclasses
from typing import Any

from scanshard.fields.tokens import TOKENIZER
from scanshard.models.transformers.files import HUB_PREFIX, find_transformer, is_folder, is_for_keras_hub
from scanshard.sources import KINDS, options_of_other_kinds
from scanshard.support import storage
from scanshard.support.config.file import Config
from scanshard.support.errors import ScanshardError
from scanshard.support.messages import log

STAGED = ".pipeline/weights"  # in the output


def staged(config: Config, *, dry_run: bool = False) -> Config:
    """The config, reading its transformers from the bucket. A dry run only says where they will lie."""
    if not storage.is_remote(config.output):
        return config  # refused by the checks that follow
    name, weights = _staged(config, config.train.model, config.train.weights, dry_run)
    changes: dict[str, Any] = {"train": dataclasses.replace(config.train, model=name, weights=weights)}
    places = [weights or name]
    if config.embed:
        name, weights = _staged(config, config.embed.model, config.embed.weights, dry_run)
        changes["embed"] = dataclasses.replace(config.embed, model=name, weights=weights)
        places.append(weights or name)
    place = next((each for each in places if each and each.startswith(storage.join(config.output, STAGED))), None)
    is_tokenised = config.kind in KINDS and "tokenizer" not in options_of_other_kinds(config.kind)
    if place and is_tokenised and not config.convert.tokenizer:  # the default one would be downloaded
        changes["convert"] = dataclasses.replace(config.convert, tokenizer=storage.join(place, TOKENIZER))
    return dataclasses.replace(config, **changes)


def _staged(config: Config, name: str | None, weights: str | None, dry_run: bool) -> tuple[str | None, str | None]:
    """The model's name and its weights, as a job is to be given them."""
    source = weights if is_folder(weights) else name
    is_transformer = name and (is_folder(name) or name.startswith(HUB_PREFIX)) and not is_for_keras_hub(name)
    if not (name and source and is_transformer) or storage.is_remote(source) or weights == "none":
        return name, weights
    # The folder is named by its content, so that a run under way keeps its files, and new weights make a new job.
    folder = storage.join(config.output, STAGED, name.rpartition("/")[2])
    folder += "-DIGEST" if dry_run else _copy(name, weights, folder)
    return (folder, None) if is_folder(name) else (name, folder)


def _copy(name: str, weights: str | None, stem: str) -> str:
    transformer = find_transformer(name, weights)
    if transformer is None:
        raise ScanshardError(f"{name} needs keras-hub, and cannot be staged. Choose a transformer.")
    ending = f"-{transformer.digest[:12]}"
    for file, path in transformer.files.items():
        if not storage.exists(copy := storage.join(stem + ending, file)):
            log.info("Copying %s of %s to %s.", file, name, stem + ending)
            storage.write_bytes(copy, storage.read_bytes(path))
    return ending
