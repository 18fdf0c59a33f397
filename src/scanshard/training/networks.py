"""Seeding, saving, loading and setting the precision of a Keras network."""

import os
import tempfile

import google_crc32c
import keras
import tensorflow as tf
from keras.src.backend.common import global_state

from scanshard.models.backbones import import_hub
from scanshard.models.transformers.files import HUB_PREFIX
from scanshard.support import storage
from scanshard.support.config.options import DeviceOptions
from scanshard.support.errors import ScanshardError, one_line
from scanshard.support.host import on_leaving
from scanshard.training.card import NETWORK, ModelCard, require_intact

_KERAS_STATE = ("global_random_seed", "global_seed_generator")


def precision_policy(options: DeviceOptions, accelerator: str) -> str:
    wants_bfloat16 = accelerator == "tpu" if options.precision == "auto" else options.precision != "float32"
    return "mixed_bfloat16" if wants_bfloat16 else "float32"


def set_precision(network: keras.Model, policy: str) -> None:
    """Weights stay float32 under either policy, and so does the last layer's arithmetic."""
    for layer in network._flatten_layers():
        is_outer = isinstance(layer, keras.Model | keras.layers.InputLayer)
        if not is_outer:
            # In bfloat16, group normalisation's variance can come out negative.
            is_exact = layer is network.layers[-1] or isinstance(layer, keras.layers.GroupNormalization)
            layer.dtype_policy = "float32" if is_exact else policy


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
