"""The tasks with an answer for each pixel or voxel: on or off, or one of several classes."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from scanshard.fields.base import InputField, Truth
from scanshard.fields.label_map import LabelMap, unknown_codes
from scanshard.models import Features, ModelSpec
from scanshard.support.errors import ScanshardError, some_of
from scanshard.support.messages import log
from scanshard.tasks.base import LOGITS, Outputs, Statistics, Task, keras, ops
from scanshard.tasks.charts import Chart, share_bars
from scanshard.tasks.metrics import dice, mean_of_known, ratio

_FIRST_LOGIT = -2.0  # masks are sparse, and starting near that saves the first epochs
_DICE_SMOOTHING = 0.01  # of a tile's pixels: makes an empty tile's Dice defined, and its gradient gentle
_PIXELS = (1, 2, 3)
_BACKGROUND_LOGIT = 3.0  # masks are sparse, and starting near that saves the first epochs
_MOST_PROBABILITIES = 2**25
_NEVER = -1e30  # the logarithm of no probability, without the NaN that infinity would give
_SMOOTHING_PIXELS = 1.0  # makes the Dice of an absent class defined


class _PerPixel(Task):
    """A task whose head stands on a decoder, and gives logits for each pixel."""

    feature = "pyramid"
    frozen_rate = 2e-3

    def output_shape(self, spec: ModelSpec) -> tuple[int, ...]:
        return *spec.input_shape[:-1], self.outputs


class Segmentation(_PerPixel):
    """Dice plus cross-entropy. Tiles with and without mask are drawn equally often."""

    def balances(self, field: InputField) -> bool:
        return True

    @property
    def outputs(self) -> int:
        return 1

    def head(self, features: Features) -> Any:
        from scanshard.models.convnets import decoded

        merged, start = decoded(features.pyramid), keras.initializers.Constant(_FIRST_LOGIT)
        return keras.layers.Conv2D(self.outputs, 1, bias_initializer=start, name=LOGITS)(merged)

    def losses(self, target: Any, logits: Any) -> Any:
        truth, found = ops.cast(target, "float32"), ops.sigmoid(logits)
        overlap, sizes = ops.mean(found * truth, _PIXELS), ops.mean(found + truth, _PIXELS)
        soft_dice = (2 * overlap + _DICE_SMOOTHING) / (sizes + _DICE_SMOOTHING)
        return 1 - soft_dice + ops.mean(ops.binary_crossentropy(truth, logits, from_logits=True), _PIXELS)

    @property
    def validation_width(self) -> int:
        return 2

    def validation_values(self, target: Any, logits: Any) -> Any:
        """The pixels in both masks, and the sum of their sizes."""
        truth, found = ops.cast(target, "float32"), ops.cast(logits > 0, "float32")
        return ops.stack([ops.sum(truth * found, _PIXELS), ops.sum(truth + found, _PIXELS)], axis=1)

    def validation_metrics(self, truth: Truth, values: Outputs) -> dict[str, float]:
        return {"dice": dice(*values.sum(axis=0))}

    def label_charts(self, splits: Mapping[str, Truth]) -> Iterator[Chart]:
        shares = {name: self.shares(truth) for name, truth in splits.items()}
        yield share_bars("tiles", ["without mask", "with mask"], shares)


class LabelMaps(_PerPixel):
    """A softmax over the classes and the background, trained on Dice plus cross-entropy.

    The loss is marginal: where a class is unknown, it is as right as the background, or as a class that it lies in.
    """

    target: LabelMap

    def statistics_of(self, truth: Truth) -> Statistics:
        unknown = np.isnan(truth).mean(axis=0)
        return super().statistics_of(truth) | ({"unknown": unknown.tolist()} if unknown.any() else {})

    def shares(self, truth: Truth) -> NDArray[np.float64]:
        return np.nan_to_num(truth).mean(axis=0)

    def balances(self, field: InputField) -> bool | None:
        """Most tiles of a slide are empty, so they are drawn as often as the others together."""
        return True if field.layout == "slide" else None

    def check(self, truth: Truth, dataset: str) -> None:
        absent = [name for name, own in zip(self.target.names[1:], truth.T[1:], strict=True) if not (own == 1).any()]
        if len(absent) == self.outputs - 1:
            raise ScanshardError(f"Every training mask in {dataset} is empty. Check the masks, and --classes.")
        if absent:
            log.warning("No training mask in %s holds %s, so that is not learnt.", dataset, some_of(absent))

    def head(self, features: Features) -> Any:
        from scanshard.models.convnets import decoded

        start = keras.initializers.Constant([_BACKGROUND_LOGIT] + [0.0] * (self.outputs - 1))
        return keras.layers.Dense(self.outputs, bias_initializer=start, name=LOGITS)(decoded(features.pyramid))

    def _flat(self, target: Any, logits: Any) -> tuple[Any, Any, Any]:
        """The truth and the logits as examples x pixels x classes, and each example's known classes."""
        pixels = int(np.prod(logits.shape[1:-1]))
        target = ops.cast(ops.reshape(target, (-1, pixels)), "int32")
        truth = ops.one_hot(target, self.outputs, dtype="float32")
        unknown = ops.max(ops.cast(target[:, : self.outputs, None] == unknown_codes(self.outputs), "float32"), 1)
        return truth, ops.reshape(logits, (-1, pixels, self.outputs)), 1 - unknown

    def _marginal(self, truth: Any, logarithms: Any, classes: Any) -> Any:
        """Gives each true class the probability of all the answers that are as right."""
        holds = self._holds()
        holds[0] = 1
        allowed = ops.matmul(truth, np.eye(self.outputs, dtype=np.float32) + (1 - classes)[:, None] * holds) > 0
        return ops.where(truth > 0, ops.logsumexp(ops.where(allowed, logarithms, _NEVER), 2, keepdims=True), logarithms)

    def _holds(self) -> NDArray[np.float32]:
        """Each class's row marks itself and those inside it."""
        holds = np.eye(self.outputs, dtype=np.float32)
        for inner, outer in self.target.nested:
            holds[outer, inner] = 1
        return holds

    def losses(self, target: Any, logits: Any) -> Any:
        truth, logits, classes = self._flat(target, logits)
        logarithms = ops.log_softmax(logits)
        if "unknown" in self.statistics:  # it takes time with the square of the classes
            logarithms = self._marginal(truth, logarithms, classes)
        known = ops.sum(truth, 2, keepdims=True)  # an unannotated pixel has no class
        found = ops.exp(logarithms) * known
        soft_dice = (2 * ops.sum(found * truth, 1) + _SMOOTHING_PIXELS) / (
            ops.sum(found + truth, 1) + _SMOOTHING_PIXELS
        )
        cross_entropy = -ops.sum(truth * logarithms, (1, 2)) / ops.maximum(ops.sum(known, (1, 2)), 1)
        return 1 - ops.sum((soft_dice * classes)[:, 1:], 1) / ops.maximum(ops.sum(classes[:, 1:], 1), 1) + cross_entropy

    def activate(self, logits: Any, ops: Any = ops) -> Any:
        return ops.softmax(logits)

    def decode(self, outputs: Mapping[str, Any]) -> Any:
        """A window of a volume whose probabilities would be too many gives only its likeliest classes."""
        logits = outputs[LOGITS]
        if len(logits.shape) == 5 and np.prod(logits.shape[1:]) > _MOST_PROBABILITIES:
            return _likeliest(logits)
        return super().decode(outputs)

    def derived(self, output: Any) -> dict[str, Any]:
        """Finding a window's likeliest classes takes the host longer than a TPU takes to run the model."""
        return {"likeliest": _likeliest(output)} if len(output.shape) == 5 and output.shape[4] > 1 else {}

    @property
    def validation_width(self) -> int:
        return 2 * self.outputs

    def validation_values(self, target: Any, logits: Any) -> Any:
        """For each class the pixels in both masks, and then for each the sum of their sizes."""
        truth, logits, classes = self._flat(target, logits)
        found = ops.one_hot(ops.argmax(logits, 2), self.outputs, dtype="float32") * ops.sum(truth, 2, keepdims=True)
        if self.target.nested:
            truth, found = (ops.matmul(own, self._holds().T) for own in (truth, found))
        return ops.concatenate([ops.sum(own, 1) * classes for own in (truth * found, truth + found)], axis=1)

    def validation_metrics(self, truth: Truth, values: Outputs) -> dict[str, float]:
        overlaps, sizes = values.sum(axis=0).reshape(2, -1)[:, 1:]
        return {"dice": mean_of_known(map(ratio, 2 * overlaps, sizes))} if sizes.any() else {}

    def label_charts(self, splits: Mapping[str, Truth]) -> Iterator[Chart]:
        shares = {name: self.shares(truth[self.target.is_known(truth)])[1:] for name, truth in splits.items()}
        if any((own < 1).any() for own in shares.values()):  # else every bar would stand at 100%
            yield share_bars("structures", self.target.names[1:], shares)


def _likeliest(values: Any) -> Any:
    return ops.cast(ops.top_k(values, 1)[1], "float32")  # Keras's `argmax` would copy them twice
