"""Finds a config's mistakes in seconds, rather than after the conversion."""

import os

from scanshard.cases.given_splits import own_folds
from scanshard.commands.register import require_registrable
from scanshard.formats.windows import parse_windows
from scanshard.models import find_recipe
from scanshard.models.transformers.files import find_transformer
from scanshard.pipelines.jobs import stock_name
from scanshard.shards.dataset import Dataset
from scanshard.sources import check_kind, is_custom_kind
from scanshard.support.config.cloud import CloudOptions
from scanshard.support.config.file import Config
from scanshard.support.config.options import CUTTING_OPTIONS, RAW_OPTIONS
from scanshard.support.config.validation import given
from scanshard.support.errors import ScanshardError, did_you_mean
from scanshard.tasks.own import check_own_task
from scanshard.training.exam_plan import exam_stage_of


def check_config(config: Config, *, offline: bool = False) -> None:
    try:
        folds_of(config, offline=offline)
        for variant in config.variants:
            _check(variant)
    except ScanshardError as error:
        raise ScanshardError(f"{config.path}: {error}") from error


def folds_of(config: Config, *, offline: bool = True) -> list[int]:
    """Returns the numbers of the dataset's folds. The user's own are read from their table, once in a command."""
    if "folds" not in config.found or not (offline or config.found["folds"]):
        config.found["folds"] = (
            own_folds(config.kind, config.source, config.convert, offline=offline)
            if config.kind
            else _folds_in(config.source, offline=offline)
        )
    return list(config.found["folds"] or range(config.convert.folds or 0))


def _folds_in(dataset: str, *, offline: bool) -> list[int]:
    if offline and not os.path.isdir(dataset):
        return []
    return sorted(int(name[4:]) for name in Dataset.open(dataset).manifest.splits if name.startswith("fold"))


def _check(config: Config) -> None:
    if config.kind:
        check_kind(config.kind, config.convert)
    train, folds = config.train, folds_of(config)
    if config.convert.dry_run:
        raise ScanshardError("dry_run leaves nothing to train on. Use `scanshard convert --dry-run` instead.")
    if f"{config.output}/".startswith(f"{config.source}/"):
        raise ScanshardError("The output lies inside the source, so each run would change its own input. Move it.")
    for name in filter(None, [train.model, config.backbone]):
        find_recipe(name)
    if train.model and train.model.startswith("/"):
        find_transformer(train.model)
    for name in filter(None, [train.task, config.predict.task]):
        check_own_task(name)
    exam_stage_of(config)
    if train.trial or config.predict.stage != "all":
        raise ScanshardError("`trial` and `stage` are set by the pipeline itself. Remove them.")
    _check_embedding(config, bool(folds) and config.trains and train.fold is None)
    for name in given(config.predict).keys() & {*RAW_OPTIONS, "convert", "case_table"}:
        raise ScanshardError(f"`{name}` under predict says how the source is read. Move it to convert.")
    _check_registering(config)
    if train.window:
        parse_windows(train.window)
    if train.fold is not None and train.fold not in folds:
        raise ScanshardError(f"There is no fold {train.fold}. Set `folds` under convert, and count from 0.")
    splits = ["train", "validation", "test", "all", *(f"fold{fold}" for fold in folds)]
    if config.predict.split not in (None, *splits):
        raise ScanshardError(
            f"Unknown split '{config.predict.split}'. {did_you_mean(str(config.predict.split), splits)}"
        )


def _check_embedding(config: Config, has_folds: bool) -> None:
    if config.stops_early and config.embed and not (config.backbone or config.model):
        raise ScanshardError("With `train: off` there is no model to embed with. Name a `model` under embed.")
    train = config.train
    uses_embeddings = config.trains and config.backbone and not train.model
    if uses_embeddings and (train.augment or train.mixup or train.freeze is False):
        raise ScanshardError(
            "Training would use the stored embeddings, which `augment`, `mixup` and `freeze: false` cannot change. "
            "Remove those, or name the `model` under train too."
        )
    if config.embed and not config.backbone and has_folds:
        raise ScanshardError("Each fold has a model of its own. Name a backbone as the `model` under embed.")
    if config.embed and (names := given(config.embed).keys() & {*RAW_OPTIONS, *CUTTING_OPTIONS, "kind"}):
        raise ScanshardError(
            f"`{min(names)}` under embed is for raw input, and a pipeline converts first. Move it to convert."
        )


def _check_registering(config: Config) -> None:
    if not config.register:
        return
    if not config.trains:
        raise ScanshardError(
            "`register` uploads the model that the pipeline trains, and this one trains none. Remove it."
        )
    require_registrable(config.register, cloud := config.cloud or CloudOptions(), config.output)
    if is_custom_kind(config.kind) and stock_name(cloud.serving_image):
        raise ScanshardError(f"cloud.serving_image lacks {config.kind}. Extend that image, under another name.")
