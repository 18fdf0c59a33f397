"""Finds a config's mistakes in seconds, rather than after the conversion."""

from scanshard.config.file import Config
from scanshard.imaging.windows import parse_windows
from scanshard.models import find_recipe
from scanshard.sources import check_kind
from scanshard.support.errors import ScanshardError, did_you_mean


def check_config(config: Config) -> None:
    try:
        _check(config)
    except ScanshardError as error:
        raise ScanshardError(f"{config.path}: {error}") from error


def _check(config: Config) -> None:
    check_kind(config.kind, config.convert)
    train, folds = config.train, config.convert.folds or 0
    if config.convert.dry_run:
        raise ScanshardError("dry_run leaves nothing to train on. Use `scanshard convert --dry-run` instead.")
    if f"{config.output}/".startswith(f"{config.source}/"):
        raise ScanshardError("The output lies inside the source, so each run would change its own input. Move it.")
    if train.model:
        find_recipe(train.model)
    if config.exams and (config.kind != "rsna" or config.convert.negatives_per_positive):
        raise ScanshardError(
            "The exam stage needs whole, unthinned RSNA exams. Remove `exams`, or thin with `balance: true`."
        )
    if train.window:
        parse_windows(train.window)
    if train.fold is not None and train.fold >= folds:
        raise ScanshardError(f"There is no fold {train.fold}. Set `folds` under convert, and count from 0.")
    splits = ["train", "validation", "test", "all", *(f"fold{fold}" for fold in range(folds))]
    if config.predict.split not in (None, *splits):
        raise ScanshardError(
            f"Unknown split '{config.predict.split}'. {did_you_mean(str(config.predict.split), splits)}"
        )
