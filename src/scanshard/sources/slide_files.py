"""What planning reads of a slide, and how it is cut into blocks."""

import io
import math
from collections.abc import Sequence
from typing import Any

from scanshard.formats.slides.tiff_reader import Slide
from scanshard.formats.slides.tiling import TileGrid
from scanshard.support import storage
from scanshard.support.hashing import content_digest
from scanshard.support.messages import byte_size, log

_SAMPLES, _SAMPLE_BYTES = 16, 2**17
_BLOCKS_PER_SHARD = 4
_BYTES_PER_PIXEL = 2  # roughly, of compressed tissue
_SEGMENTS_PER_BLOCK = 8  # pieces on a block's border are decoded by both its neighbours
_WHOLE_DECODE_BYTES = 2**26


def block_shape(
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

    tiles = shard_mb * 1e6 / _BLOCKS_PER_SHARD / (grid.tile**2 * _BYTES_PER_PIXEL)
    across = min(max(round(math.sqrt(tiles)), least(wide)), columns)
    return max(round(tiles / across), least(tall)), across


def origin_of(path: str) -> str:
    """Returns a digest that recognises a slide under another name.

    It reads only samples, since the whole file may be gigabytes.
    """
    with storage.open_read(path, _SAMPLE_BYTES) as file:
        size, samples = file.seek(0, io.SEEK_END), []
        for start in range(0, size, max(size // _SAMPLES, _SAMPLE_BYTES)):
            file.seek(start)
            samples.append(file.read(_SAMPLE_BYTES))
    return content_digest(b"%d" % size + b"".join(samples))


def read_layout(path: str) -> dict[str, Any]:
    slide = Slide(path)
    segments = [(level.factor, level.segment) for level in slide.levels]
    return {
        "height": slide.height,
        "width": slide.width,
        "segments": segments,
        "origin": origin_of(path),
        "colour_is_guessed": slide.levels[0].colour_is_guessed,
    }
