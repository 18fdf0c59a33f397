"""Merges a pyramid of feature maps into one of the image's size, as a U-Net does."""

from collections.abc import Sequence
from typing import Any

from keras import layers

DECODER_FILTERS = (16, 32, 64, 128, 256)  # from full size down


def decoded(pyramid: Sequence[Any]) -> Any:
    *skips, x = pyramid
    for skip, filters in reversed(list(zip(skips, DECODER_FILTERS, strict=False))):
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
