"""The base classes of tasks. A task decides the head, the loss, the sampling, the metrics and the charts."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from importlib import import_module
from typing import Any, ClassVar, Literal, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from scanshard.fields.base import InputField, Move, Target, Truth
from scanshard.formats.tables import Spelled
from scanshard.models import FeatureName, Features, ModelSpec, Recipe, is_custom
from scanshard.models.transformers.files import Transformer
from scanshard.support import plugins
from scanshard.support.errors import ScanshardError
from scanshard.support.messages import plural
from scanshard.tasks.charts import Chart, share_bars
from scanshard.tasks.units import Units

Statistics: TypeAlias = dict[str, list[float]]  # of the training labels; a model stores them
Outputs: TypeAlias = NDArray[np.float64]  # a row of the activated network's outputs for each record

LOGITS = "logits"  # the name of a network's output, if it has only one

# A task is called what its target is. Only `ModelSpec.task` and `model.json`, which users' code reads, say these.
_PUBLISHED_NAMES = {"class": "classify", "mask": "segment", "labelmap": "segment"}


class _Lazy:
    """A module that is imported on first use. Plans are made and results are written without Keras, by these tasks."""

    def __init__(self, module: str) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        return getattr(import_module(self._module), name)


keras: Any = _Lazy("keras")
ops: Any = _Lazy("keras.ops")


@dataclass(frozen=True)
class Decision:
    """How probabilities become a yes or a no."""

    thresholds: Sequence[float] = ()  # one for each output, on the probability of the finding; 0.5 if there are none
    source: Literal["given", "prevalence", "default"] = "default"
    positive: int = 1  # of two classes, the one that is the finding
    is_either: bool = False  # whether nothing says which of them that is

    def threshold(self, output: int) -> float:
        return self.thresholds[output] if self.thresholds else 0.5


@dataclass(frozen=True)
class Measure:
    """The metrics of some records, as a function of how much each record counts.

    A name such as `auc_by_label/Mass` is one entry of a group. A metric that the records cannot give is NaN.
    """

    of: Callable[[NDArray[Any]], dict[str, float]]
    denominators: Mapping[str, NDArray[Any]] = field(default_factory=dict)  # each record's part in each proportion
    details: Mapping[str, Any] = field(default_factory=dict)  # results that have no interval
    takes_columns: bool = False  # whether `of` also takes a column of weights for each of many resamples


@dataclass(frozen=True)
class Task:
    """How a target is learnt."""

    target: Target
    statistics: Statistics
    smoothing: float = 0  # how far label smoothing has drawn the outputs towards an even answer

    feature: ClassVar[FeatureName] = "pooled"  # that the head stands on
    frozen_rate: ClassVar[float] = 1e-2  # the learning rate when only the head trains
    smooths: ClassVar[bool] = False  # whether it has `even_losses`
    moves_image: ClassVar[bool] = True  # whether a zoomed and shifted image keeps its label

    def fitted_to(self, truth: Truth) -> Self:
        """Returns the task with the statistics of these training labels."""
        return replace(self, statistics=self.statistics_of(truth))

    def trained_with(self, options: Mapping[str, Any]) -> Self:
        """Balanced classes are already even, so smoothing them does not move the prevalence."""
        return replace(self, smoothing=0 if options.get("balance") else options.get("label_smoothing") or 0)

    def statistics_of(self, truth: Truth) -> Statistics:
        return {"shares": self.shares(truth).tolist()}

    def shares(self, truth: Truth) -> NDArray[np.float64]:
        """How common each of the target's names is."""
        counts = np.array(self.target.counts(truth))
        return counts / max(counts.sum(), 1)

    def of_records(self, refusal: str) -> "RecordTask":
        """Returns the task if it gives one row of outputs for each record, and else stops with the `refusal`."""
        raise ScanshardError(refusal)

    def balances(self, field: InputField) -> bool | None:
        """Whether classes are drawn equally often by default. None if there are no classes to draw."""
        return None

    def derived(self, output: Any) -> dict[str, Any]:
        """Further outputs that follow from the decoded one, and are better worked out on the device."""
        return {}

    def usual_side(self, transformer: Transformer | None) -> int | None:
        """The side that images are resized to for a pretrained transformer. A mask keeps its image's own."""
        return transformer.side if transformer and self.feature == "pooled" else None

    def runs_encoder_once(self, recipe: Recipe) -> bool:
        """Whether a frozen encoder's features can be stored before training. A mask's are larger than its image."""
        return recipe.pretrained and self.feature == "pooled"

    def spec(self, model: str, input_shape: tuple[int, ...], **more: Any) -> ModelSpec:
        name = _PUBLISHED_NAMES.get(self.target.task, self.target.task)
        return ModelSpec(model, name, input_shape, self.outputs, **more)

    def check(self, truth: Truth, dataset: str) -> None:
        """Refuses training labels from which nothing can be learnt, and says what they lack."""

    @property
    def outputs(self) -> int:
        return len(self.target.names)

    def network(self, recipe: Recipe, spec: ModelSpec) -> Any:
        """A Keras model that gives logits: a built-in encoder under this task's head, or the user's own."""
        builder = plugins.resolve(recipe.builder)
        if is_custom(spec.name):
            network = builder(spec)
        else:
            features = builder(spec, self.feature)
            network = keras.Model(features.inputs, self.head(features), name=features.name)
        expected, found = self.output_shape(spec), getattr(network, "output_shape", None)
        if not found or tuple(found[1:]) != expected:
            raise ScanshardError(
                f"The model '{spec.name}' gives {found}, and this data needs logits of shape {(None, *expected)}. "
                "Return a functional or Sequential Keras model that starts with keras.Input(spec.input_shape)."
            )
        if _ends_in_probabilities(network):
            raise ScanshardError(
                f"The model '{spec.name}' ends in a softmax or a sigmoid, and Scanshard adds its own. "
                "Take that activation off its last layer, so that it gives logits."
            )
        return network

    def head(self, features: Features) -> Any:
        dense = keras.layers.Dense(self.outputs, kernel_initializer=features.head_initializer, name=LOGITS)
        return dense(features.pooled)

    def stands_where(self, other: "Task") -> bool:
        """Whether its head can take the place of the other's."""
        return self.feature == other.feature

    def head_by_name(self, weights: NDArray[Any]) -> NDArray[Any]:
        """Gives a head's matrix a column for each of the target's names, which means the same in any model.

        A single logit for two names is shared out between them.
        """
        return weights if weights.shape[1] == len(self.target.names) else np.hstack([-weights, weights]) / 2

    def head_of_names(self, columns: NDArray[Any]) -> NDArray[Any]:
        """The way back."""
        return columns if columns.shape[1] == self.outputs else columns[:, 1:] - columns[:, :1]

    def output_shape(self, spec: ModelSpec) -> tuple[int, ...]:
        return (self.outputs,)

    def logit_shift(self, drawn: Sequence[float]) -> NDArray[np.float32]:
        """Returns what is added to the logits in training. `drawn` counts an epoch's records of each class."""
        return np.zeros(1, np.float32)

    def losses(self, target: Any, logits: Any) -> Any:
        """Returns one loss for each example. They are not reduced here, so the number of replicas cannot matter."""
        raise NotImplementedError

    def even_losses(self, target: Any, logits: Any) -> Any:
        """The losses if every answer were equally true, which label smoothing mixes in."""
        raise NotImplementedError

    def activate(self, logits: Any, ops: Any = ops) -> Any:
        """`ops` is `keras.ops`, or a `Graph`."""
        return ops.sigmoid(logits)

    def decode(self, outputs: Mapping[str, Any]) -> Any:
        """Turns a network's named outputs into the answer that is averaged over flips and models, and then stored."""
        return self.activate(outputs[LOGITS])

    def with_flips(
        self, output: Any, output_of: Callable[[Any], Any], seen: Any, flips: Sequence[tuple[int, ...]], ops: Any
    ) -> Any:
        """The mean of the decoded `output` of an image and of those of its flips. `ops` is NumPy or `keras.ops`."""
        for axes in flips:
            flip = partial(ops.flip, axis=axes)
            output = output + self.target.moved(output_of(flip(seen)), Move(flip))
        return output / (1 + len(flips)) if flips else output

    @property
    def validation_width(self) -> int:
        return self.outputs

    def validation_values(self, target: Any, logits: Any) -> Any:
        """Returns the few numbers for each example that validation copies from the device."""
        return self.activate(logits)

    def validation_metrics(self, truth: Truth, values: Outputs) -> dict[str, float]:
        raise NotImplementedError

    def validation_measure(self, truth: Truth, values: Outputs) -> Measure:
        """The validation metrics as resampling needs them."""
        unknown = dict.fromkeys(self.validation_metrics(truth, values), np.nan)

        def of(weights: NDArray[Any]) -> dict[str, float]:
            drawn = np.repeat(np.arange(len(truth)), weights.astype(int))
            return unknown | self.validation_metrics(truth[drawn], values[drawn])

        return Measure(of)

    def validation_scores(self, truth: Truth, losses: NDArray[Any], values: Outputs) -> dict[str, float]:
        """An epoch's entries in the history."""
        if not np.isfinite(values).all():
            return {"val_loss": np.nan}
        found = {"loss": float(losses.mean(dtype=np.float64)), **self.validation_metrics(truth, values)}
        return {f"val_{name}": value for name, value in found.items()}

    @property
    def has_thresholds(self) -> bool:
        return False

    @property
    def thresholds(self) -> list[float]:
        """The training prevalence of each finding.

        A calibrated model has its highest sensitivity plus specificity there, so nothing is fitted to scored records.
        """
        shares = self.statistics.get("shares", [])[-self.outputs :] if self.has_thresholds else []
        return [(1 - self.smoothing) * share + self.smoothing / 2 if 0 < share < 1 else 0.5 for share in shares]

    def label_charts(self, splits: Mapping[str, Truth]) -> Iterator[Chart]:
        """Shows how the labels are spread in each split of a dataset."""
        shares = {name: self.shares(truth) for name, truth in splits.items()}
        yield share_bars(plural(self.target.noun), self.target.names, shares)


class RecordTask(Task):
    """A task with one row of outputs for each record."""

    headline: ClassVar[tuple[str, ...]]  # the metrics that each epoch reports
    baseline_note: ClassVar[str] = "The baseline always answers with the training prevalence."

    def validation_metrics(self, truth: Truth, values: Outputs) -> dict[str, float]:
        known = self.target.is_known(truth)
        found = self.validation_measure(truth[known], values[known]).of(np.ones(known.sum()))
        return {name: found[name] for name in self.headline if np.isfinite(found[name])}

    def validation_measure(self, truth: Truth, values: Outputs) -> Measure:
        return self.measure(truth, values, self.decide(self.thresholds, None, None))

    def of_records(self, refusal: str) -> "RecordTask":
        return self

    def measure(self, truth: Truth, outputs: Outputs, decision: Decision) -> Measure:
        raise NotImplementedError

    def constant(self) -> Outputs:
        """The outputs of a model that ignores its input."""
        return np.array(self.statistics["shares"][-self.outputs :])

    def truth_of_units(self, truth: Truth, units: Units) -> Truth:
        return self.target.of_units(truth, units.numbers, self.decide([], None, None).positive)

    def decide(self, thresholds: Sequence[float], given: float | None, positive: str | None) -> Decision:
        """Returns how to decide, from a model's `thresholds` and the user's own options."""
        if positive is not None:
            raise ScanshardError("--positive is for a model of two classes. Leave it out.")
        if given is None:
            return Decision(thresholds, "prevalence") if thresholds else Decision()
        if not self.has_thresholds:
            raise ScanshardError("--threshold is for two classes or for multi-label models. Leave it out.")
        return Decision([given] * self.outputs, "given")

    def columns(self, outputs: Outputs, decision: Decision) -> dict[str, Iterable[Any]]:
        """The columns of `predictions.csv` after the id."""
        return {name: Spelled(values) for name, values in zip(self.target.names, outputs.T, strict=True)}

    def more_columns(self, outputs: Outputs, decision: Decision) -> list[tuple[str, Iterable[Any]]]:
        """The columns of `probabilities.csv` after the id, if that file is needed."""
        return []

    def submitted(self, outputs: Outputs, decision: Decision, probability: str | None) -> dict[str, Iterable[Any]]:
        """The columns of `submission.csv` after the id. A competition may want two classes' `probability` column."""
        return self.columns(outputs, decision)

    def evidence(self, logits: Outputs) -> Outputs:
        """A score for each of the target's names, which `--explain` watches."""
        return logits

    def heats(self, outputs: Outputs, decision: Decision) -> tuple[Sequence[str], Outputs]:
        """The titles that a heat map can have, and each record's value for them. A high value means a finding."""
        return self.target.names, outputs

    def heat_range(self, heats: Outputs) -> tuple[float, float]:
        return 0, 1

    def leading_outputs(self, outputs: Outputs) -> NDArray[np.int64]:
        """For each row, the output whose attention is shown."""
        return outputs.argmax(axis=1)

    def errors(self, truth: Truth, outputs: Outputs, decision: Decision) -> tuple[NDArray[Any], NDArray[np.bool_]]:
        """How far each record is off, and whether that counts as wrong."""
        raise NotImplementedError

    def say(self, output: Outputs, decision: Decision) -> str:
        """One record's prediction in words."""
        raise NotImplementedError

    def charts(self, truth: Truth, outputs: Outputs, decision: Decision) -> Iterator[Chart]:
        raise NotImplementedError

    def unlabelled_charts(self, outputs: Outputs) -> Iterator[Chart]:
        raise NotImplementedError


def _ends_in_probabilities(network: Any) -> bool:
    """Looks at the last step that changes values, inside a nested model too."""
    step = network
    while isinstance(step, keras.Model) and getattr(step, "outputs", None):
        step = step.outputs[0]._keras_history.operation
        while type(step).__name__ in ("Reshape", "Flatten", "Identity", "Dropout", "Squeeze", "Cast"):
            step = step.input._keras_history.operation
    name = getattr(getattr(step, "activation", None), "__name__", type(step).__name__)
    return name.lower().replace("_", "") in ("softmax", "sigmoid", "hardsigmoid")


def known_part(target: Any) -> tuple[Any, Any]:
    """Returns a vector target with 0 in place of NaN, and a mask of what is known. A NaN would spoil every gradient."""
    values = ops.cast(target, "float32")
    is_unknown = ops.isnan(values)
    return ops.where(is_unknown, 0.0, values), 1 - ops.cast(is_unknown, "float32")
