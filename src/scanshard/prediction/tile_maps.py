"""Packs a predicted tile's probabilities, with a small picture of it for the slide's overlay."""

import math
import struct
from typing import Any

import imagecodecs
import numpy as np
from isal import isal_zlib
from numpy.typing import NDArray
from PIL import Image

OVERLAY_SIDE = 2048


def overlay_scale(height: int, width: int) -> int:
    """Returns by how much a slide is shrunk for its overlay."""
    return math.ceil(max(height, width) / OVERLAY_SIDE)


def pack_tile(probabilities: NDArray[Any], pixels: NDArray[Any], picture_side: int) -> bytes:
    picture = Image.fromarray(pixels.astype(np.uint8)).resize(
        (min(picture_side, len(pixels)),) * 2, Image.Resampling.BOX
    )
    # 256 steps are plenty, and compress well: most of a slide is near 0.
    packed = isal_zlib.compress(np.rint(probabilities * 255).astype(np.uint8).tobytes(), 1)
    return struct.pack("<I", len(packed)) + packed + imagecodecs.jpeg8_encode(np.asarray(picture), 90)


def small_picture(pixels: NDArray[Any], window: NDArray[Any], side: int) -> bytes:
    """A JPEG of a tile of any depth. Its first three channels are red, green and blue."""
    step = max(len(pixels) // (2 * side), 1)
    shades = np.clip((pixels[::step, ::step, :3] - window[0]) * (255 / (window[1] - window[0])), 0, 255)
    colours = np.pad(shades, ((0, 0), (0, 0), (0, 3 - shades.shape[2])), "edge").astype(np.uint8)
    picture = Image.fromarray(colours).resize((min(side, len(colours)),) * 2, Image.Resampling.BOX)
    return bytes(imagecodecs.jpeg8_encode(np.asarray(picture), 90))


def tile_probabilities(content: bytes) -> NDArray[np.uint8]:
    (length,) = struct.unpack_from("<I", content)
    values = np.frombuffer(isal_zlib.decompress(content[4 : 4 + length]), np.uint8)
    return values.reshape(math.isqrt(len(values)), -1)


def tile_picture(content: bytes) -> NDArray[np.uint8]:
    return imagecodecs.jpeg8_decode(content[4 + struct.unpack_from("<I", content)[0] :])
