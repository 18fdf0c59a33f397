"""Takes a compiled model from its checkpoint through the steps that are left. Every model is trained through this."""

import keras

from scanshard.support.errors import ScanshardError
from scanshard.support.messages import log
from scanshard.training import loops
from scanshard.training.backends import Batches
from scanshard.training.checkpoints import Checkpoint
from scanshard.training.monitor import Monitor, saved_variables


def restore(model: keras.Model, checkpoint: Checkpoint, folder: str) -> None:
    variables = saved_variables(model)
    if [tuple(variable.shape) for variable in variables] != [value.shape for value in checkpoint.values]:
        raise ScanshardError(
            f"The checkpoint in {folder} is of a model with other layers. Add --overwrite to start afresh."
        )
    for variable, value in zip(variables, checkpoint.values, strict=True):
        variable.assign(value.astype(variable.dtype))  # the backends count steps and seeds in different types
    log.info("Resuming from step %s.", f"{checkpoint.progress.step:,}")


def take_steps(monitor: Monitor, batches: Batches, loop: str = "fit") -> None:
    model, backend, per_call = monitor.model, monitor.backend, loops.steps_per_call(monitor.options, monitor.backend)
    stream = backend.distribute(batches, monitor.batch_size)
    with monitor.running(), backend.iterating():
        if loop == "jax":
            from scanshard.training.jax_loop import run_jax

            run_jax(model, backend, stream, monitor, per_call)
            return
        if loop == "custom":
            loops.run_custom(model, backend, stream, monitor, batch_size=monitor.batch_size, per_call=per_call)
            return
        with backend.scope():
            per_epoch = monitor.schedule.steps_per_epoch
            loops.run_fit(
                model, backend, stream, monitor, steps=monitor.steps_left, per_epoch=per_epoch, per_call=per_call
            )
