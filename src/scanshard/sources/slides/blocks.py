"""Cuts a slide into blocks of tiles, so that it spreads over many workers, and reads the wanted tiles of a block."""

import dataclasses
import json
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from scanshard.fields.label_map import UNANNOTATED
from scanshard.formats.slides.formats import OPENSLIDE_SUFFIX, open_pyramid
from scanshard.formats.slides.frame_index import FrameIndex
from scanshard.formats.slides.painting import Drawing
from scanshard.formats.slides.pyramid import Box, Pyramid, Sampler, TileGrid, level_and_step, reach_of, scaled_size
from scanshard.formats.slides.tiff_pyramid import tiff_pyramid
from scanshard.formats.slides.tissue import TissueMap
from scanshard.sources.base import Item
from scanshard.support import storage
from scanshard.support.config.options import ConvertOptions
from scanshard.support.messages import byte_size, log
from scanshard.support.spool import Spool

TileMask = NDArray[np.uint8] | None
Choice = tuple[TileMask, bool | None]  # a tile's mask, and whether it is wanted; None if that depends on its tissue

_BLOCKS = "blocks"
_BLOCKS_PER_SHARD = 4
_BYTES_PER_PIXEL = 2  # roughly, of compressed tissue
_SEGMENTS_PER_BLOCK = 8  # pieces on a block's border are decoded by both its neighbours
_MOST_SOURCE_PIXELS = 2**28  # in a block, so that a slide without a pyramid is shared out too
_WHOLE_DECODE_BYTES = 2**26


def block_items(
    whole: Item,
    layout: Mapping[str, Any],
    drawings: Mapping[str, Drawing],
    options: ConvertOptions,
    spool: Spool,
    tissue: TissueMap | None = None,
    frames: FrameIndex | None = None,
) -> Iterator[Item]:
    """Yields an item for each block that may have a wanted tile. `drawings` may hold a `mask` and a `region`.

    `whole` has the weight of one tile. Its details name the slide's `files` and its `scale`, and say whether it is
    read as `hubmap` reads it, by `averages`.
    """
    grid, scale, averages = TileGrid(options.tile, options.overlap), whole.details["scale"], "averages" in whole.details
    columns, rows = map(grid.count, scaled_size(layout["width"], layout["height"], scale, averages=averages))
    number, step = level_and_step([factor for factor, _ in layout["levels"]], scale, averages=averages)
    factor, segment = layout["levels"][number]
    down, across = _block_shape(whole.path, grid, segment, factor / scale[0], columns, options.shard_mb)
    may_have_tissue = np.ones((rows, columns), bool)
    if tissue and options.tiles != "all":
        lefts, tops = np.arange(columns) * grid.stride * scale[0], np.arange(rows) * grid.stride * scale[1]
        may_have_tissue = tissue.near(lefts, tops, grid.tile * scale[0], grid.tile * scale[1])
    for row in range(0, rows, down):
        for column in range(0, columns, across):
            marks = may_have_tissue[row : row + down, column : column + across]
            box = np.multiply(grid.box(column, row, *marks.shape[::-1]), scale * 2)
            own = {name: drawing.within(box) for name, drawing in drawings.items()}
            has_shapes = "mask" in own and any(0 < value < UNANNOTATED for value, _ in own["mask"].shapes)
            is_outside = options.region and not own["region"].shapes
            if is_outside or not (has_shapes or (marks.any() and _may_lack_classes(own.get("mask"), options))):
                continue
            details = {**whole.details, "block": [column, row]}
            details["marks"] = ["".join(map(str, line)) for line in marks.astype(int)]
            details |= {name: spool.put(json.dumps(drawing.as_plain())) for name, drawing in own.items()}
            if frames:
                around = box / factor + np.array([-1, -1, 1, 1]) * (reach_of(segment, step) + max(segment))
                details["frames"] = spool.put(frames.within(number, around.tolist()).as_text())
            tiles, part = max(int(marks.sum()), 1), f"{column},{row}"
            yield dataclasses.replace(whole, part=part, weight=tiles * whole.weight, records=tiles, details=details)


def as_one_item(blocks: Sequence[Item]) -> Item:
    """Gives all of a slide to one worker, which still reads it a block at a time."""
    weight, records = sum(own.weight for own in blocks), sum(own.records for own in blocks)
    shares = [{"weight": own.weight, "records": own.records, "details": own.details} for own in blocks]
    return dataclasses.replace(
        blocks[0], weight=weight, records=records, details={**blocks[0].details, _BLOCKS: shares}
    )


def blocks_in(item: Item) -> list[Item]:
    return [dataclasses.replace(item, **own) for own in item.details.get(_BLOCKS, [{}])]


def block_bytes(item: Item, options: ConvertOptions) -> float:
    """A whole slide is read alone, since two that took turns could push each other's copies off the disk."""
    return math.inf if _BLOCKS in item.details else item.records * options.tile**2 * 3


def _block_shape(
    path: str, grid: TileGrid, segment: Sequence[int], shrink: float, columns: int, shard_mb: float
) -> tuple[int, int]:
    """Returns the rows and columns of tiles that one worker takes.

    `segment` is the size of the pieces that the file stores, and `shrink` is the tile's pixels for each pixel of those.
    """
    tall, wide = segment
    if tall * wide * 3 > _WHOLE_DECODE_BYTES:
        log.warning(
            "%s is stored in compressed pieces of %s, and each must be decoded whole by one worker. "
            "A tiled copy would convert in parallel, with less memory.",
            *(path, byte_size(tall * wide * 3)),
        )

    def least(side: int) -> int:
        return math.ceil(_SEGMENTS_PER_BLOCK * max(side * shrink, grid.overlap / 2) / grid.stride)

    tiles = min(shard_mb * 1e6 / _BLOCKS_PER_SHARD / _BYTES_PER_PIXEL, _MOST_SOURCE_PIXELS * shrink**2) / grid.tile**2
    across = min(max(round(math.sqrt(tiles)), least(wide)), columns)
    return max(round(tiles / across), least(tall)), across


def _may_lack_classes(mask: Drawing | None, options: ConvertOptions) -> bool:
    """Whether a block in which no class is drawn can have a tile that is wanted."""
    if mask is None or options.tiles == "all" or options.hints:
        return True
    return options.tiles != "positive" and (options.unannotated == "background" or bool(mask.shapes))


def is_wanted(mask: TileMask, options: ConvertOptions) -> bool | None:
    """Returns None if that depends on whether the tile has tissue."""
    if options.tiles == "all" or mask is None:  # a slide without a mask has no positives or negatives
        return options.tiles == "all" or None
    if mask.max() == UNANNOTATED and not (mask := mask[mask != UNANNOTATED]).size:
        return None if options.hints else False  # it teaches nothing, though a model can still be asked about it
    if mask.any():
        return options.tiles != "negative"
    return None if options.tiles != "positive" else False


class Tile(NamedTuple):
    """A tile that is wanted, though perhaps only if it has tissue."""

    box: Box  # in its own pixels
    pixels: NDArray[Any]
    jpeg: bytes | None  # the slide's own, which holds just those pixels
    mask: TileMask
    needs_tissue: bool


class Block:
    """An item of `block_items`, as a worker reads it. Past the slide's edge, pixels have the value `fill`."""

    def __init__(self, root: str, item: Item, options: ConvertOptions, fill: float) -> None:
        details, averages = item.details, "averages" in item.details
        # A slide that stayed open would keep its copy on the disk.
        opened = _opened.__wrapped__ if storage.is_remote(root) and OPENSLIDE_SUFFIX.search(item.path) else _opened
        self.pyramid, self.scale = opened(root, tuple(map(tuple, details["files"])), averages), tuple(details["scale"])
        if "frames" in details and self.pyramid.scanned:
            self.pyramid.scanned.learn(FrameIndex.of_text(str(details["frames"])))
        self.sampler = Sampler(self.pyramid, self.scale, fill, averages=averages)
        self._grid, self._marks = TileGrid(options.tile, options.overlap), details["marks"]
        self._column, self._row = details["block"]
        self.box = self._grid.box(self._column, self._row, len(self._marks[0]), len(self._marks))
        drawn = details.keys() & {"mask", "region"}
        self.drawings = {name: Drawing.of_plain(*json.loads(str(details[name]))) for name in drawn}

    def tiles(self, choose: Callable[[Box], Choice], *, with_jpegs: bool) -> Iterator[Tile]:
        """Decodes only the tiles that may be wanted, a row at a time."""
        for row, line in enumerate(self._marks, start=self._row):
            wanted = {}
            for column, mark in enumerate(line, start=self._column):
                mask, is_chosen = choose(box := self._grid.box(column, row))
                if is_chosen or (is_chosen is None and mark == "1"):
                    wanted[box] = mask, not is_chosen
            for box, (pixels, jpeg) in zip(wanted, self.sampler.tiles(list(wanted), with_jpegs), strict=True):
                yield Tile(box, pixels, jpeg, *wanted[box])


@lru_cache(maxsize=8)
def _opened(root: str, files: tuple[tuple[Any, ...], ...], only_rgb: bool) -> Pyramid:
    """Each file comes with its size and version, so that a changed one is opened again."""
    paths = [storage.join(root, path) for path, *_ in files]
    return tiff_pyramid(paths[0], only_rgb=True) if only_rgb else open_pyramid(paths, checked=True)


def close_slides() -> None:
    """Lets go of the slides that were read last, and of their pixels."""
    _opened.cache_clear()
