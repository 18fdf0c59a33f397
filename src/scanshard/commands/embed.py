"""`embed`: from a model and a dataset, or raw input, to one vector for each record."""

import dataclasses
from typing import Any, Unpack

from scanshard.cases.recognition import recognised_kind
from scanshard.feeding.adapters import adapter_for, choose_preprocessing
from scanshard.feeding.preprocessing import Choice
from scanshard.models import ModelSpec, open_recipe
from scanshard.models.transformers.files import USUAL_SIDE, Transformer, is_folder
from scanshard.prediction.embedding import embed_into
from scanshard.prediction.ensemble import open_ensemble
from scanshard.prediction.inputs import DatasetInput, Input, is_dataset, refuse_raw_options, require_fit
from scanshard.prediction.lazy_runtime import embedding_runtime
from scanshard.prediction.package import is_package
from scanshard.prediction.raw_input import RawInput
from scanshard.shards.dataset import Dataset
from scanshard.shards.manifest import MANIFEST
from scanshard.sources import check_kind, options_of_other_kinds
from scanshard.support import storage
from scanshard.support.config.keywords import EmbedKeywords
from scanshard.support.config.options import CUTTING_OPTIONS, RAW_OPTIONS, EmbedOptions, affecting
from scanshard.support.config.validation import flag, given, model_or_folder, options_of_kind, parse_options
from scanshard.support.displayed import Result
from scanshard.support.errors import ScanshardError
from scanshard.support.host import process_settings
from scanshard.support.messages import counted, log
from scanshard.training import devices
from scanshard.training.card import CARD
from scanshard.training.embeddings import is_embeddings_file
from scanshard.training.encoders import (
    Embedder,
    checked_transformer,
    pretrained_embedder,
    trained_embedder,
    with_own_tokens,
)

_CARDS = (CARD, f"fold0/{CARD}", f"fold1/{CARD}")  # a user's own folds may count from 1
_OF_RAW_INPUT = (*RAW_OPTIONS, *CUTTING_OPTIONS)


@process_settings()
def embed(
    model: storage.AnyPath, dataset: storage.AnyPath, out: storage.AnyPath, **options: Unpack[EmbedKeywords]
) -> dict[str, Any]:
    """Write one vector for each record of a dataset, or of raw input, as Parquet files in `out`.

    `model` is a trained model's folder, or a pretrained backbone as `train --model` takes it. A rerun resumes.
    `options` are the command's flags. Returns the content of `_embeddings.json`.
    """
    checked, path, out = parse_options(EmbedOptions, options), storage.absolute(dataset), storage.absolute(out)
    embedder, input = open_embedder(str(model), path, out, checked)
    devices.require_reachable(input.name, checked)
    runtime = embedding_runtime(embedder, checked, lambda: devices.start(checked))
    card = embed_into(out, embedder, input, runtime, may_replace=checked.refresh, afresh=checked.overwrite).card
    summary = f"{out} holds {counted(card.records or 0, 'embedding')} of {card.width} numbers."
    log.info("%s", summary)
    return Result(card.model_dump(mode="json"), summary)


def open_embedder(name: str, path: str, out: str, options: EmbedOptions) -> tuple[Embedder, Input]:
    """The model that `name` gives, fitted to the input at `path`, whose embeddings are to be written to `out`."""
    if out == path or (out and any(storage.exists(storage.join(out, own)) for own in (MANIFEST, CARD))):
        raise ScanshardError(f"{out} holds data or a model. Give the embeddings a folder of their own.")
    if is_dataset(path):
        refuse_raw_options(options, _OF_RAW_INPUT, path)
    folder = model_or_folder(name) if ":" in name else storage.absolute(name)
    if is_folder(folder) and is_package(folder):
        raise ScanshardError(f"{folder} is a package, which only predicts. Name the model's own folder.")
    if is_folder(folder) and any(storage.exists(storage.join(folder, own)) for own in _CARDS):
        return _of_trained(folder, path, out, options)
    return _of_backbone(model_or_folder(name), path, out, options)


def _dataset_input(path: str, split: str) -> DatasetInput | None:
    if not is_dataset(path):
        return None
    dataset = Dataset.open(path)
    return DatasetInput(dataset, list(dataset.manifest.splits) if split == "all" else [split])


def _of_trained(folder: str, path: str, out: str, options: EmbedOptions) -> tuple[Embedder, Input]:
    member, *others = open_ensemble(folder)
    if others:
        raise ScanshardError(f"{folder} holds folds, whose embeddings cannot be compared. Name one: {member.folder}")
    for name in given(options).keys() & {*affecting(options, "outputs"), *CUTTING_OPTIONS}:
        raise ScanshardError(f"{flag(name)} is for a backbone. {folder} remembers its own, so leave it out.")
    member.task.of_records(f"{folder} draws masks, and has no one vector for a record. Name a backbone instead.")
    input = _dataset_input(path, options.split) or RawInput.for_model(path, out, member, options, is_embeddings_file)
    require_fit(member, input)
    return trained_embedder(member.folder, member.card), input


def _of_backbone(name: str, path: str, out: str, options: EmbedOptions) -> tuple[Embedder, Input]:
    transformer, recipe = checked_transformer(name, options.weights), open_recipe(name, options.weights)
    if not recipe.pretrained:
        raise ScanshardError(f"'{name}' has no pretrained weights. Name a backbone, or the folder of a trained model.")
    usual_side = (transformer and transformer.side) or USUAL_SIDE
    side = options.size or usual_side
    input = _dataset_input(path, options.split) or _raw_input(path, out, transformer, side, options)
    recipe.require_input(input.schema.input, name, path)
    if input.dataset:
        form = choose_preprocessing(input.dataset, Choice(options.size, options.window, usual_side=usual_side))
    else:
        form = adapter_for(input.schema).for_anything(input.schema, side, options.window)
    form, tokenizer = with_own_tokens(form, transformer)
    if not tokenizer and form.shape[-1] not in (1, 3):
        log.warning("%s takes grey or colour, so it is given the mean of the %d channels.", name, form.shape[-1])
    spec = ModelSpec(name, "classify", form.shape, 1, weights=options.weights, freeze=True, **form.spec_values("cpu"))
    return pretrained_embedder(recipe, spec, form, tokenizer, transformer), input


def _raw_input(path: str, out: str, transformer: Transformer | None, side: int, options: EmbedOptions) -> RawInput:
    """Reads as `convert` would with the same options. A slide is cut into tiles of the encoder's own size."""
    are_slides = options.mpp or options.slide_mpp or options.tile
    tokenizer = transformer.tokenizer_path if transformer and transformer.has_tokenizer else None
    kind = options.kind or ("text" if tokenizer else "slides" if are_slides else recognised_kind(path))
    if not options.kind:
        log.info("Reading %s as %s. Name another kind with --kind.", path, kind)
    values = {name: value for name, value in given(options).items() if name in _OF_RAW_INPUT}
    if "tile" not in options_of_other_kinds(kind) and ":" not in kind:
        values.setdefault("tile", side)
    converting = parse_options(options_of_kind(kind), values)
    check_kind(kind, converting)
    if tokenizer:
        converting = dataclasses.replace(converting, tokenizer=tokenizer)
    return RawInput(path, out, kind, converting, options.split, is_embeddings_file)
