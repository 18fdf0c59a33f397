"""Compiles a model's steps for a TPU that is not here, and prints the memory that they need as JSON.

It runs as a process of its own under `ENVIRONMENT`, without which libtpu would look for Google's servers.
"""

import json
import sys
from dataclasses import dataclass
from typing import Any

from pydantic import TypeAdapter

from scanshard.fields.schema import TARGETS
from scanshard.models import ModelSpec, open_recipe
from scanshard.tasks import task_for

ENVIRONMENT = {
    "JAX_PLATFORMS": "cpu",
    "KERAS_BACKEND": "jax",
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_ACCELERATOR_TYPE": "v5litepod-8",
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
}


@dataclass(frozen=True)
class Chip:
    """A generation of TPU."""

    topology: str  # of one host, as libtpu names it
    memory: int  # of one device, in GiB
    devices: int = 1  # for each that an accelerator's name counts


CHIPS = {
    "v2": Chip("v2:2x2", 8),
    "v3": Chip("v3:2x2", 16),
    "v5e": Chip("v5e:2x4", 16),
    "v6e": Chip("v6e:2x4", 32),
    "7x": Chip("tpu7x:2x2x1", 96, devices=2),
}


def needed_bytes(
    chip: str, devices: int, batch: int, target: dict[str, Any], spec: dict[str, Any], precision: str
) -> dict[str, int | None]:
    """The bytes on each device for `training` and `prediction`, or None where the compiler finds no room.

    `batch` is each device's own.
    """
    import jax
    import keras
    import numpy as np
    from jax.experimental import topologies
    from jax.sharding import Mesh, NamedSharding, PartitionSpec

    from scanshard.training.loops import training_step, variables_of
    from scanshard.training.networks import Learner, Predictor, set_precision

    checked = TypeAdapter(ModelSpec).validate_python(spec)
    field, shape = TARGETS[target["task"]].model_validate(target), checked.input_shape
    labels = np.stack([np.full(field.label_shape, value) for value in (0, 1)])  # they set first weights, and no shape
    task = task_for(field).fitted_to(field.stacked(labels.tolist()))
    network = task.network(open_recipe(checked.name), checked)
    set_precision(network, precision)
    learner, predictor = Learner(network), Predictor(network, task)
    learner.compile(keras.optimizers.Adam(), task.losses, auto_scale_loss=False)
    learner.optimizer.build(learner.trainable_weights)
    mesh = Mesh(np.array(topologies.get_topology_desc(CHIPS[chip].topology, "tpu").devices[:devices]), ("batch",))
    everywhere = NamedSharding(mesh, PartitionSpec())

    def divided(shape: tuple[int, ...], dtype: str) -> Any:
        return jax.ShapeDtypeStruct(
            (batch * mesh.size, *shape), dtype, sharding=NamedSharding(mesh, PartitionSpec("batch"))
        )

    def needs(step: Any, *arguments: Any) -> int | None:
        try:
            memory = step.lower(*arguments).compile().memory_analysis()
        except jax.errors.JaxRuntimeError as error:
            if "RESOURCE_EXHAUSTED" in str(error):
                return None
            raise
        kept = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
        return int(kept + memory.temp_size_in_bytes + memory.generated_code_size_in_bytes)

    state = [
        [jax.ShapeDtypeStruct(each.shape, each.value.dtype, sharding=everywhere) for each in group]
        for group in variables_of(learner)
    ]
    if checked.vocabulary:
        inputs = {"tokens": divided(shape, "int32")}
    elif checked.spacing:
        inputs = {"seen": divided(shape, "float32")}
    else:
        inputs = {"pixels": divided(shape, "int16"), "window": divided((shape[-1], 2), "float32")}
    truth = divided(*field.array_for(shape))
    train = jax.jit(training_step(learner), donate_argnums=0, out_shardings=everywhere)
    predict = jax.jit(lambda trainable, others, inputs: predictor.stateless_call(trainable, others, inputs)[0])
    return {"training": needs(train, state, (inputs, truth)), "prediction": needs(predict, *state[:2], inputs)}


if __name__ == "__main__":
    from scanshard.support.host import process_settings

    with process_settings():
        print(json.dumps(needed_bytes(**json.loads(sys.argv[1]))))
