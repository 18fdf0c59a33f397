"""Reads a picture whose values or colours are classes, even if compression or smoothing has blurred their edges."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from scanshard.formats.photos import open_photo, read_photo
from scanshard.support.errors import RejectedInput, rejecting

MOST_VALUES = 5000
NEAR = 24  # two shades of a blurred mask are one class if no channel differs by more

_COLOUR = 1 << 24  # marks a code as red, green and blue, in place of a value
_MOST_SHARP_VALUES = 12
_PATCH = 3  # the side of the smallest even patch that shows a class
_LEAST_EVEN_SHARE = 0.4
_HALO_SHARE = 0.005  # of the largest class
_MOST_SHADES = 500
_A_PICTURE = "it is named like a mask and looks like a picture; move it away"


@dataclass(frozen=True)
class LabelPicture:
    """A code for each pixel: its value, its palette's index, or its colour."""

    codes: NDArray[Any]
    classes: list[int]  # the codes that were drawn, without 0
    is_blurred: bool  # then other codes lie between those

    @property
    def is_drawn(self) -> bool:
        """Whether it is made of even areas, as no photo is."""
        return bool((self.codes[1:] == self.codes[:-1]).mean() > _LEAST_EVEN_SHARE)

    @property
    def sharp_codes(self) -> NDArray[Any]:
        """The code of each pixel. In a blurred picture, each pixel takes the nearest code that was drawn."""
        if not self.is_blurred:
            return self.codes
        (codes, places), drawn = np.unique(self.codes, return_inverse=True), np.array([0, *self.classes])
        nearest = drawn[np.square(channels_of(codes)[:, None] - channels_of(drawn)).sum(axis=2).argmin(axis=1)]
        return nearest[places].reshape(self.codes.shape)

    def painted(self, class_of: dict[int, int]) -> NDArray[np.uint8]:
        """The class of each pixel."""
        codes, classes = np.array([*sorted(class_of.items()), (np.iinfo(np.int64).max, 0)]).T
        places = codes.searchsorted(self.sharp_codes)
        return classes.astype(np.uint8)[places] * (codes[places] == self.sharp_codes)


def name_of(code: int) -> str:
    """
    >>> name_of(2), name_of(_COLOUR | 0xFF0000)
    ('2', '#ff0000')
    """
    return f"#{code - _COLOUR:06x}" if code >= _COLOUR else str(code)


def red_as_value(codes: Collection[int]) -> dict[int, int]:
    """Returns each colour's red value, if the mask holds small numbers in its red channel alone, as PANDA's do.

    Returns nothing for any other mask.
    """
    are_values = all(code >= _COLOUR and not code & 0xFFFF and code >> 16 & 255 <= NEAR for code in codes)
    return {code: code >> 16 & 255 for code in codes} if are_values else {}


def channels_of(codes: Sequence[int] | NDArray[Any]) -> NDArray[np.int64]:
    column = np.asarray(codes, np.int64)[..., None]
    return np.where(column >= _COLOUR, column >> np.array([16, 8, 0]) & 255, column)


def are_near(code: int, other: int) -> bool:
    return bool(np.abs(np.subtract(*channels_of([code, other]))).max() <= NEAR)


def read_label_picture(content: bytes, name: str) -> LabelPicture:
    image = open_photo(content, name)
    is_lossy = image.format in ("JPEG", "MPO") or (image.format == "WEBP" and b"VP8L" not in content[:64])
    with rejecting("its pixels cannot be decoded"):
        if image.mode == "P" and not _is_grey_palette(image):
            codes = np.asarray(image).astype(np.int32)
        elif is_see_through(image):
            # The background is transparent, so black ink shows only in its opacity.
            ink, opacity = codes_of(np.asarray(image.convert("RGB")), False), np.asarray(image.getchannel("A"))
            codes = np.where(opacity > opacity.max() / 2, np.where(ink == 0, 255, ink), 0)
        else:
            codes = codes_of(read_photo(content, name, None).pixels, is_lossy)
    values, counts = np.unique(codes, return_counts=True)
    if is_lossy or (len(values) > _MOST_SHARP_VALUES and _is_smoothed(values, counts)):
        return LabelPicture(codes, _drawn_codes(codes), True)
    found = LabelPicture(codes, values[values != 0].tolist(), False)
    if len(values) > MOST_VALUES or (len(values) > 64 and not found.is_drawn):
        raise RejectedInput(_A_PICTURE)
    return found


def is_see_through(image: Any) -> bool:
    return image.mode in ("RGBA", "LA") and image.getchannel("A").getextrema() != (255, 255)


def _is_grey_palette(image: Any) -> bool:
    """Whether it is a GIF with only greys in its palette. Its indices are then in any order, and are not classes."""
    colours = np.reshape(image.getpalette(), (-1, 3))[np.unique(image)]
    return image.format == "GIF" and not np.ptp(colours, axis=1).any()


def codes_of(pixels: NDArray[Any], is_lossy: bool) -> NDArray[Any]:
    if pixels.min() < 0 or pixels.max() >= _COLOUR or (pixels.dtype.kind == "f" and (pixels % 1).any()):
        raise RejectedInput("its values are not whole numbers from 0 up, as a mask's are; threshold it")
    wide = pixels.astype(np.int32)
    if pixels.shape[2] == 1:
        return wide[..., 0]
    red, green, blue = np.moveaxis(wide if pixels.dtype == np.uint8 else wide >> 8, 2, 0)
    is_grey = np.maximum(np.abs(red - green), np.abs(green - blue)) <= (NEAR // 3 if is_lossy else 0)
    return np.where(is_grey, wide[..., 1], _COLOUR | red << 16 | green << 8 | blue)


def _is_smoothed(values: NDArray[Any], counts: NDArray[Any]) -> bool:
    """Whether a mask was blurred by resizing.

    That leaves a few pixels each of many shades, spread over the whole range, while the numbers of objects count up
    from 1.
    """
    is_counted = values[-1] < min(2 * len(values), 255) or 255 < values[-1] < _COLOUR
    return not is_counted and bool(np.median(counts) < np.sort(counts)[-2] / 20)


def _drawn_codes(codes: NDArray[Any]) -> list[int]:
    """The codes that fill even patches, with the commonest first. A blurred edge has no such patch."""
    height, width = (side // _PATCH * _PATCH for side in codes.shape)
    patches = codes[:height, :width].reshape(height // _PATCH, _PATCH, -1, _PATCH).swapaxes(1, 2).reshape(-1, _PATCH**2)
    is_even = np.ptp(patches, axis=1) == 0
    is_even[~is_even] = np.ptp(channels_of(patches[~is_even]), axis=1).max(axis=1) <= NEAR // 2
    if is_even.mean() < _LEAST_EVEN_SHARE / 2:
        raise RejectedInput(_A_PICTURE)
    counts = Counter(patches[is_even, _PATCH**2 // 2].tolist())
    totals = Counter[int]()
    for code, shade in shades_of(counts).items():
        totals[shade] += counts[code] if shade else 0
    # Compression leaves a few even patches in the halo of each edge.
    found = [shade for shade, count in totals.most_common() if count > max(max(totals.values()) * _HALO_SHARE, 2)]
    brightest = 0 if found else int(codes.flat[channels_of(codes.ravel()).sum(axis=1).argmax()])
    if brightest and are_near(brightest, 0):
        raise RejectedInput("it is compressed with loss, and too dark to tell its classes apart; save it as a PNG")
    return [brightest] if brightest else found  # thin lines fill no patch


def shades_of(counts: Counter[int]) -> dict[int, int]:
    """Maps each code to the commonest one that it is linked to by a chain of near shades. Codes near black become 0."""
    from scipy.sparse.csgraph import connected_components

    common = [code for code, _ in counts.most_common(_MOST_SHADES)]
    codes, channels = [code for code in common if not are_near(code, 0)], channels_of(common)
    channels = channels[channels.max(axis=1, initial=0) > NEAR]
    groups = connected_components(np.abs(channels[:, None] - channels).max(axis=2, initial=0) <= NEAR)[1].tolist()
    return dict.fromkeys(common, 0) | {code: codes[groups.index(own)] for code, own in zip(codes, groups, strict=True)}
