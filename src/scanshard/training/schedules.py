"""Learning-rate schedules, written in `keras.ops` so that both backends run them on the device."""

import math
from typing import Any

import keras
from keras import ops

_WARM_UP_SHARE = 0.05
_RAMP_FLOOR, _RAMP_EPOCHS, _SUSTAIN_EPOCHS, _RAMP_DECAY = 1e-5, 5, 0, 0.8


class Schedule(keras.optimizers.schedules.LearningRateSchedule):
    """`constant` or `cosine`, after a warm-up over a share of the steps; or `ramp`: rise, sustain, then decay."""

    def __init__(self, name: str, peak: float, steps_per_epoch: int, epochs: int, warm_up: float | None = None) -> None:
        self.name, self.peak, self.steps_per_epoch, self.epochs = name, peak, steps_per_epoch, epochs
        usual = _WARM_UP_SHARE if name == "cosine" else 0.0
        self.warm_up = usual if warm_up is None else warm_up

    def __call__(self, step: Any) -> Any:
        step, steps = ops.cast(step, "float32"), self.steps_per_epoch * self.epochs
        warm_up = ops.minimum((step + 1) / max(self.warm_up * steps, 1), 1.0)
        if self.name == "cosine":
            return self.peak * warm_up * (1 + ops.cos(math.pi * step / steps)) / 2
        if self.name == "ramp":
            epoch, floor = ops.floor(step / self.steps_per_epoch), min(_RAMP_FLOOR, self.peak)
            decay = ops.power(_RAMP_DECAY, ops.maximum(epoch - _RAMP_EPOCHS - _SUSTAIN_EPOCHS, 0.0))
            return floor + (self.peak - floor) * ops.minimum(epoch / _RAMP_EPOCHS, 1.0) * decay
        return self.peak * warm_up

    def get_config(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("name", "peak", "steps_per_epoch", "epochs", "warm_up")}
