"""Convolutional backbones from the Hugging Face Hub, through keras-hub."""

from typing import Any

from scanshard.models import ModelSpec
from scanshard.support.errors import ScanshardError, one_line
from scanshard.support.quiet import quietly

Scaling = tuple[Any, Any]  # a factor and an offset, each one number or one for each channel


def import_hub() -> Any:
    try:
        with quietly():
            import keras_hub
    except ImportError as error:
        raise ScanshardError(
            'A convolutional hf:// model needs keras-hub. Install it with: pip install ".[hub]"'
        ) from error
    return keras_hub


def hub_encoder(spec: ModelSpec, shape: tuple[int, ...]) -> tuple[Any, Scaling]:
    hub = import_hub()
    if spec.weights not in (None, "imagenet", "none"):
        raise ScanshardError(f"{spec.name} brings its own weights. Leave out --weights.")
    try:
        with quietly():
            encoder = hub.models.Backbone.from_preset(spec.name, load_weights=spec.weights != "none", image_shape=shape)
            converter = hub.layers.ImageConverter.from_preset(spec.name)
    except Exception as error:
        raise ScanshardError(
            f"Cannot load {spec.name} ({one_line(error)}). Check the name and the network, "
            "and that keras-hub has this architecture."
        ) from error
    if len(encoder.output_shape) != 4:
        raise ScanshardError(
            f"{spec.name} gives no feature map. Choose a convolutional backbone, or a transformer in the format of "
            "the `transformers` library."
        )
    return encoder, ([255.0 * float(each) for each in converter.scale], [float(each) for each in converter.offset])
