"""Draws masks on pictures and on three planes of a volume, and encodes pictures for reports."""

import io
from collections.abc import Sequence
from typing import Any

import imagecodecs
import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFilter

from scanshard.formats.resize import resize_labels

PREDICTED, TRUE = (0, 200, 120), (20, 60, 255)
COLOUR_KEY = "Predictions are green, and the truth is outlined in blue."
Labels = NDArray[Any] | None

_COLOURS = {
    "orange": (255, 160, 0),
    "sky blue": (70, 180, 255),
    "green": (0, 210, 120),
    "pink": (255, 110, 190),
    "yellow": (245, 235, 60),
    "red": (240, 60, 40),
    "violet": (160, 120, 255),
    "white": (255, 255, 255),
}
_UNKNOWN = 255  # a label that is dimmed, and not coloured
_SIDE, _GAP = 220, 4  # pixels
_SHOWN_RANGE = 0.5, 99.8  # percentiles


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
    if format == "PNG" and not longest_side:  # Pillow tries every filter on every row, which takes three times as long
        how = {"strategy": imagecodecs.PNG.STRATEGY.RLE, "filter": imagecodecs.PNG.FILTER.UP}
        return bytes(imagecodecs.png_encode(np.ascontiguousarray(picture), 3, **how))
    image, content = Image.fromarray(picture), io.BytesIO()
    if longest_side:
        image.thumbnail((longest_side, longest_side), Image.Resampling.HAMMING)
    image.save(content, format, quality=88, compress_level=3)
    return content.getvalue()


def colour_key(names: Sequence[str]) -> str:
    """Says which colour each class has. The first of `names` is the background.

    >>> colour_key(["background", "liver", "tumour"])
    'Colours: liver is orange, tumour is sky blue.'
    """
    said = ", ".join(f"{name} is {colour}" for name, colour in zip(names[1:], _COLOURS, strict=False))
    return f"Colours: {said}, and then they repeat." if len(names) > len(_COLOURS) + 1 else f"Colours: {said}."


def colour_of(index: int) -> tuple[int, int, int]:
    return list(_COLOURS.values())[(index - 1) % len(_COLOURS)]


def _panel(shades: NDArray[Any], labels: Labels, height: int, width: int) -> NDArray[np.uint8]:
    """`shades` are from 0 to 1."""
    image = Image.fromarray(np.rint((shades[..., 0] if shades.shape[2:] == (1,) else shades) * 255).astype("u1"))
    picture = np.asarray(image.convert("RGB").resize((width, height), Image.Resampling.BILINEAR))
    if labels is not None:
        labels = resize_labels(labels, height, width)
        picture = np.where(labels[..., None] == _UNKNOWN, picture // 2, picture)
        for index in np.unique(labels[(labels > 0) & (labels != _UNKNOWN)]).tolist():
            picture = outlined(picture, labels == index, colour_of(index), 0.2)
    return picture


def _sheet(rows: Sequence[Sequence[NDArray[np.uint8]]]) -> bytes:
    def spaced(panel: NDArray[np.uint8], height: int) -> NDArray[np.uint8]:
        above = (height - len(panel)) // 2
        return np.pad(panel, ((above, height - len(panel) - above + _GAP), (0, _GAP), (0, 0)))

    return encoded(np.vstack([np.hstack([spaced(own, max(map(len, row))) for own in row]) for row in rows]))


def image_view(shades: NDArray[Any], truth: Labels, predicted: Labels, aspect: float) -> bytes:
    """Draws the truth, if there is one, beside the prediction. `aspect` is the image's width over its height."""
    size = [max(round(1.5 * _SIDE * side / max(aspect, 1)), 1) for side in (1, aspect)]
    return _sheet([[_panel(shades, own, *size) for own in (truth, predicted) if own is not None]])


def volume_view(
    values: NDArray[Any], spacing: Sequence[float] | NDArray[Any], truth: Labels, predicted: Labels
) -> bytes:
    """Axial, coronal and sagittal planes, with a row for the truth and one for the prediction, if they are given.

    The planes are those that hold most of the truth. The patient's left is on the right, as radiologists have it.
    """
    masks = [own for own in (truth, predicted) if own is not None]
    rows: list[Labels] = [*masks] or [None]
    guide = next((own for own in masks if own.any()), None)
    at: list[int] = []
    for axis, side in enumerate(values.shape):
        if guide is None:
            at.append(side // 2)
        else:
            areas = np.count_nonzero(guide[tuple(at)], axis=tuple(range(1, 3 - axis)))
            fullest = np.flatnonzero(areas == areas.max())
            at.append(int(fullest[len(fullest) // 2]))

    def plane(volume: NDArray[Any], axis: int) -> NDArray[Any]:
        return np.moveaxis(volume, axis, 0)[at[axis]][:: -1 if axis else 1]  # the head is up

    low, high = np.percentile(np.concatenate([plane(values, axis).ravel() for axis in range(3)]), _SHOWN_RANGE)
    if low < -900 and high > 100:  # CT, whose soft tissue would be one grey
        low, high = -200, 300
    lengths = np.multiply(spacing, values.shape)
    sizes = np.maximum(np.rint(lengths / lengths.max() * _SIDE), 1).astype(int)

    def panel(labels: Labels, axis: int) -> NDArray[np.uint8]:
        shades = np.clip((plane(values, axis) - low) / (high - low or 1), 0, 1)
        return _panel(shades, None if labels is None else plane(labels, axis), *np.delete(sizes, axis).tolist())

    return _sheet([[panel(labels, axis) for axis in range(3)] for labels in rows])
