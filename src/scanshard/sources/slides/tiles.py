"""Reads one block of a slide, and makes a record of each tile that is wanted."""

import json
import math
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from scanshard.fields.label_map import UNANNOTATED, LabelMap
from scanshard.formats.slides.formats import open_pyramid
from scanshard.formats.slides.jpegs import holds
from scanshard.formats.slides.painting import Drawing
from scanshard.formats.slides.pyramid import Box, Pyramid
from scanshard.formats.slides.sampling import Sampler
from scanshard.formats.slides.tiling import TileGrid
from scanshard.formats.slides.tissue import Lighting
from scanshard.sources.base import Item, Record, image_record
from scanshard.support import storage
from scanshard.support.config.options import ConvertOptions


@lru_cache(maxsize=8)
def _opened(root: str, files: tuple[tuple[Any, ...], ...]) -> Pyramid:
    """Each file comes with its size and version, so that a changed one is opened again."""
    return open_pyramid([storage.join(root, path) for path, *_ in files], checked=True)


def tile_records(root: str, item: Item, options: ConvertOptions) -> Iterator[Record]:
    details, grid = item.details, TileGrid(options.tile, options.overlap, 1)
    pyramid, scale = _opened(root, tuple(map(tuple, details["files"]))), tuple(details["scale"])
    lighting, marks = Lighting(*details["lighting"]), details["marks"]
    sampler = Sampler(pyramid, scale, lighting.fill)
    left, top = (count * grid.stride for count in details["block"])
    block = left, top, left + grid.extent(len(marks[0])), top + grid.extent(len(marks))
    blanks = {"mask": UNANNOTATED if options.unannotated == "ignore" else 0, "region": 0}
    painted = {
        name: Drawing.of_plain(*json.loads(str(details[name]))).painted(block, scale, blank)
        for name, blank in blanks.items()
        if name in details
    }
    encoding = options.encoding or ("jpeg" if pyramid.is_lossy else None)
    for row, line in enumerate(marks):
        wanted: dict[Box, tuple[NDArray[np.uint8] | None, bool]] = {}
        for column, mark in enumerate(line):
            x, y = column * grid.stride, row * grid.stride
            own = {name: each[y : y + grid.tile, x : x + grid.tile] for name, each in painted.items()}
            is_certain = _is_wanted(own.get("mask"), own.get("region"), options)
            if is_certain or (is_certain is None and mark == "1"):
                wanted[left + x, top + y, left + x + grid.tile, top + y + grid.tile] = own.get("mask"), bool(is_certain)
        for (box, (mask, is_certain)), pixels in zip(wanted.items(), sampler.row(list(wanted)), strict=True):
            if is_certain or lighting.has_tissue(pixels[: sampler.height - box[1], : sampler.width - box[0]]):
                pixels = pixels[..., details["order"]] if details["order"] else pixels
                record = _record(pixels, mask, box, pyramid, details)
                jpeg = sampler.jpeg(box) if encoding == "jpeg" and pixels.shape[2] == 3 else None
                record.original, record.encoding = jpeg if jpeg and holds(jpeg, pixels) else None, encoding
                yield record


def _is_wanted(
    mask: NDArray[np.uint8] | None, region: NDArray[np.uint8] | None, options: ConvertOptions
) -> bool | None:
    """Returns None if that depends on whether the tile has tissue."""
    if region is not None and not region.any():
        return False
    if options.tiles == "all" or mask is None:
        return options.tiles == "all" or None
    if options.unannotated == "ignore" and not (mask := mask[mask != UNANNOTATED]).size:
        return None if options.hints else False  # it teaches nothing, though a model can still be asked about it
    if mask.any():
        return options.tiles != "negative"
    return None if options.tiles != "positive" else False


def _record(
    pixels: NDArray[Any], mask: NDArray[np.uint8] | None, box: Box, pyramid: Pyramid, details: Mapping[str, Any]
) -> Record:
    scale = details["scale"]
    place: dict[str, Any] = {"slide": details["id"], "x": round(box[0] * scale[0]), "y": round(box[1] * scale[1])}
    place |= {"left": box[0], "top": box[1], "scale": [float(side) for side in scale]}
    place |= {"slide_width": pyramid.width, "slide_height": pyramid.height}
    place |= {"mpp": details["mpp"][0], "pixel_area": math.prod(details["mpp"])} if details["mpp"] else {}
    record = image_record("{slide}/{x}_{y}".format_map(place), pixels)
    record.features |= place | ({"window": details["window"]} if details["window"] else {})
    record.columns |= {"mpp": None, "pixel_area": None} | place | details["columns"]
    if details["classes"]:
        target = LabelMap(names=details["classes"])
        features, columns = target.encode(None if mask is None else np.ascontiguousarray(mask))
        record.features |= features
        record.columns |= columns
        if mask is not None:
            record.label = target.label_of({at for at, count in enumerate(columns["class_pixels"], start=1) if count})
    return record
