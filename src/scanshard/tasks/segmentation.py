"""A mask for each record, with a logit for each pixel."""

from collections.abc import Iterator, Mapping
from typing import Any

from scanshard.fields.base import InputField, Truth
from scanshard.models import ModelSpec
from scanshard.models.features import Features
from scanshard.tasks.base import Outputs, Statistics, Task
from scanshard.tasks.charts import Chart, share_bars
from scanshard.tasks.classification import class_shares
from scanshard.tasks.metrics import dice

_FIRST_LOGIT = -2.0  # masks are sparse, and starting near that saves the first epochs
_DICE_SMOOTHING = 0.01  # of a tile's pixels: makes an empty tile's Dice defined, and its gradient gentle
_PIXELS = (1, 2, 3)


class Segmentation(Task):
    """Dice plus cross-entropy. Tiles with and without mask are drawn equally often."""

    feature = "pyramid"
    frozen_rate = 2e-3

    def statistics_of(self, truth: Truth) -> Statistics:
        return {"shares": class_shares(self.target, truth).tolist()}

    def balances(self, field: InputField) -> bool:
        return True

    @property
    def outputs(self) -> int:
        return 1

    def head(self, features: Features) -> Any:
        import keras

        from scanshard.models.decoder import decoded

        merged, start = decoded(features.pyramid), keras.initializers.Constant(_FIRST_LOGIT)
        return keras.layers.Conv2D(self.outputs, 1, bias_initializer=start, name="logits")(merged)

    def output_shape(self, spec: ModelSpec) -> tuple[int, ...]:
        return *spec.input_shape[:2], self.outputs

    def losses(self, target: Any, logits: Any) -> Any:
        from keras import ops

        truth, found = ops.cast(target, "float32"), ops.sigmoid(logits)
        overlap, sizes = ops.mean(found * truth, _PIXELS), ops.mean(found + truth, _PIXELS)
        soft_dice = (2 * overlap + _DICE_SMOOTHING) / (sizes + _DICE_SMOOTHING)
        return 1 - soft_dice + ops.mean(ops.binary_crossentropy(truth, logits, from_logits=True), _PIXELS)

    def activate(self, logits: Any) -> Any:
        from keras import ops

        return ops.sigmoid(logits)

    @property
    def validation_width(self) -> int:
        return 2

    def validation_values(self, target: Any, logits: Any) -> Any:
        """The pixels in both masks, and the sum of their sizes."""
        from keras import ops

        truth, found = ops.cast(target, "float32"), ops.cast(logits > 0, "float32")
        return ops.stack([ops.sum(truth * found, _PIXELS), ops.sum(truth + found, _PIXELS)], axis=1)

    def validation_metrics(self, truth: Truth, values: Outputs) -> dict[str, float]:
        return {"dice": dice(*values.sum(axis=0))}

    def label_charts(self, splits: Mapping[str, Truth]) -> Iterator[Chart]:
        shares = {name: class_shares(self.target, truth) for name, truth in splits.items()}
        yield share_bars("tiles", ["without mask", "with mask"], shares)
