"""Reads a slide's mask that is a picture, of any size, as runs for each of its values."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from numpy.typing import NDArray

from scanshard.formats.label_pictures import codes_of, read_label_picture
from scanshard.formats.runs import Runs, runs_by_value
from scanshard.formats.slides.painting import Layer
from scanshard.formats.slides.pyramid import Level
from scanshard.formats.slides.tiff_layout import SLIDE_SUFFIX
from scanshard.formats.slides.tiff_pyramid import tiff_pyramid
from scanshard.support import limits, storage
from scanshard.support.errors import RejectedInput

_WHOLE_PIXELS, _PART_SIDE = 2**24, 2048
_MOST_VALUES = 5000

Part = tuple[int, int, NDArray[Any]]  # the left, the top, and a code for each pixel


def read_layers(path: str) -> tuple[dict[int, Layer], tuple[int, int], bool]:
    """Returns the layer of each code but 0, the picture's height and width, and whether its edges were blurred."""
    pyramid = tiff_pyramid(path, is_mask=True) if SLIDE_SUFFIX.search(path) else None
    if pyramid and pyramid.channels not in (1, 3):
        raise RejectedInput(f"it has {pyramid.channels} channels; save it with one value for each class")
    if pyramid and (pyramid.height * pyramid.width > _WHOLE_PIXELS or pyramid.levels[1:]):
        size, is_blurred, parts = (pyramid.height, pyramid.width), False, _parts(pyramid.levels[0])
    else:
        picture = read_label_picture(storage.read_bytes(path), path)
        size, is_blurred = (len(picture.codes), picture.codes.shape[1]), picture.is_blurred
        parts = iter([(0, 0, picture.sharp_codes)])
    found, count = defaultdict(list), 0
    for left, top, codes in parts:
        for code, runs in runs_by_value(codes, left, top, size[0]):
            found[code].append(runs)
            count += len(runs)
        if len(found) > _MOST_VALUES or count > limits.MAX_RLE_RUNS:
            raise RejectedInput("it has too many values or edges for a mask; save it without lossy compression")
    return {code: Layer(Runs.union(own), *size) for code, own in found.items()}, size, is_blurred


def _parts(level: Level) -> Iterator[Part]:
    tall, wide = level.segment
    wide *= -(-_PART_SIDE // wide)
    tall *= max(_PART_SIDE**2 // (wide * tall), 1)
    for top in range(0, level.height, tall):
        for left in range(0, level.width, wide):
            pixels = level.read((left, top, min(left + wide, level.width), min(top + tall, level.height)), 0)
            if pixels.any():
                yield left, top, codes_of(pixels, False)
