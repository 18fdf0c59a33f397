"""Cuts a slide into blocks of tiles, so that it spreads over many workers, and leaves out those that are only glass."""

import dataclasses
import json
from collections.abc import Iterator, Mapping

import numpy as np

from scanshard.fields.image import SlideForm
from scanshard.formats.slides.painting import Drawing
from scanshard.formats.slides.sampling import level_and_step, scaled_size
from scanshard.formats.slides.tiling import TileGrid
from scanshard.formats.slides.tissue import Lighting, TissueMap
from scanshard.sources.base import Item
from scanshard.sources.slide_files import block_shape
from scanshard.sources.slides.scales import scale_of
from scanshard.sources.slides.slides import FoundSlide
from scanshard.support.config.options import ConvertOptions
from scanshard.support.spool import Spool

_MOST_SOURCE_PIXELS = 2**28  # in a block, so that a slide without a pyramid is shared out too


def block_items(
    slide: FoundSlide,
    whole: Item,
    form: SlideForm,
    drawings: Mapping[str, Drawing],
    options: ConvertOptions,
    spool: Spool,
) -> Iterator[Item]:
    """Yields an item for each block.

    `whole` has what they all share, and `drawings` may hold a `mask` and a `region`.
    """
    layout, grid, scale = slide.layout, TileGrid(options.tile, options.overlap, 1), scale_of(slide, form)
    columns, rows = map(grid.count, scaled_size(layout["width"], layout["height"], scale))
    factor, (tall, wide) = layout["levels"][level_and_step([each for each, _ in layout["levels"]], scale)[0]]
    budget = min(options.shard_mb, _MOST_SOURCE_PIXELS / (scale[0] / factor) ** 2 / 1e6 * 8)
    down, across = block_shape(slide.path, grid, (tall, wide), factor / scale[0], columns, budget)
    may_have_tissue = np.ones((rows, columns), bool)
    if (plain := json.loads(str(slide.tissue))) and options.tiles != "all":
        lefts, tops = np.arange(columns) * grid.stride * scale[0], np.arange(rows) * grid.stride * scale[1]
        may_have_tissue = TissueMap.of_plain(*plain).near(lefts, tops, grid.tile * scale[0], grid.tile * scale[1])
    lighting = Lighting(*layout["lighting"])
    is_deep = layout["dtype"] != "uint8"
    shared = {
        **whole.details,
        "files": slide.files,
        "scale": scale,
        "mpp": layout["mpp"] and np.multiply(layout["mpp"], scale).tolist(),
        "lighting": dataclasses.astuple(lighting),
        "window": [0.0, form.top or lighting.top] if is_deep else None,
        "order": layout.get("order"),
    }
    # Slides of one dataset may be stored in different ways, so weight is in bytes.
    is_jpeg = options.encoding == "jpeg" or (options.encoding is None and layout["is_lossy"])
    weight = layout["channels"] * np.dtype(layout["dtype"]).itemsize * (0.15 if is_jpeg and not is_deep else 1)
    for row in range(0, rows, down):
        for column in range(0, columns, across):
            marks = may_have_tissue[row : row + down, column : column + across]
            corner = np.array([column, row]) * grid.stride
            box = np.concatenate([corner, corner + [grid.extent(count) for count in marks.shape[::-1]]]) * (scale * 2)
            own = {name: drawing.within(box) for name, drawing in drawings.items()}
            has_shapes = "mask" in own and any(value for value, _ in own["mask"].shapes)
            is_outside = "region" in own and not own["region"].shapes
            if is_outside or not (has_shapes or (marks.any() and _may_lack_classes(own.get("mask"), options))):
                continue
            details = {"block": [column, row], "marks": ["".join(map(str, line)) for line in marks.astype(int)]}
            texts = {name: spool.put(json.dumps(drawing.as_plain())) for name, drawing in own.items()}
            tiles = max(int(marks.sum()), 1)
            yield dataclasses.replace(
                whole, part=f"{column},{row}", weight=tiles * weight, records=tiles, details=shared | details | texts
            )


def _may_lack_classes(mask: Drawing | None, options: ConvertOptions) -> bool:
    """Whether a block in which no class is drawn can have a tile that is wanted."""
    if mask is None or options.tiles == "all" or options.hints:
        return True
    return options.tiles != "positive" and (options.unannotated == "background" or bool(mask.shapes))
