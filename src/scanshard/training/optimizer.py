"""Adam, with weight decay, a lower rate for pretrained layers, and a running average of the weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import keras
from keras import ops

from scanshard.training.backends import Backend

_EARLY_STEPS = 9  # the average's decay is at most step / (step + this), so that it forgets the first weights


class Optimizer(keras.optimizers.Adam):
    """With the defaults it is Keras's Adam, and has the same variables."""

    def __init__(
        self,
        network: keras.Model,
        rate: Any,
        *,
        beta_1: float = 0.9,
        decay: float | None = None,
        encoder_share: float = 1.0,
        ema: float | None = None,
    ) -> None:
        super().__init__(rate, beta_1=beta_1)
        weights = network.trainable_weights
        inner = (layer for layer in network.layers if isinstance(layer, keras.Model))
        pretrained = {id(each) for layer in inner for each in layer.weights}
        self._shares = [encoder_share if id(each) in pretrained else 1.0 for each in weights]
        self._decays = [decay if each.name.endswith("kernel") else None for each in weights]
        self._average_decay = ema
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


def take_averages(model: keras.Model, backend: Backend) -> None:
    """Gives the model its averaged weights, if it keeps any."""
    with backend.scope():
        for variable, average in zip(model.network.trainable_weights, model.optimizer.averages, strict=False):
            variable.assign(average.numpy())


@contextmanager
def with_averages(model: keras.Model, backend: Backend) -> Iterator[None]:
    """Afterwards, training goes on from the weights that it had reached."""
    variables = model.network.trainable_weights if model.optimizer.averages else []
    reached = [each.numpy() for each in variables]
    take_averages(model, backend)
    yield
    with backend.scope():
        for variable, value in zip(variables, reached, strict=True):
            variable.assign(value)
