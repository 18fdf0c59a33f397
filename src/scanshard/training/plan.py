"""The plan of a training run: its data, task and model, and the rates and sizes that follow from them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from scanshard.feeding.preprocessing import Preprocessing
from scanshard.feeding.stored import Stored
from scanshard.feeding.targets import target_adapter
from scanshard.models import ModelSpec, Recipe, is_custom
from scanshard.models.transformers.files import Transformer
from scanshard.shards.dataset import Dataset
from scanshard.support import plugins
from scanshard.support.config.options import TrainOptions, affecting
from scanshard.support.messages import log
from scanshard.tasks.base import Task
from scanshard.training.encoders import checksum_of_weights, starting_weights

EMBEDS_ONCE = "way of freezing"  # in a run's identity

_HEAD_STEPS = 1000  # in an epoch, at most; for a head on embeddings, most of a step's time is overhead
_RAMP_RATE = 5e-5  # for each replica
_PREPROCESSING = ("size", "window", "patch", "normalize")  # a run's identity holds what these lead to instead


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
    transformer: Transformer | None = None
    embeds_once: bool = False  # whether the frozen encoder runs before training, and not at every step
    accelerator: str = "cpu"  # for which a volume's patch and the length of its training were chosen

    @property
    def splits(self) -> list[str]:
        return [*self.training, *filter(None, [self.validation])]

    @cached_property
    def class_counts(self) -> list[int]:
        """The training records of each class that `--balance` can draw."""
        return target_adapter(self.task.target).class_counts(self.dataset, self.training)

    @cached_property
    def records(self) -> int:
        """The number of training examples. A volume counts once, however many records it takes."""
        return len(self.dataset.examples(["id"], self.training))

    @property
    def epoch_length(self) -> int:
        return self.preprocessing.epoch_length(self.records, self.accelerator)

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
        by_default = self.task.balances(self.dataset.schema.input)
        return bool(by_default if self.options.balance is None else self.options.balance)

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
        return self.options.learning_rate or min(usual, self.preprocessing.highest_rate(self.accelerator))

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
