"""Pretrained convolutional backbones as encoders: from Keras's applications, or from the Hub through keras-hub."""

import math
from typing import Any

import keras
import numpy as np
from keras import layers

from scanshard.models import APPLICATIONS, FeatureName, Features, ModelSpec
from scanshard.models.convnets import DECODER_FILTERS
from scanshard.support import storage
from scanshard.support.errors import ScanshardError, one_line
from scanshard.support.hub import HUB_PREFIX, repository_of
from scanshard.support.quiet import importing, quietly

Scaling = tuple[Any, Any]  # a factor and an offset, each one number or one for each channel
_IMAGENET_MEAN, _IMAGENET_SPREAD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_SCALINGS: dict[str, Scaling] = {  # from 0..1
    "caffe": (255.0, [-103.939, -116.779, -123.68]),  # after swapping to blue, green, red
    "symmetric": (2.0, -1.0),
    "torch": (
        [1 / spread for spread in _IMAGENET_SPREAD],
        [-m / s for m, s in zip(_IMAGENET_MEAN, _IMAGENET_SPREAD, strict=True)],
    ),
    "bytes": (255.0, 0.0),
}


def in_colour(image: Any) -> Any:
    """Gives an image three channels. Grey is repeated, and other counts get a learnt mix that starts as their mean."""
    channels = image.shape[-1]
    if channels in (1, 3):
        return image if channels == 3 else layers.Concatenate()([image] * 3)
    return layers.Conv2D(3, 1, kernel_initializer=keras.initializers.Constant(1 / channels), name="to_rgb")(image)


def backbone(spec: ModelSpec, feature: FeatureName) -> Features:
    image = keras.Input(spec.input_shape, name="image")
    x, shape = in_colour(image), (*spec.input_shape[:2], 3)
    if spec.name.startswith(HUB_PREFIX):
        encoder, scaling = _hub_encoder(spec, shape)
    else:
        name, mode = APPLICATIONS[spec.name.lower().replace("-", "")]
        encoder, scaling = _application(name, spec, shape), _SCALINGS[mode]
        x = keras.ops.flip(x, axis=-1) if mode == "caffe" else x
    x = layers.Rescaling(*scaling, name="scaled")(x)

    if feature == "pyramid":
        encoder = keras.Model(encoder.inputs[0], _last_at_each_scale(encoder, shape[0]), name="encoder")
    _set_trainable(encoder, spec)
    if feature == "pyramid":
        return Features("backbone_unet", image, pyramid=[x, *encoder(x)])
    x = layers.GlobalAveragePooling2D()(encoder(x))
    x = layers.Dropout(spec.dropout_or(0.2))(x)
    return Features("backbone", image, pooled=x)


def import_hub() -> Any:
    try:
        with quietly(), importing():
            import keras_hub
    except ImportError as error:
        raise ScanshardError(
            'A convolutional hf:// model needs keras-hub. Install it with: pip install ".[hub]"'
        ) from error
    return keras_hub


def _hub_encoder(spec: ModelSpec, shape: tuple[int, ...]) -> tuple[Any, Scaling]:
    from huggingface_hub import snapshot_download

    hub, repository = import_hub(), repository_of(spec.name)
    if spec.weights not in (None, "imagenet", "none"):
        raise ScanshardError(f"{spec.name} brings its own weights. Leave out --weights.")
    try:
        with quietly():
            preset = spec.name
            if repository["revision"]:  # keras-hub knows no revisions, but reads a folder
                files = ["*.json"] if spec.weights == "none" else ["*.json", "*.safetensors", "*.h5"]
                preset = str(snapshot_download(**repository, allow_patterns=files))
            encoder = hub.models.Backbone.from_preset(preset, load_weights=spec.weights != "none", image_shape=shape)
            converter = hub.layers.ImageConverter.from_preset(preset)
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
    scale, offset = (getattr(converter, name, None) for name in ("scale", "offset"))  # each: none, one or three
    factors = np.broadcast_to(np.asarray(1 if scale is None else scale, float) * 255, 3)
    return encoder, (factors.tolist(), np.broadcast_to(np.asarray(0 if offset is None else offset, float), 3).tolist())


def _application(name: str, spec: ModelSpec, shape: tuple[int, ...]) -> keras.Model:
    def built(weights: str | None) -> keras.Model:
        return getattr(keras.applications, name)(include_top=False, weights=weights, input_shape=shape)

    weights = spec.weights or "imagenet"
    try:
        if weights in ("imagenet", "none"):
            return built(None if weights == "none" else weights)
        with storage.local_copy(storage.absolute(weights)) as file:
            encoder = built(None)
            encoder.load_weights(file)
        _correct_efficientnet(encoder)
        return encoder
    except ScanshardError:
        raise
    except Exception as error:  # Keras raises a bare Exception for a failed download
        if "Input size must be at least" in str(error):
            raise ScanshardError(
                f"{name} cannot take {shape[0]} x {shape[1]} images ({one_line(error)}). Raise --size."
            ) from error
        raise ScanshardError(
            f"Cannot load the weights '{weights}' for {name} ({one_line(error)[:200]}). "
            f"Give --weights a .weights.h5 or .h5 file of {name} without its top, or 'none'."
        ) from error


def _correct_efficientnet(encoder: keras.Model) -> None:
    """Corrects EfficientNet's ImageNet file, which holds a deviation where a variance belongs.

    Keras makes this correction only when it downloads the file itself.
    """
    for layer in encoder.layers:
        if isinstance(layer, layers.Normalization) and layer.weights:
            mean, variance, *rest = layer.get_weights()
            if np.allclose(variance, _IMAGENET_SPREAD):
                layer.set_weights([mean, variance**2, *rest])
                layer.finalize_state()


def _set_trainable(encoder: keras.Model, spec: ModelSpec) -> None:
    encoder.trainable = not spec.freeze
    for layer in encoder._flatten_layers():
        if isinstance(layer, layers.BatchNormalization):
            # Pretrained statistics beat those of a small batch. New ones are shared, to equal one replica's.
            layer.trainable = spec.weights == "none" and not spec.freeze
            # JAX always shares them, and Keras refuses the flag there.
            layer.synchronized = layer.trainable and keras.backend.backend() == "tensorflow"


def _last_at_each_scale(encoder: keras.Model, side: int) -> list[Any]:
    """The deepest feature map at a half, a quarter and so on of the image."""
    last = {}
    for layer in encoder.layers:
        shape: Any = getattr(layer.output, "shape", ())
        is_map = len(shape) == 4 and shape[3] > 3 and not isinstance(layer, layers.ZeroPadding2D | layers.Reshape)
        if is_map and (halvings := round(math.log2(side / shape[1]))) <= len(DECODER_FILTERS):
            last[halvings] = layer.output
    return [last[halvings] for halvings in sorted(last) if halvings]
