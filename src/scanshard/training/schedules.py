"""Learning-rate schedules, written in `keras.ops` so that both backends run them on the device."""

import math
from typing import Any

import keras
from keras import ops

_WARM_UP_SHARE = 0.05
_RAMP_FLOOR, _RAMP_EPOCHS, _SUSTAIN_EPOCHS, _RAMP_DECAY = 1e-5, 5, 0, 0.8


class Schedule(keras.optimizers.schedules.LearningRateSchedule):
    """`constant`; `cosine`, after a short warm-up; or `ramp`: rise, sustain, then decay, epoch by epoch."""

    def __init__(self, name: str, peak: float, steps_per_epoch: int, epochs: int) -> None:
        self.name, self.peak, self.steps_per_epoch, self.epochs = name, peak, steps_per_epoch, epochs

    def __call__(self, step: Any) -> Any:
        step = ops.cast(step, "float32")
        if self.name == "cosine":
            steps = self.steps_per_epoch * self.epochs
            warm_up = ops.minimum((step + 1) / max(_WARM_UP_SHARE * steps, 1), 1.0)
            return self.peak * warm_up * (1 + ops.cos(math.pi * step / steps)) / 2
        if self.name == "ramp":
            epoch, floor = ops.floor(step / self.steps_per_epoch), min(_RAMP_FLOOR, self.peak)
            decay = ops.power(_RAMP_DECAY, ops.maximum(epoch - _RAMP_EPOCHS - _SUSTAIN_EPOCHS, 0.0))
            return floor + (self.peak - floor) * ops.minimum(epoch / _RAMP_EPOCHS, 1.0) * decay
        return ops.full_like(step, self.peak)

    def get_config(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("name", "peak", "steps_per_epoch", "epochs")}
