"""What a run will do, settled from the dataset and the options before anything heavy is imported."""

import math
from dataclasses import dataclass
from typing import Any

import google_crc32c

from scanshard import storage
from scanshard.config.options import TrainOptions
from scanshard.feeding.preprocessing import Preprocessing, Stored, choose_preprocessing
from scanshard.models import DEFAULTS, ModelSpec, Recipe, is_custom, recipe_for
from scanshard.shards.dataset import Dataset
from scanshard.sources.rsna_tables import EXAM_LABELS
from scanshard.support.console import log
from scanshard.support.errors import ScanshardError, some_of
from scanshard.training.card import Task

_FROZEN_RATES = {"classify": 1e-2, "segment": 2e-3}  # a new head has no pretrained weights to spoil
_RAMP_RATE = 5e-5  # for each replica


@dataclass(frozen=True)
class Plan:
    dataset: Dataset
    options: TrainOptions
    training: list[str]  # splits
    validation: str | None
    stored: Stored
    preprocessing: Preprocessing
    recipe: Recipe
    spec: ModelSpec

    @property
    def class_counts(self) -> list[int]:
        splits = self.dataset.manifest.splits
        return [sum(counts) for counts in zip(*(splits[name].class_counts for name in self.training), strict=True)]

    @property
    def records(self) -> int:
        return sum(self.dataset.manifest.splits[name].records for name in self.training)

    @property
    def class_shares(self) -> list[float]:
        """The true prevalence, from before any thinning."""
        counts = self.dataset.manifest.facts.get("class_counts_before_thinning", self.class_counts)
        return [count / sum(counts) for count in counts]

    @property
    def exam_shares(self) -> dict[str, float]:
        index = self.dataset.index(["study", *EXAM_LABELS], self.training)
        if EXAM_LABELS[0] not in index.column_names:
            return {}
        exams = index.group_by(index.column_names).aggregate([])
        return {name: float(exams[name].to_numpy().mean()) for name in EXAM_LABELS}

    @property
    def balanced(self) -> bool:
        return self.spec.task == "segment" if self.options.balance is None else self.options.balance

    @property
    def copies(self) -> list[float] | None:
        """How often an epoch draws a record of each class."""
        present = sum(map(bool, self.class_counts))
        return (
            [self.records / (present * count) if count else 0.0 for count in self.class_counts]
            if self.balanced
            else None
        )

    @property
    def log_odds(self) -> list[float] | None:
        """By how much each class is drawn more often than it truly occurs."""
        if self.spec.task == "segment":
            return None
        copies = self.copies or [1.0] * len(self.class_counts)
        return [
            math.log(count * each / self.records / share) if count else 0.0
            for count, each, share in zip(self.class_counts, copies, self.class_shares, strict=True)
        ]

    @property
    def schedule(self) -> str:
        return self.options.schedule or self.recipe.schedule

    @property
    def keeps_best(self) -> bool:
        return self.options.keep == "best" or (self.options.keep is None and self.options.patience is not None)

    def learning_rate(self, replicas: int) -> float:
        if self.schedule == "ramp":
            return (self.options.learning_rate or _RAMP_RATE) * replicas
        default = _FROZEN_RATES[self.spec.task] if self.options.freeze else self.recipe.learning_rate
        return self.options.learning_rate or default

    def batch_size(self, replicas: int, accelerator: str) -> int:
        wanted = self.options.batch_size or self.recipe.batch_size * (1 if accelerator == "cpu" else replicas)
        size = fitted_batch_size(wanted, replicas, self.records)
        if size != wanted and self.options.batch_size:
            log.warning(
                "Using a batch size of %d, not %d: it must divide among %d replicas and fit the %d training records.",
                size,
                wanted,
                replicas,
                self.records,
            )
        return size

    def identity(self, batch_size: int) -> dict[str, Any]:
        """What a checkpoint must share with this run to be resumed."""
        options = self.options
        return {
            "dataset": self.dataset.manifest.fingerprint,
            "model": self.spec.name,
            "size or window": self.preprocessing.model_dump(mode="json"),
            "fold": self.validation,
            "batch size": batch_size,
            "learning rate": options.learning_rate,
            "schedule": self.schedule,
            "seed": options.seed,
            "balance": self.balanced,
            "augment": options.augment,
            "dropout": options.dropout,
            "weights": options.weights,
            "weights file": _checksum_of_weights(options.weights),
            "freeze": options.freeze,
            "keep": self.keeps_best,
        }


def _checksum_of_weights(weights: str | None) -> int | None:
    if weights and weights.startswith(("/", "gs://")) and storage.exists(weights):
        return google_crc32c.value(storage.read_bytes(weights))
    return None


def fitted_batch_size(wanted: int, replicas: int, records: int) -> int:
    """The nearest multiple of the replicas that is no larger, but at least one example for each.

    >>> fitted_batch_size(20, 8, 1000), fitted_batch_size(64, 8, 13), fitted_batch_size(4, 8, 1000)
    (16, 8, 8)
    """
    return max(min(wanted, records) // replicas, 1) * replicas


def make_plan(dataset: Dataset, options: TrainOptions) -> Plan:
    training, validation = _splits(dataset, options.fold)
    dataset.require_whole([*training, *([validation] if validation else [])])
    if not validation and (options.patience or options.keep == "best"):
        raise ScanshardError(
            f"--patience and --keep best need a validation split, and {dataset.folder} has none. "
            "Convert with --validation 0.2."
        )
    stored = Stored.of(dataset)
    preprocessing = choose_preprocessing(dataset, training, options.size, options.window)
    task: Task = "segment" if stored.masks else "classify"
    use = task if preprocessing.input == "image" else "text"
    name = options.model or DEFAULTS[use]
    recipe = recipe_for(name, use)
    if not recipe.pretrained and not is_custom(name) and (options.freeze or options.weights not in (None, "none")):
        raise ScanshardError(
            f"--weights and --freeze are for a pretrained backbone, and '{name}' is not one. Leave them out."
        )

    classes = dataset.manifest.classes
    outputs = 1 if task == "segment" or len(classes) == 2 else len(classes)
    vocabulary = getattr(preprocessing, "vocabulary", 0)
    spec = ModelSpec(
        name, task, preprocessing.shape, outputs, vocabulary, options.dropout, options.weights, options.freeze
    )
    plan = Plan(dataset, options, training, validation, stored, preprocessing, recipe, spec)
    absent = [label for label, count in zip(classes, plan.class_counts, strict=True) if not count]
    if task == "classify" and len(classes) - len(absent) < 2:
        raise ScanshardError(
            f"The training data of {dataset.folder} has fewer than two classes, so there is nothing to learn. "
            "Check the labels, and convert again."
        )
    if absent and task == "classify":
        log.warning("The training data has no example of %s.", some_of(absent))
    return plan


def _splits(dataset: Dataset, fold: int | None) -> tuple[list[str], str | None]:
    splits = dataset.manifest.splits
    folds = [name for name in splits if name.startswith("fold")]
    if folds:
        held_out = f"fold{fold or 0}"
        if held_out not in folds:
            raise ScanshardError(f"{dataset.folder} has no {held_out}. Choose a --fold from 0 to {len(folds) - 1}.")
        return [name for name in folds if name != held_out], held_out
    if fold is not None:
        raise ScanshardError(f"{dataset.folder} has no folds. Leave out --fold, or convert with --folds.")
    if "train" not in splits:
        raise ScanshardError(f"{dataset.folder} has no labelled records to train on. Convert with --labels.")
    if "validation" not in splits:
        log.warning("%s has no validation split, so nothing will show overfitting.", dataset.folder)
    return ["train"], "validation" if "validation" in splits else None
