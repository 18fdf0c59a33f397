"""Adam, with a schedule, weight decay, a lower rate for pretrained layers, and a running average of the weights."""

import math
from typing import Any

import keras
from keras import ops

from scanshard.support.config.options import TrainOptions

_WARM_UP_SHARE = 0.05
_RAMP_FLOOR, _RAMP_EPOCHS, _RAMP_DECAY = 1e-5, 5, 0.8
_EARLY_STEPS = 9  # the average's decay is at most step / (step + this), so that it forgets the first weights


class Schedule(keras.optimizers.schedules.LearningRateSchedule):
    """`constant` or `cosine`, after a warm-up over a share of the steps; or `ramp`: rise, then decay.

    It is written in `keras.ops`, so that both backends run it on the device.
    """

    def __init__(self, name: str, peak: float, steps_per_epoch: int, epochs: int, warm_up: float | None = None) -> None:
        self.name, self.peak, self.steps_per_epoch, self.epochs = name, peak, steps_per_epoch, epochs
        self.steps = steps_per_epoch * epochs
        usual = _WARM_UP_SHARE if name == "cosine" else 0.0
        self.warm_up = usual if warm_up is None else warm_up

    def __call__(self, step: Any) -> Any:
        step, steps = ops.cast(step, "float32"), self.steps
        warm_up = ops.minimum((step + 1) / max(self.warm_up * steps, 1), 1.0)
        if self.name == "cosine":
            return self.peak * warm_up * (1 + ops.cos(math.pi * step / steps)) / 2
        if self.name == "ramp":
            epoch, floor = ops.floor(step / self.steps_per_epoch), min(_RAMP_FLOOR, self.peak)
            decay = ops.power(_RAMP_DECAY, ops.maximum(epoch - _RAMP_EPOCHS, 0.0))
            return floor + (self.peak - floor) * ops.minimum(epoch / _RAMP_EPOCHS, 1.0) * decay
        return self.peak * warm_up

    def get_config(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("name", "peak", "steps_per_epoch", "epochs", "warm_up")}


class Optimizer(keras.optimizers.Adam):
    """With the defaults it is Keras's Adam, and has the same variables."""

    def __init__(
        self, network: keras.Model, rate: Any, options: TrainOptions, beta_1: float = 0.9, encoder_share: float = 1.0
    ) -> None:
        super().__init__(rate, beta_1=beta_1)
        weights = network.trainable_weights
        inner = (layer for layer in network.layers if isinstance(layer, keras.Model))
        pretrained = {id(each) for layer in inner for each in layer.weights}
        self._shares = [encoder_share if id(each) in pretrained else 1.0 for each in weights]
        self._decays = [options.weight_decay if each.name.endswith("kernel") else None for each in weights]
        self._average_decay = options.ema
        self.build(weights)

    def build(self, variables: Any) -> None:
        if not self.built:
            super().build(variables)
            averaged = variables if self._average_decay else []
            self.averages = [self.add_variable_from_reference(each, "average") for each in averaged]

    def update_step(self, gradient: Any, variable: Any, learning_rate: Any) -> None:
        at = self._get_variable_index(variable)
        rate = learning_rate * self._shares[at]
        if decay := self._decays[at]:
            self.assign_sub(variable, variable * ops.cast(rate * decay, variable.dtype))
        super().update_step(gradient, variable, rate)
        if self._average_decay:
            step = ops.cast(self.iterations, variable.dtype)
            kept = ops.minimum(step / (step + _EARLY_STEPS), self._average_decay)
            self.assign_add(self.averages[at], (1 - kept) * ops.subtract(variable, self.averages[at]))
