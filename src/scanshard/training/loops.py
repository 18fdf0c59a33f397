"""The two training loops under TensorFlow: Keras's `fit`, and a custom one. They leave all else to an `Observer`."""

import math
from typing import Any, Protocol

import keras
import tensorflow as tf

from scanshard.support.config.options import TrainOptions
from scanshard.support.errors import ScanshardError
from scanshard.support.messages import log
from scanshard.training.backends import Backend

_STEPS_ON_A_TPU = 32


class Observer(Protocol):
    """Is told of the steps that a loop has taken, and decides whether it goes on."""

    def steps_left_in_epoch(self) -> int: ...

    def after_steps(self, count: int, mean_loss: float) -> bool:
        """Returns whether to go on."""


def steps_per_call(options: TrainOptions, backend: Backend) -> int:
    """Returns the steps in one call to the device. A TPU needs many, or it would mostly wait for Python."""
    return options.steps_per_execution or (_STEPS_ON_A_TPU if backend.accelerator == "tpu" else 1)


def choose_loop(options: TrainOptions, backend: Backend, per_epoch: int) -> str:
    if backend.name == "jax":
        if options.loop == "custom":
            raise ScanshardError("--loop custom is TensorFlow's. With --backend jax, leave it out.")
        return "jax"
    mirrored, per_call = backend.replicas > 1 and backend.accelerator != "tpu", steps_per_call(options, backend)
    if options.loop == "fit" and mirrored and (backend.hosts > 1 or per_call > 1):
        log.info("Using --loop custom: over several replicas, Keras's fit cannot take many steps a call or span hosts.")
        return "custom"
    if (
        options.loop == "fit"
        and not options.steps_per_execution
        and 2 * _divisor(per_epoch, per_call) < min(per_call, per_epoch)
    ):
        log.info("Using --loop custom: Keras's fit cannot divide an epoch of %d steps into long calls.", per_epoch)
        return "custom"
    return options.loop


def _divisor(number: int, at_most: int) -> int:
    return max(divisor for divisor in range(1, min(at_most, number) + 1) if number % divisor == 0)


def run_fit(
    model: keras.Model, backend: Backend, batches: Any, observer: Observer, *, steps: int, per_epoch: int, per_call: int
) -> None:
    # fit's calls are all of one length, which must therefore divide an epoch.
    common = math.gcd(per_epoch, observer.steps_left_in_epoch())
    length = _divisor(common, per_call)
    if length != per_call:
        log.info("Taking %d steps a call, which divides the epoch's %d.", length, per_epoch)

    class Relay(keras.callbacks.Callback):
        calls, total = 0, 0.0

        def on_train_batch_end(self, batch: int, logs: dict[str, float]) -> None:
            # Keras reports a running mean, which is restarted each epoch to keep it precise.
            self.calls, previous = self.calls + 1, self.total
            self.total = float(logs["loss"]) * self.calls
            ends_epoch = observer.steps_left_in_epoch() == length
            model.stop_training = not observer.after_steps(length, self.total - previous)
            if ends_epoch:
                backend.refresh_variables(model)
                model.reset_metrics()
                self.calls, self.total = 0, 0.0

    xla = backend.xla and (backend.name == "jax" or backend.replicas == 1)  # else Keras turns it off, noisily
    model.compile(model.optimizer, model.loss, jit_compile=xla, steps_per_execution=length, auto_scale_loss=False)
    model.fit(batches, steps_per_epoch=steps, callbacks=[Relay()], verbose=0, shuffle=False)


def run_custom(
    model: keras.Model, backend: Any, batches: Any, observer: Observer, *, batch_size: int, per_call: int
) -> None:
    strategy, weights = backend.strategy, model.trainable_weights
    # Batch normalisation talks to the other replicas, which cannot happen inside one replica's compiled function.
    is_alone = backend.replicas == 1 or not any(
        isinstance(layer, keras.layers.BatchNormalization) and layer.trainable for layer in model._flatten_layers()
    )

    def loss_and_gradients(inputs: Any, target: Any) -> tuple[tf.Tensor, list[Any]]:
        with tf.GradientTape() as tape:
            # Gradients are summed over replicas, so each divides by the global batch.
            loss = tf.reduce_sum(model.loss(target, model(inputs, training=True))) / batch_size
            if model.losses:
                loss += tf.add_n(model.losses) / backend.replicas
        return loss, tape.gradient(loss, weights)

    compute = loss_and_gradients
    if backend.xla and is_alone:
        compute = tf.function(loss_and_gradients, jit_compile=True, autograph=False)

    def step(inputs: Any, target: Any) -> tf.Tensor:
        loss, gradients = compute(inputs, target)
        model.optimizer.apply(gradients, weights)
        return loss

    @tf.function
    def take_steps(iterator: Any, count: tf.Tensor) -> tf.Tensor:
        total = tf.constant(0.0)
        for _ in tf.range(count):
            tf.autograph.experimental.set_loop_options(parallel_iterations=1)
            total += strategy.reduce("SUM", strategy.run(step, next(iterator)), axis=None)
        return total

    iterator, going = iter(batches), True
    while going:
        count = min(per_call, observer.steps_left_in_epoch())
        going = observer.after_steps(count, float(take_steps(iterator, tf.constant(count))) / count)
