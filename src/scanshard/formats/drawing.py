"""Draws masks on pictures, and encodes pictures for reports."""

import io
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFilter

PREDICTED, TRUE = (0, 200, 120), (20, 60, 255)
COLOUR_KEY = "Predictions are green, and the truth is outlined in blue."


def outlined(
    picture: NDArray[Any], mask: NDArray[Any], colour: tuple[int, int, int], fill: float = 0
) -> NDArray[np.uint8]:
    inside = mask.astype(bool)
    thickness = 1 + max(inside.shape) // 800
    core = np.asarray(Image.fromarray(inside.astype(np.uint8)).filter(ImageFilter.MinFilter(2 * thickness + 1)), bool)
    drawn = picture.copy()
    drawn[inside] = drawn[inside] * (1 - fill) + np.multiply(colour, fill)
    drawn[inside & ~core] = colour
    return drawn


def encoded(picture: NDArray[np.uint8], format: str = "JPEG", longest_side: int | None = None) -> bytes:
    image, content = Image.fromarray(picture), io.BytesIO()
    if longest_side:
        image.thumbnail((longest_side, longest_side))
    image.save(content, format, quality=88, compress_level=3)
    return content.getvalue()
