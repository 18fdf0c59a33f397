"""Pretrained backbones, as a classifier or as the encoder of a U-Net."""

import math
from typing import Any

import keras
import numpy as np
from keras import layers

from scanshard import storage
from scanshard.models import APPLICATIONS, HUB_PREFIX, ModelSpec
from scanshard.models.hub import Scaling, hub_encoder
from scanshard.models.unet import mask_logits
from scanshard.support.errors import ScanshardError, one_line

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
_DECODER_FILTERS = (16, 32, 64, 128, 256)  # from full size down


def backbone(spec: ModelSpec) -> keras.Model:
    x = image = keras.Input(spec.input_shape, name="image")
    if spec.input_shape[2] == 1:
        x = layers.Concatenate()([x, x, x])
    elif spec.input_shape[2] != 3:
        mean = keras.initializers.Constant(1 / spec.input_shape[2])
        x = layers.Conv2D(3, 1, kernel_initializer=mean, name="to_rgb")(x)

    shape = (*spec.input_shape[:2], 3)
    if spec.name.startswith(HUB_PREFIX):
        encoder, scaling = hub_encoder(spec, shape)
    else:
        name, mode = APPLICATIONS[spec.name.lower().replace("-", "")]
        encoder, scaling = _application(name, spec, shape), _SCALINGS[mode]
        x = keras.ops.flip(x, axis=-1) if mode == "caffe" else x
    x = layers.Rescaling(*scaling, name="scaled")(x)

    if spec.task == "segment":
        encoder = keras.Model(encoder.inputs[0], _last_at_each_scale(encoder, shape[0]), name="encoder")
    _set_trainable(encoder, spec)
    if spec.task == "segment":
        return keras.Model(image, mask_logits(_decoded(encoder(x), x)), name="backbone_unet")
    x = layers.GlobalAveragePooling2D()(encoder(x))
    x = layers.Dropout(spec.dropout_or(0.2))(x)
    return keras.Model(image, layers.Dense(spec.outputs, kernel_initializer="zeros", name="logits")(x), name="backbone")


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
    """Its ImageNet file holds a deviation where a variance belongs. Keras makes up for that only on download."""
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
            layer.synchronized = layer.trainable


def _last_at_each_scale(encoder: keras.Model, side: int) -> list[Any]:
    """The deepest feature map at a half, a quarter and so on of the image."""
    last = {}
    for layer in encoder.layers:
        shape: Any = getattr(layer.output, "shape", ())
        is_map = len(shape) == 4 and shape[3] > 3 and not isinstance(layer, layers.ZeroPadding2D | layers.Reshape)
        if is_map and (halvings := round(math.log2(side / shape[1]))) <= len(_DECODER_FILTERS):
            last[halvings] = layer.output
    return [last[halvings] for halvings in sorted(last) if halvings]


def _decoded(features: list[Any], image: Any) -> Any:
    *skips, x = [image, *features]
    for skip, filters in reversed(list(zip(skips, _DECODER_FILTERS, strict=False))):
        x = layers.Concatenate()([_enlarged(x, skip), layers.GroupNormalization(groups=1)(skip)])
        x = layers.Conv2D(filters, 3, padding="same", use_bias=False)(x)
        x = layers.ReLU()(layers.GroupNormalization(groups=1)(x))
    return x


def _enlarged(x: Any, like: Any) -> Any:
    """Doubles, then pads or crops: some backbones round their sizes down and some up."""
    x = layers.UpSampling2D()(x)
    gaps = [wanted - present for wanted, present in zip(like.shape[1:3], x.shape[1:3], strict=True)]
    x = layers.ZeroPadding2D([(max(gap, 0) // 2, max(gap, 0) - max(gap, 0) // 2) for gap in gaps])(x)
    return layers.Cropping2D([(0, max(-gap, 0)) for gap in gaps])(x)
