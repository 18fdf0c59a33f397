"""One of several classes for each pixel or voxel."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from scanshard.fields.base import InputField, Truth
from scanshard.models import ModelSpec
from scanshard.models.features import Features
from scanshard.support.errors import ScanshardError, some_of
from scanshard.support.messages import log
from scanshard.tasks.base import Outputs, Statistics, Task
from scanshard.tasks.charts import Chart, share_bars
from scanshard.tasks.metrics import mean_of_known, ratio

_BACKGROUND_LOGIT = 3.0  # masks are sparse, and starting near that saves the first epochs
_DICE_SMOOTHING = 1.0  # pixels; makes the Dice of an absent class defined


class LabelMaps(Task):
    """A softmax over the classes and the background, trained on Dice plus cross-entropy."""

    feature = "pyramid"
    frozen_rate = 2e-3

    def statistics_of(self, truth: Truth) -> Statistics:
        return {"shares": np.nan_to_num(truth).mean(axis=0).tolist()}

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
        import keras

        from scanshard.models.decoder import decoded

        start = keras.initializers.Constant([_BACKGROUND_LOGIT] + [0.0] * (self.outputs - 1))
        return keras.layers.Dense(self.outputs, bias_initializer=start, name="logits")(decoded(features.pyramid))

    def output_shape(self, spec: ModelSpec) -> tuple[int, ...]:
        return *spec.input_shape[:-1], self.outputs

    def _flat(self, target: Any, logits: Any) -> tuple[Any, Any]:
        """Both as examples x pixels x classes."""
        from keras import ops

        pixels = int(np.prod(logits.shape[1:-1]))
        truth = ops.one_hot(ops.cast(ops.reshape(target, (-1, pixels)), "int32"), self.outputs, dtype="float32")
        return truth, ops.reshape(logits, (-1, pixels, self.outputs))

    def losses(self, target: Any, logits: Any) -> Any:
        from keras import ops

        truth, logits = self._flat(target, logits)
        logarithms = ops.log_softmax(logits)
        known = ops.sum(truth, 2, keepdims=True)  # an unannotated pixel has no class
        found = ops.exp(logarithms) * known
        soft_dice = (2 * ops.sum(found * truth, 1) + _DICE_SMOOTHING) / (ops.sum(found + truth, 1) + _DICE_SMOOTHING)
        return (
            1
            - ops.mean(soft_dice[:, 1:], 1)
            - ops.sum(truth * logarithms, (1, 2)) / ops.maximum(ops.sum(known, (1, 2)), 1)
        )

    def activate(self, logits: Any) -> Any:
        from keras import ops

        return ops.softmax(logits)

    @property
    def validation_width(self) -> int:
        return 2 * self.outputs

    def validation_values(self, target: Any, logits: Any) -> Any:
        """For each class the pixels in both masks, and then for each the sum of their sizes."""
        from keras import ops

        truth, logits = self._flat(target, logits)
        found = ops.one_hot(ops.argmax(logits, 2), self.outputs, dtype="float32") * ops.sum(truth, 2, keepdims=True)
        return ops.concatenate([ops.sum(truth * found, 1), ops.sum(truth + found, 1)], axis=1)

    def validation_metrics(self, truth: Truth, values: Outputs) -> dict[str, float]:
        overlaps, sizes = values.sum(axis=0).reshape(2, -1)[:, 1:]
        return {"dice": mean_of_known(map(ratio, 2 * overlaps, sizes))} if sizes.any() else {}

    def label_charts(self, splits: Mapping[str, Truth]) -> Iterator[Chart]:
        shares = {name: np.nanmean(truth, axis=0)[1:] for name, truth in splits.items()}
        if any((own < 1).any() for own in shares.values()):  # else every bar would stand at 100%
            yield share_bars("structures", self.target.names[1:], shares)
