"""What a run will do, settled from the dataset and the options before anything heavy is imported."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from scanshard.config.options import TrainOptions, affecting
from scanshard.feeding.preprocessing import Preprocessing, Stored, TextPreprocessing, choose_preprocessing
from scanshard.feeding.volume_preprocessing import VolumePreprocessing
from scanshard.fields.schema import Schema
from scanshard.fields.volume import Volume
from scanshard.models import DEFAULTS, ModelSpec, Recipe, is_custom, recipe_for
from scanshard.models.transformers.files import Transformer
from scanshard.shards.dataset import Dataset
from scanshard.support import plugins
from scanshard.support.console import counted, log
from scanshard.support.errors import ScanshardError
from scanshard.tasks import TASKS, task_for
from scanshard.tasks.base import Task
from scanshard.tasks.own import with_own
from scanshard.training.devices import remote_tpu
from scanshard.training.embeddings import Embeddings
from scanshard.training.pretrained import checked_transformer, checksum_of_weights, starting_weights, text_form
from scanshard.training.suiting import adopted, settled_options

EMBEDS_ONCE = "way of freezing"  # in a run's identity

_HEAD_STEPS = 1000  # in an epoch, at most; a head on embeddings spends its time in starting each step
_RAMP_RATE = 5e-5  # for each replica
_DELICATE_RATE = 1e-3  # for a 3-D network that is wide, or has only one label to learn from in each example
_PREPROCESSING = ("size", "window", "patch", "normalize")  # options whose outcome counts, and not their spelling
_WIDTHS = {"cpu": 12, "other": 32}  # a 3-D network's filters at full size
_PATCHES_AN_EPOCH = {"cpu": (2, 100, 280), "other": (100, 2000, 20_000)}  # for each case, at least, and at most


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
    accelerator: str = "cpu"  # for which a volume's patch and the length of its training were chosen
    transformer: Transformer | None = None
    embeds_once: bool = False  # whether the frozen encoder runs before training, and not at every step

    @property
    def splits(self) -> list[str]:
        return [*self.training, *filter(None, [self.validation])]

    @property
    def class_counts(self) -> list[int]:
        """Tiles with masks are of two sorts: those that are all background, and the others."""
        if self._has_masked_tiles:
            filled = int(np.count_nonzero(self.dataset.index(["mask_pixels"], self.training)["mask_pixels"]))
            return [self.records - filled, filled]
        splits = self.dataset.manifest.splits
        return [sum(counts) for counts in zip(*(splits[name].class_counts for name in self.training), strict=True)]

    @property
    def _has_masked_tiles(self) -> bool:
        return _are_masked_tiles(self.dataset.schema)

    @property
    def records(self) -> int:
        """A volume counts once, however many records it takes."""
        if self.cuts_volumes:
            return len(self.dataset.examples(["id"], self.training))
        return sum(self.dataset.manifest.splits[name].records for name in self.training)

    @property
    def cuts_volumes(self) -> bool:
        return isinstance(self.preprocessing, VolumePreprocessing)

    @property
    def epoch_length(self) -> int:
        """The examples in an epoch. Patches never run out, so their count makes ten epochs a good length."""
        if not isinstance(self.preprocessing, VolumePreprocessing):
            return self.records
        each, least, most = _PATCHES_AN_EPOCH["cpu" if self.accelerator == "cpu" else "other"]
        if self.preprocessing.is_whole:
            return max(self.records, least)
        return min(max(each * self.records, least), most)

    @property
    def examples_are(self) -> str:
        return {"volume": "patches", "text": "texts"}.get(self.preprocessing.input, "images")

    def describe_examples(self) -> str:
        if not isinstance(form := self.preprocessing, VolumePreprocessing):
            return counted(self.records, "record")
        patch, spacing = (" x ".join(f"{side:.4g}" for side in reversed(own)) for own in (form.patch, form.spacing))
        scales = " and ".join(sorted({"the dataset" if scale else "the case" for scale in form.scales}))
        size = f"{patch} voxels of {spacing} mm, normalised by {scales}"
        return f"{counted(self.records, 'case')}, {'whole' if form.is_whole else 'in patches'} ({size})"

    def on(self, accelerator: str) -> "Plan":
        """The plan for the device that the run has found."""
        is_same = accelerator == self.accelerator or not self.cuts_volumes
        return (
            self
            if is_same
            else _for_device(self.dataset, self.options, self.training, self.validation, self.task, accelerator)
        )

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
        return bool(
            (self.task.balances or self._has_masked_tiles) if self.options.balance is None else self.options.balance
        )

    @property
    def copies(self) -> list[float] | None:
        """How often an epoch draws a record of each class, if not once."""
        return equal_copies(self.class_counts) if self.balanced else None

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
        usual = self.task.frozen_rate if self.options.freeze else self.recipe.learning_rate
        is_delicate = self.cuts_volumes and (self.spec.width > _WIDTHS["cpu"] or self.task.feature == "pooled")
        return self.options.learning_rate or (min(usual, _DELICATE_RATE) if is_delicate else usual)

    def encoder_share(self, peak: float) -> float:
        """The rate of the pretrained layers, as a share of the others'."""
        rate = self.options.encoder_rate or min(self.recipe.encoder_rate or peak, peak)
        return 1.0 if self.options.freeze else rate / peak

    def batch_size(self, replicas: int, accelerator: str, *, warn: bool = True) -> int:
        usual = self.recipe.batch_size * (1 if accelerator == "cpu" else replicas)
        wanted = self.options.batch_size or max(usual, self.records // _HEAD_STEPS if self.embeds_once else 0)
        size = fitted_batch_size(wanted, replicas, self.epoch_length)
        if size != wanted and self.options.batch_size and warn:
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
            EMBEDS_ONCE: self.embeds_once,
        }
        if self.transformer:
            settled |= {"model": starting_weights(self.spec.name, options.weights, self.transformer), "weights": None}
        return {
            "dataset": self.dataset.manifest.training_fingerprint or self.dataset.manifest.fingerprint,
            "size or window": self.preprocessing.model_dump(mode="json"),
            "model's code": plugins.code_of(self.spec.name) if is_custom(self.spec.name) else None,
            "task's code": plugins.code_of(options.task) if options.task else None,
            "weights file": checksum_of_weights(options.weights),
            **{name.replace("_", " "): value for name, value in settled.items() if name not in _PREPROCESSING},
        }


def equal_copies(counts: Sequence[int]) -> list[float]:
    """How often to draw a member of each class, so that all classes come equally often.

    >>> equal_copies([30, 10, 0])
    [0.6666666666666666, 2.0, 0.0]
    """
    present = sum(map(bool, counts))
    return [sum(counts) / (present * count) if count else 0.0 for count in counts]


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
    if isinstance(dataset.schema.input, Volume) and remote_tpu(options):
        raise ScanshardError("Patches are cut on the TPU's own host. Run the command on the TPU VM, without --tpu.")
    return _for_device(dataset, options, training, validation, None, "cpu")


def _for_device(
    dataset: Dataset,
    options: TrainOptions,
    training: list[str],
    validation: str | None,
    task: Task | None,
    accelerator: str,
) -> Plan:
    embeddings = Embeddings.open(options.embeddings) if options.embeddings else None
    options, schema = adopted(options, embeddings) if embeddings else options, dataset.schema
    transformer = checked_transformer(options.model, options.weights) if options.model else None
    has_own_side = transformer and transformer.architecture.family.takes == schema.input.type == "image"
    preprocessing = choose_preprocessing(
        dataset,
        training,
        options.size
        or (transformer.side if transformer and has_own_side and schema.target.feature != "mask" else None),
        options.window,
        patch=options.patch,
        normalize=options.normalize,
        accelerator=accelerator,
    )
    task = task or _task(dataset, training, options)
    name, stored = options.model or DEFAULTS[preprocessing.input, task.feature], Stored.of(dataset)
    recipe = recipe_for(name, preprocessing.input, task.feature, options.weights)
    preprocessing = embeddings.card.preprocessing if embeddings else preprocessing
    if transformer and isinstance(preprocessing, TextPreprocessing):
        preprocessing, tokenizer = text_form(transformer, preprocessing.max_tokens)
        stored = dataclasses.replace(stored, tokenizer=tokenizer)
    options, embeds_once = settled_options(options, name, recipe, task, preprocessing)

    vocabulary, freeze = getattr(preprocessing, "vocabulary", 0), bool(options.freeze)
    spec = ModelSpec(
        name, task.name, preprocessing.shape, task.outputs, vocabulary, options.dropout, options.weights, freeze
    )
    if isinstance(preprocessing, VolumePreprocessing):
        spec = dataclasses.replace(spec, spacing=preprocessing.spacing, width=width_on(accelerator))
    return Plan(
        dataset,
        options,
        training,
        validation,
        stored,
        preprocessing,
        task,
        recipe,
        spec,
        accelerator,
        transformer,
        embeds_once,
    )


def _are_masked_tiles(schema: Schema) -> bool:
    return bool(schema.slide) and schema.target.feature == "mask"


def width_on(accelerator: str) -> int:
    return _WIDTHS["cpu" if accelerator == "cpu" else "other"]


def _task(dataset: Dataset, training: list[str], options: TrainOptions) -> Task:
    target, truth = dataset.schema.target, dataset.truth(training)
    statistics = TASKS[target.task].statistics_of(target, truth)
    if counts := dataset.manifest.facts.get("class_counts_before_thinning"):
        statistics["shares"] = [count / sum(counts) for count in counts]
    task = with_own(task_for(target, statistics), options.task)
    task.check(truth, dataset.folder)
    if options.balance and task.balances is None and not _are_masked_tiles(dataset.schema):
        raise ScanshardError(
            f"--balance draws classes equally often, and a {target.option} task has none. Leave it out."
        )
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
