"""The plan of a training run: its data, task and model, and the rates and sizes that follow from them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from scanshard.feeding.preprocessing import Preprocessing, Stored
from scanshard.feeding.volume_preprocessing import VolumePreprocessing
from scanshard.fields.schema import Schema
from scanshard.models import ModelSpec, Recipe, is_custom
from scanshard.models.transformers.files import Transformer
from scanshard.shards.dataset import Dataset
from scanshard.support import plugins
from scanshard.support.config.options import TrainOptions, affecting
from scanshard.support.messages import counted, log
from scanshard.tasks.base import Task
from scanshard.training.pretrained import checksum_of_weights, starting_weights

EMBEDS_ONCE = "way of freezing"  # in a run's identity

_HEAD_STEPS = 1000  # in an epoch, at most; for a head on embeddings, most of a step's time is overhead
_RAMP_RATE = 5e-5  # for each replica
_DELICATE_RATE = 1e-3  # for a 3-D network that is wide, or has only one label to learn from in each example
_PREPROCESSING = ("size", "window", "patch", "normalize")  # a run's identity holds what these lead to instead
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
        """The training records of each class. Tiles with masks count as two classes: empty ones, and the others."""
        if self._has_masked_tiles:
            filled = int(np.count_nonzero(self.dataset.index(["mask_pixels"], self.training)["mask_pixels"]))
            return [self.records - filled, filled]
        splits = self.dataset.manifest.splits
        return [sum(counts) for counts in zip(*(splits[name].class_counts for name in self.training), strict=True)]

    @property
    def _has_masked_tiles(self) -> bool:
        return are_masked_tiles(self.dataset.schema)

    @property
    def records(self) -> int:
        """The number of training examples. A volume counts once, however many records it takes."""
        if self.cuts_volumes:
            return len(self.dataset.examples(["id"], self.training))
        return sum(self.dataset.manifest.splits[name].records for name in self.training)

    @property
    def cuts_volumes(self) -> bool:
        return isinstance(self.preprocessing, VolumePreprocessing)

    @property
    def epoch_length(self) -> int:
        """The examples in an epoch. For patches, which never run out, it is chosen so that ten epochs are enough."""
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
        filled_in = affecting(options, "run") | {
            "model": self.spec.name,
            "fold": self.validation,
            "batch_size": batch_size,
            "schedule": self.schedule,
            "balance": self.balanced,
            "keep": options.keeps_best,
            EMBEDS_ONCE: self.embeds_once,
        }
        if self.transformer:
            filled_in |= {"model": starting_weights(self.spec.name, options.weights, self.transformer), "weights": None}
        return {
            "dataset": self.dataset.manifest.training_fingerprint or self.dataset.manifest.fingerprint,
            "size or window": self.preprocessing.model_dump(mode="json"),
            "model's code": plugins.code_of(self.spec.name) if is_custom(self.spec.name) else None,
            "task's code": plugins.code_of(options.task) if options.task else None,
            "weights file": checksum_of_weights(options.weights),
            **{name.replace("_", " "): value for name, value in filled_in.items() if name not in _PREPROCESSING},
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


def are_masked_tiles(schema: Schema) -> bool:
    return bool(schema.slide) and schema.target.feature == "mask"


def width_on(accelerator: str) -> int:
    return _WIDTHS["cpu" if accelerator == "cpu" else "other"]
