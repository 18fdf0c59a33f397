"""Keras networks: seeding, precision, saving and loading, and thin wrappers that preprocess and score on the device."""

import os
import tempfile
from collections.abc import Callable, Sequence
from typing import Any

import google_crc32c
import keras
import numpy as np
import tensorflow as tf
from keras import ops
from keras.src.backend.common import global_state

from scanshard.feeding.arrays import present
from scanshard.models.backbones import import_hub
from scanshard.models.transformers.files import HUB_PREFIX
from scanshard.support import storage
from scanshard.support.config.options import DeviceOptions
from scanshard.support.errors import ScanshardError, one_line
from scanshard.support.host import on_leaving
from scanshard.tasks.base import LOGITS, Task
from scanshard.training.card import NETWORK, Embed, ModelCard, require_intact

_KERAS_STATE = ("global_random_seed", "global_seed_generator")
_EMBEDDING_WIDTH = 256


def precision_policy(options: DeviceOptions, accelerator: str) -> str:
    wants_bfloat16 = accelerator == "tpu" if options.precision == "auto" else options.precision != "float32"
    return "mixed_bfloat16" if wants_bfloat16 else "float32"


def set_precision(network: keras.Model, policy: str) -> None:
    """Weights stay float32 under either policy, and so does the last layer's arithmetic."""
    for layer in network._flatten_layers():
        is_outer = isinstance(layer, keras.Model | keras.layers.InputLayer)
        if not is_outer:
            layer.dtype_policy = "float32" if layer is network.layers[-1] or _needs_float32(layer) else policy


def _needs_float32(layer: keras.Layer) -> bool:
    """In bfloat16, group normalisation's variance can come out negative.

    TensorFlow's gradient of an interpolation is always float32, and XLA refuses to mix that with bfloat16.
    """
    resizes = isinstance(layer, keras.layers.Resizing | keras.layers.UpSampling2D)
    return (resizes and layer.interpolation != "nearest") or isinstance(layer, keras.layers.GroupNormalization)


def save_network(network: keras.Model, folder: str) -> int:
    """Returns the file's checksum. It is saved as float32, so that it runs well anywhere."""
    set_precision(network, "float32")
    for layer in network._flatten_layers():
        if isinstance(layer, keras.layers.BatchNormalization):
            layer.synchronized = False  # it matters only in training, and JAX could not load it
    with tempfile.TemporaryDirectory() as scratch:
        network.save(os.path.join(scratch, NETWORK))
        content = storage.read_bytes(os.path.join(scratch, NETWORK))
    storage.write_bytes(storage.join(folder, NETWORK), content)
    return google_crc32c.value(content)


def load_model(folder: str, card: ModelCard) -> keras.Model:
    if card.model.startswith(HUB_PREFIX) and not card.transformer:
        import_hub()  # registers its layers
    return load_network(folder, card.network_crc32c)


def load_network(folder: str, crc32c: int) -> keras.Model:
    path = storage.join(folder, NETWORK)
    require_intact(folder, crc32c)
    with storage.local_copy(path) as local:
        try:
            return keras.saving.load_model(local, compile=False, safe_mode=True)
        except Exception as error:
            raise ScanshardError(
                f"Keras's safe mode cannot load {path} ({one_line(error)[:160]}). Register custom layers with "
                "keras.saving.register_keras_serializable, name their module with --import-module, "
                "and use no Lambda layer."
            ) from error


def seed_generators(seed: int) -> None:
    """Seeds the global generators, from which Keras's layers draw, and restores them for the calling program later."""
    on_leaving(tf.random.set_seed, tf.compat.v1.random.get_seed(None)[0])
    for name in _KERAS_STATE:
        on_leaving(global_state.set_global_attribute, name, global_state.get_global_attribute(name))
    keras.utils.set_random_seed(seed)


class Plain(keras.Model):
    """A network's own outputs, in float32."""

    def __init__(self, network: keras.Model) -> None:
        super().__init__(dtype="float32", autocast=False)
        self.network, self.built = network, True

    def call(self, inputs: Any, training: bool = False) -> Any:
        return self.named_outputs(present(inputs, ops), training)

    def named_outputs(self, seen: Any, training: bool = False) -> dict[str, Any]:
        found = self.network(seen, training=training)
        named = found if isinstance(found, dict) else {LOGITS: found}
        return {name: ops.cast(values, "float32") for name, values in named.items()}


class Learner(Plain):
    """The model that is trained. `shift` is added to its logits."""

    def __init__(self, network: keras.Model, shift: Any = 0.0) -> None:
        super().__init__(network)
        self._shift = shift

    def call(self, inputs: Any, training: bool = False) -> Any:
        return super().call(inputs, training)[LOGITS] + self._shift


def training_losses(task: Task, smoothing: float | None, mixes: bool = False) -> Callable[[Any, Any], Any]:
    """The task's losses, with label smoothing, and against the pairs of targets that `feeding.mixup` makes."""

    def smoothed(target: Any, logits: Any) -> Any:
        found = task.losses(target, logits)
        return (1 - smoothing) * found + smoothing * task.even_losses(target, logits) if smoothing else found

    def mixed(packed: Any, logits: Any) -> Any:
        shape = task.target.array_for(logits.shape[1:])[0]
        shares, pair = packed[:, 0], ops.split(packed[:, 1:], 2, axis=1)
        own, other = (smoothed(ops.reshape(each, (-1, *shape)), logits) for each in pair)
        return shares * own + (1 - shares) * other

    return mixed if mixes else smoothed


class Scorer(Plain):
    """The model that validates. It gives each example's `loss`, and the task's validation `values`."""

    def __init__(self, network: keras.Model, task: Task) -> None:
        super().__init__(network)
        self.task = task

    def call(self, batch: Any, training: bool = False) -> Any:
        logits, target = super().call(batch["inputs"])[LOGITS], batch[self.task.target.feature]
        return {"loss": self.task.losses(target, logits), "values": self.task.validation_values(target, logits)}


class Predictor(Plain):
    """The model that predicts. Its `output` is what the task decodes, averaged over the image and each of its `flips`.

    The network's other outputs are passed on, as the unflipped image gives them.
    """

    def __init__(self, network: keras.Model, task: Task, flips: Sequence[tuple[int, ...]] = ()) -> None:
        super().__init__(network)
        self.task, self._flips = task, tuple(flips)

    def call(self, inputs: Any, training: bool = False) -> Any:
        seen = present(inputs, ops)
        outputs = self.named_outputs(seen)
        output = self.task.with_flips(
            self.task.decode(outputs), lambda own: self.task.decode(self.named_outputs(own)), seen, self._flips, ops
        )
        others = {name: values for name, values in outputs.items() if name != LOGITS}
        return others | self.task.derived(output) | {"output": output}


def last_layer_of(network: keras.Model) -> keras.Model:
    """The head that was trained on a frozen encoder's embeddings."""
    trained = network.layers[-1]
    embedding, layer = keras.Input(trained.input.shape[1:]), type(trained).from_config(trained.get_config())
    head = keras.Model(embedding, layer(embedding))
    layer.set_weights(trained.get_weights())
    return head


def with_embedding(network: keras.Model, embed: Embed) -> keras.Model:
    """Adds the output `embedding`: the input of the last layer, or the pooled feature map if that was flattened.

    For the exam stage, it begins with the logit and is narrowed.
    """
    if embed is None:
        return network
    flatten = next((layer for layer in network.layers[-2:] if isinstance(layer, keras.layers.Flatten)), None)
    is_map = flatten is not None and len(flatten.input.shape) == 4
    features = flatten.input if flatten and is_map else network.layers[-1].input
    if not is_map and len(getattr(features, "shape", ())) != 2:
        raise ScanshardError(f"The model '{network.name}' has no embedding. End it in a Dense layer on one vector.")
    # The network is nested, or a new operation could get the name that one of its own was saved with.
    seen = keras.Input(network.inputs[0].shape[1:], dtype=network.inputs[0].dtype)
    logits, embedding = keras.Model(network.inputs[0], [network.outputs[0], features])(seen)
    if is_map:
        embedding = ops.concatenate([ops.mean(embedding, (1, 2)), ops.max(embedding, (1, 2))], axis=1)
    embedding = ops.cast(embedding, "float32")
    if embed == "exam":
        embedding = ops.concatenate([ops.cast(logits, "float32"), _narrowed(embedding)], 1)
    return keras.Model(seen, {LOGITS: logits, "embedding": embedding})


def _narrowed(embedding: Any) -> Any:
    """Narrows an embedding by a fixed random projection, which keeps distances. RSNA's slices then fit in memory."""
    width = embedding.shape[1]
    if width <= _EMBEDDING_WIDTH:
        return embedding
    # RandomState's stream is frozen across NumPy's releases, and stored exam stages rely on it.
    projection = np.random.RandomState(0).standard_normal((width, _EMBEDDING_WIDTH)) / np.sqrt(width)
    return ops.matmul(embedding, projection.astype(np.float32))
