"""The training loop under JAX. Keras's own waits for each step's loss before it sends the next batch."""

import itertools
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import jax
import keras
import numpy as np

from scanshard.training.loops import Observer

State: TypeAlias = list[list[Any]]  # the values of the variables that `variables_of` lists

_BATCHES_AHEAD = 2


def variables_of(model: keras.Model) -> list[list[Any]]:
    """The trainable variables, the network's others, and the optimiser's."""
    return [model.trainable_variables, model.non_trainable_variables, model.optimizer.variables]


def training_step(model: keras.Model) -> Callable[[State, Any], tuple[State, Any]]:
    """A pure function from the state and a batch to the next state and the loss."""

    def loss_of(trainable: Any, others: Any, inputs: Any, target: Any) -> tuple[Any, Any]:
        logits, others, penalties = model.stateless_call(trainable, others, inputs, training=True, return_losses=True)
        return model.loss(target, logits).mean() + sum(penalties), others

    def step(state: State, batch: Any) -> tuple[State, Any]:
        trainable, others, optimizer = state
        (loss, others), gradients = jax.value_and_grad(loss_of, has_aux=True)(trainable, others, *batch)
        trainable, optimizer = model.optimizer.stateless_apply(optimizer, gradients, trainable)
        return [trainable, others, optimizer], loss

    return step


def run_jax(model: keras.Model, backend: Any, batches: Any, observer: Observer, per_call: int) -> None:
    """JAX returns from a step before the device has taken it, so Python waits only once in `per_call` steps."""
    step = jax.jit(training_step(model), donate_argnums=0, out_shardings=backend.everywhere)
    variables, on_devices = variables_of(model), _sent_ahead(map(backend.send, batches.as_numpy_iterator()))
    state, going = [[backend.replicated(each.value) for each in group] for group in variables], True
    while going:
        losses = []
        for batch in itertools.islice(on_devices, min(per_call, observer.steps_left_in_epoch())):
            state, loss = step(state, batch)
            losses.append(loss)
        # This copies nothing. `assign` would spread each value over the devices again.
        for variable, value in zip(itertools.chain(*variables), itertools.chain(*state), strict=True):
            variable._value = value
        going = observer.after_steps(len(losses), float(np.mean(jax.device_get(losses))))


def _sent_ahead(batches: Iterator[Any]) -> Iterator[Any]:
    """Taking a batch starts its transfer, which then overlaps the steps before it."""
    waiting = deque(itertools.islice(batches, _BATCHES_AHEAD))
    for batch in batches:
        waiting.append(batch)
        yield waiting.popleft()
