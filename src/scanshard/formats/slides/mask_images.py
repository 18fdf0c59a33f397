"""Reads a slide's mask that is a picture, of any size, as runs for each of its values."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from scanshard.formats.label_pictures import MOST_VALUES, codes_of, is_see_through, read_label_picture
from scanshard.formats.photos import open_photo, read_photo
from scanshard.formats.runs import Runs, runs_by_value
from scanshard.formats.slides.pyramid import Level
from scanshard.formats.slides.tiff_layout import SLIDE_SUFFIX
from scanshard.formats.slides.tiff_pyramid import tiff_pyramid
from scanshard.support import limits, storage
from scanshard.support.errors import RejectedInput, rejecting

_WHOLE_PIXELS, _PART_SIDE = 2**24, 2048

Part = tuple[int, int, NDArray[Any]]  # the left, the top, and the pixels


def read_class_mask(path: str) -> dict[str, Any]:
    """Returns its `size`, its `codes` but 0 with the `runs` of each, and whether its edges were `blurred`."""
    pyramid = tiff_pyramid(path, is_mask=True) if SLIDE_SUFFIX.search(path) else None
    if pyramid and pyramid.channels not in (1, 3):
        raise RejectedInput(f"it has {pyramid.channels} channels; save it with one value for each class")
    if pyramid and (pyramid.height * pyramid.width > _WHOLE_PIXELS or pyramid.levels[1:]):
        parts = ((left, top, codes_of(pixels, False)) for left, top, pixels in _parts(pyramid.levels[0]))
        return _as_runs(parts, pyramid.height, pyramid.width) | {"blurred": False}
    picture = read_label_picture(storage.read_bytes(path), path)
    return _as_runs([(0, 0, picture.sharp_codes)], *picture.codes.shape) | {"blurred": picture.is_blurred}


def read_binary_mask(path: str) -> dict[str, Any]:
    """As `read_class_mask`, where all but black has the code 1. `several` says whether that merges values."""
    (size, is_lossy, parts), values = _opened_as_binary(path), set[float]()

    def is_on(pixels: NDArray[Any]) -> NDArray[np.bool_]:
        brightest = pixels.max(axis=2)
        found = brightest > (127 if is_lossy else 0)  # compression leaves a faint ring around each edge
        values.update(() if is_lossy else np.unique(brightest[found])[:2].tolist())
        return found

    return _as_runs(((left, top, is_on(pixels)) for left, top, pixels in parts), *size) | {"several": len(values) > 1}


def _opened_as_binary(path: str) -> tuple[tuple[int, int], bool, Iterable[Part]]:
    with suppress(RejectedInput):  # a TIFF in a form that no slide has is read whole
        if SLIDE_SUFFIX.search(path) and (pyramid := tiff_pyramid(path, is_mask=True)).channels in (1, 3):
            return (pyramid.height, pyramid.width), pyramid.is_lossy, _parts(pyramid.levels[0])
    content = storage.read_bytes(path)
    image = open_photo(content, path)
    with rejecting("its pixels cannot be decoded"):
        # A palette's indices are the classes, whatever their colours. With transparency, the opaque pixels are on.
        if image.mode == "P" or is_see_through(image):
            pixels = np.atleast_3d(np.asarray(image if image.mode == "P" else image.getchannel("A")))
        else:
            pixels = read_photo(content, path, None).pixels
    return (len(pixels), pixels.shape[1]), image.format == "JPEG", [(0, 0, pixels)]


def _parts(level: Level) -> Iterator[Part]:
    """Yields the parts of a level that are not all black."""
    tall, wide = level.segment
    wide *= -(-_PART_SIDE // wide)
    tall *= max(_PART_SIDE**2 // (wide * tall), 1)
    for top in range(0, level.height, tall):
        for left in range(0, level.width, wide):
            pixels = level.read((left, top, min(left + wide, level.width), min(top + tall, level.height)), 0)
            if pixels.any():
                yield left, top, pixels


def _as_runs(parts: Iterable[Part], height: int, width: int) -> dict[str, Any]:
    found, count = defaultdict(list), 0
    for left, top, codes in parts:
        for code, runs in runs_by_value(codes, left, top, height):
            found[code].append(runs)
            count += len(runs)
        if len(found) > MOST_VALUES or count > limits.MAX_RLE_RUNS:
            raise RejectedInput("it has too many values or edges for a mask; save it without lossy compression")
    return {"codes": list(found), "runs": [Runs.union(own).text() for own in found.values()], "size": [height, width]}
