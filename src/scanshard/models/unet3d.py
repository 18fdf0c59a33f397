"""A 3-D U-Net whose depth and kernels follow its patch and spacing, after nnU-Net.

It pools and upsamples, since strided and transposed 3-D convolutions are four times slower on a CPU.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import keras
from keras import layers, ops

from scanshard.models import FeatureName, Features, ModelSpec

Sides = tuple[int, ...]

_MOST_FILTERS, _MOST_POOLINGS = 320, 5
_SHORTEST_POOLED = 8
_NARROW = 12  # filters at full size. So narrow a network is meant for a CPU, and is built to be quick there.


def levels(shape: Sequence[int], spacing: Sequence[float]) -> Iterator[tuple[Sides, Sides]]:
    """Yields each level's pooling and kernel. An axis of thick slices is pooled only once the others are as coarse.

    >>> list(levels([8, 16, 16], [3, 1, 1]))
    [((1, 1, 1), (1, 3, 3)), ((1, 2, 2), (3, 3, 3)), ((2, 2, 2), (3, 3, 3))]
    """
    pool: Sides = (1, 1, 1)
    for _ in range(_MOST_POOLINGS + 1):
        yield pool, tuple(3 if step <= 2 * min(spacing) else 1 for step in spacing)
        steps = [step for side, step in zip(shape, spacing, strict=True) if side >= _SHORTEST_POOLED]
        if not steps:
            return
        pool = tuple(
            2 if side >= _SHORTEST_POOLED and step < 2 * min(steps) else 1
            for side, step in zip(shape, spacing, strict=True)
        )
        shape = [-(-side // by) for side, by in zip(shape, pool, strict=True)]
        spacing = [step * by for step, by in zip(spacing, pool, strict=True)]


def unet3d(spec: ModelSpec, feature: FeatureName) -> Features:
    volume = x = keras.Input(spec.input_shape, name="volume")
    plan, skips, width = list(levels(spec.input_shape[:3], spec.spacing or (1, 1, 1))), [], spec.width or _NARROW
    convolve = partial(_convolution, by_slices=width <= _NARROW)
    for level, (pool, kernel) in enumerate(plan):
        x = layers.MaxPooling3D(pool, padding="same")(x) if level else x
        for _ in range(2):
            x = convolve(x, min(width << level, _MOST_FILTERS), kernel)
        skips.append(x)
    if feature == "pooled":
        pooled = layers.Concatenate()([layers.GlobalAveragePooling3D()(x), layers.GlobalMaxPooling3D()(x)])
        return Features("unet3d", volume, pooled=layers.Dropout(spec.dropout_or(0.2))(pooled))
    x = layers.SpatialDropout3D(spec.dropout)(x) if spec.dropout else x
    for (pool, _), (_, kernel), skip in reversed(list(zip(plan[1:], plan, skips, strict=False))):
        x = layers.UpSampling3D(pool)(layers.Dense(skip.shape[-1])(x))
        extra = [(0, own - wanted) for own, wanted in zip(x.shape[1:4], skip.shape[1:4], strict=True)]
        x = layers.Add()([layers.Cropping3D(extra)(x) if any(end for _, end in extra) else x, skip])
        for _ in range(1 if width <= _NARROW else 2):
            x = convolve(x, skip.shape[-1], kernel)
    return Features("unet3d", volume, pyramid=[x])


def _convolution(x: Any, filters: int, kernel: Sides, by_slices: bool) -> Any:
    settings = {"padding": "same", "use_bias": False, "kernel_initializer": "he_normal"}
    if by_slices:
        # The same sums as a 2-D convolution of each slice with its neighbours, which a CPU does twice as fast.
        sides, margin = x.shape[1:4], kernel[0] - 1
        padded = layers.ZeroPadding1D(margin // 2 + 1)(layers.Reshape((sides[0], -1))(x))
        # The gradient of a split is several times quicker than that of cropping.
        shifted = (ops.split(padded, [at + 1, at + 1 + sides[0]], axis=1)[1] for at in range(kernel[0]))
        slices = ops.concatenate([ops.reshape(each, (-1, *x.shape[2:])) for each in shifted], axis=3)
        x = ops.reshape(layers.Conv2D(filters, kernel[1:], **settings)(slices), (-1, *sides, filters))
    else:
        x = layers.Conv3D(filters, kernel, **settings)(x)
    return layers.ReLU()(layers.GroupNormalization(groups=4)(x))
