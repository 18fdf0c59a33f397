"""What a run will do, settled from the dataset and the options before anything heavy is imported."""

from dataclasses import dataclass
from typing import Any

import google_crc32c

from scanshard import storage
from scanshard.config.options import TrainOptions, affecting
from scanshard.feeding.preprocessing import Preprocessing, Stored, choose_preprocessing
from scanshard.models import DEFAULTS, ModelSpec, Recipe, is_custom, recipe_for
from scanshard.shards.dataset import Dataset
from scanshard.support import plugins
from scanshard.support.console import log
from scanshard.support.errors import ScanshardError
from scanshard.tasks import TASKS, task_for
from scanshard.tasks.base import Task

_RAMP_RATE = 5e-5  # for each replica


@dataclass(frozen=True)
class Plan:
    """The data, the task and the model of one run."""

    dataset: Dataset
    options: TrainOptions
    training: list[str]  # splits
    validation: str | None
    stored: Stored
    preprocessing: Preprocessing
    task: Task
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
    def study_shares(self) -> dict[str, float]:
        """The share of the training studies that has each of the schema's `study_labels`."""
        schema = self.dataset.schema
        if not schema.study_labels:
            return {}
        index = self.dataset.index([schema.units["study"], *schema.study_labels], self.training)
        studies = index.group_by(index.column_names).aggregate([])
        return {name: float(studies[name].to_numpy().mean()) for name in schema.study_labels}

    @property
    def balanced(self) -> bool:
        return bool(self.task.balances if self.options.balance is None else self.options.balance)

    @property
    def copies(self) -> list[float] | None:
        """How often an epoch draws a record of each class, if not once."""
        present = sum(map(bool, self.class_counts))
        return (
            [self.records / (present * count) if count else 0.0 for count in self.class_counts]
            if self.balanced
            else None
        )

    @property
    def drawn(self) -> list[float]:
        """How many records of each class an epoch draws."""
        counts = self.class_counts
        return [count * each for count, each in zip(counts, self.copies or [1.0] * len(counts), strict=True)]

    @property
    def schedule(self) -> str:
        return self.options.schedule or self.recipe.schedule

    def learning_rate(self, replicas: int) -> float:
        if self.schedule == "ramp":
            return (self.options.learning_rate or _RAMP_RATE) * replicas
        return self.options.learning_rate or (
            self.task.frozen_rate if self.options.freeze else self.recipe.learning_rate
        )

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
        # Defaults are filled in, so that naming one does not make another run.
        settled = affecting(options, "run") | {
            "model": self.spec.name,
            "fold": self.validation,
            "batch_size": batch_size,
            "schedule": self.schedule,
            "balance": self.balanced,
            "keep": options.keeps_best,
        }
        return {
            "dataset": self.dataset.manifest.training_fingerprint or self.dataset.manifest.fingerprint,
            "size or window": self.preprocessing.model_dump(mode="json"),
            "model's code": plugins.code_of(self.spec.name) if is_custom(self.spec.name) else None,
            "weights file": _checksum_of_weights(options.weights),
            **{name.replace("_", " "): value for name, value in settled.items() if name not in ("size", "window")},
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
    task = _task(dataset, training, options)
    name = options.model or DEFAULTS[preprocessing.input, task.feature]
    recipe = recipe_for(name, preprocessing.input, task.feature)
    if not recipe.pretrained and not is_custom(name) and (options.freeze or options.weights not in (None, "none")):
        raise ScanshardError(
            f"--weights and --freeze are for a pretrained backbone, and '{name}' is not one. Leave them out."
        )

    vocabulary = getattr(preprocessing, "vocabulary", 0)
    spec = ModelSpec(
        name, task.name, preprocessing.shape, task.outputs, vocabulary, options.dropout, options.weights, options.freeze
    )
    return Plan(dataset, options, training, validation, stored, preprocessing, task, recipe, spec)


def _task(dataset: Dataset, training: list[str], options: TrainOptions) -> Task:
    target, truth = dataset.schema.target, dataset.truth(training)
    statistics = TASKS[target.task].statistics_of(target, truth)
    if counts := dataset.manifest.facts.get("class_counts_before_thinning"):
        statistics["shares"] = [count / sum(counts) for count in counts]
    task = task_for(target, statistics)
    task.check(truth, dataset.folder)
    if options.balance and task.balances is None:
        raise ScanshardError(f"--balance draws classes equally often, and a {target.task} task has none. Leave it out.")
    return task


def _splits(dataset: Dataset, fold: int | None) -> tuple[list[str], str | None]:
    splits = dataset.manifest.splits
    folds = [name for name in splits if name.startswith("fold")]
    if folds:
        numbers = sorted(int(name.removeprefix("fold")) for name in folds)
        held_out = f"fold{numbers[0] if fold is None else fold}"
        if held_out not in folds:
            raise ScanshardError(
                f"{dataset.folder} has no {held_out}. Choose a --fold from: {', '.join(map(str, numbers))}."
            )
        return [name for name in folds if name != held_out], held_out
    if fold is not None:
        raise ScanshardError(f"{dataset.folder} has no folds. Leave out --fold, or convert with --folds.")
    if "train" not in splits:
        raise ScanshardError(f"{dataset.folder} has no labelled records to train on. Convert with --labels.")
    if "validation" not in splits:
        log.warning("%s has no validation split, so nothing will show overfitting.", dataset.folder)
    return ["train"], "validation" if "validation" in splits else None
