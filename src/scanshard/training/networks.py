"""Saving, loading and setting the precision of a Keras network."""

import os
import tempfile

import google_crc32c
import keras

from scanshard.models.hub import import_hub
from scanshard.models.transformers.files import HUB_PREFIX
from scanshard.support import plugins, storage
from scanshard.support.config.options import DeviceOptions
from scanshard.support.errors import ScanshardError, one_line
from scanshard.training.card import NETWORK, ModelCard, require_intact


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


def register_custom_layers(options: DeviceOptions) -> None:
    """Imports the module of `--import-module`, so that Keras can load the layers that it defines."""
    if options.import_module:
        plugins.resolve(f"{options.import_module}:__name__")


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
