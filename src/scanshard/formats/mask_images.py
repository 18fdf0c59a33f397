"""Reads a mask that is stored as a picture, of any size, as runs."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from scanshard.formats.faults import rejecting
from scanshard.formats.photos import open_photo, read_photo
from scanshard.formats.runs import Runs
from scanshard.formats.slides.tiff_layout import JPEG_COMPRESSIONS, SLIDE_SUFFIX
from scanshard.formats.slides.tiff_reader import Slide
from scanshard.support import storage
from scanshard.support.errors import RejectedInput

_BAND_PIXELS = 2**24


def read_mask_image(path: str) -> dict[str, Any]:
    """Returns its `size`, its `rle`, and the `values` other than black that it holds, which all count as mask."""
    (height, width), is_lossy, bands = _opened(path)
    parts, top, values = [], 0, set[int]()
    for band in bands:
        brightest = band.max(axis=2)
        is_on = brightest > (127 if is_lossy else 0)  # compression leaves a faint ring around each edge
        values.update(() if is_lossy else np.unique(brightest[is_on]).tolist())
        columns, rows = np.nonzero(np.diff(is_on.T, axis=1, prepend=False, append=False))
        edges = columns * height + top + rows
        parts.append(Runs(edges[0::2], edges[1::2]))
        top += len(band)
    return {"size": [height, width], "rle": Runs.union(parts).text(), "values": sorted(values)[:256]}


def _opened(path: str) -> tuple[tuple[int, int], bool, Iterator[NDArray[Any]]]:
    try:
        if SLIDE_SUFFIX.search(path):
            slide = Slide(path)
            rows, step = slide.rows(0, 0, slide.width, slide.height), max(_BAND_PIXELS // slide.width, 1)
            bands = (rows.take(min(step, slide.height - top)) for top in range(0, slide.height, step))
            is_whole = all(np.all(page.databytecounts) for page in slide.levels[0].pages)
            if is_whole:  # an absent piece of a slide is white, which in a mask would be on
                return (slide.height, slide.width), slide.levels[0].pages[0].compression in JPEG_COMPRESSIONS, bands
    except RejectedInput:
        pass  # masks are often of 1 or 16 bits, or have a palette, as no slide does
    content = storage.read_bytes(path)
    image = open_photo(content, path)
    with rejecting("its pixels cannot be decoded"):
        # A palette's indices are the classes, whatever their colours. With transparency, the opaque pixels are on.
        if image.mode == "P" or (image.mode in ("RGBA", "LA") and image.getchannel("A").getextrema() != (255, 255)):
            pixels = np.asarray(image.getchannel("A") if image.mode != "P" else image)
        else:
            pixels = read_photo(content, path, None).pixels
    return (len(pixels), pixels.shape[1]), image.format == "JPEG", iter([np.atleast_3d(pixels)])
