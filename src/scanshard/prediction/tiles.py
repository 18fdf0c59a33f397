"""Where a tile lies in its slide, and the small picture of it that the slide's overlay is made from."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import imagecodecs
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from scanshard.formats.slides.sampling import scaled_size

_OVERLAY_SIDE = 2048


class TilePlace(NamedTuple):
    """A tile's corner and side, and its slide's size, in the pixels that masks are drawn in."""

    left: int
    top: int
    side: int
    slide_size: tuple[int, int]

    @classmethod
    def of(cls, row: Mapping[str, Any]) -> Self:
        """The kind `slides` draws at the scale of its tiles, and `hubmap` at the slide's own."""
        size = row["slide_width"], row["slide_height"]
        if row.get("scale"):
            return cls(row["left"], row["top"], row["width"], scaled_size(*size, row["scale"]))
        return cls(row["x"], row["y"], row["width"] * row["downscale"], size)

    @property
    def shrink(self) -> int:
        """By how much the slide is shrunk for its overlay."""
        return math.ceil(max(self.slide_size) / _OVERLAY_SIDE)


def small_picture(pixels: NDArray[Any], window: NDArray[Any], side: int) -> bytes:
    """A JPEG of a tile of any depth. Its first three channels are red, green and blue."""
    step = max(len(pixels) // (2 * side), 1)
    shades = np.clip((pixels[::step, ::step, :3] - window[0]) * (255 / (window[1] - window[0])), 0, 255)
    colours = np.pad(shades, ((0, 0), (0, 0), (0, 3 - shades.shape[2])), "edge").astype(np.uint8)
    picture = Image.fromarray(colours).resize((min(side, len(colours)),) * 2, Image.Resampling.BOX)
    return bytes(imagecodecs.jpeg8_encode(np.asarray(picture), 90))
