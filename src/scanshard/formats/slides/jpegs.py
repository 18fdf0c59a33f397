"""Reuses a slide's own JPEG tiles without encoding them again, where they coincide with the tiles of the grid."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import imagecodecs
import numpy as np

from scanshard.formats.slides.pyramid import Box
from scanshard.formats.slides.tiff_layout import JPEG_COMPRESSIONS, TiffLevel
from scanshard.formats.slides.tiff_reader import Pixels, Slide, stored_range
from scanshard.formats.slides.tiling import TileGrid
from scanshard.formats.streams import jpeg_header

_NEW_STYLE_JPEG, _RGB = 7, 2  # values of TIFF tags
_APERIO_JPEG_2000 = (33003, 33005)
_START, _END = b"\xff\xd8", b"\xff\xd9"
_HOLDS_RGB = b"\xff\xee\x00\x0eAdobe\x00\x64\x00\x00\x00\x00\x00"  # without this marker, decoders assume YCbCr


def tiles_with_jpegs(
    grid: TileGrid, slide: Slide, column: int, row: int, columns: int, rows: int
) -> Iterator[tuple[int, int, Pixels, bytes | None]]:
    """As `TileGrid.tiles`, with a JPEG that any decoder turns into the same pixels, where the slide has one."""
    page = _page_on(grid, slide)
    if page is None:
        yield from ((*tile, None) for tile in grid.tiles(slide, column, row, columns, rows))
        return
    across, is_trusted = -(-page.imagewidth // grid.tile), None
    for down in range(row, row + rows):
        # What a scanner stores past the slide's edge is arbitrary, so such a tile is cut and filled as usual.
        is_inside = (down + 1) * grid.tile <= page.imagelength
        inside = range(column, min(column + columns, page.imagewidth // grid.tile) if is_inside else 0)
        contents = dict(
            zip(inside, slide.fetch([stored_range(page, down * across + at) for at in inside]), strict=True)
        )
        for at in range(column, column + columns):
            jpeg = _standing_alone(page, bytes(contents.get(at, b"")))
            pixels = _decoded(jpeg, grid.tile) if jpeg and is_trusted is not False else None
            if pixels is not None and is_trusted:
                yield at, down, pixels, jpeg
                continue
            ((_, _, usual),) = grid.tiles(slide, at, down, 1, 1)
            if pixels is not None:
                is_same = np.array_equal(pixels, usual)
                is_trusted = is_same and (bool(np.ptp(usual, axis=(0, 1)).any()) or None)  # a flat tile proves little
                jpeg = jpeg if is_same else None
            yield at, down, usual, None if pixels is None else jpeg


def is_lossy_colour(slide: Slide) -> bool:
    """Whether it is in colour, and its scanner has compressed it with loss."""
    page = slide.levels[0].pages[0]
    if page.samplesperpixel < 3 or page.compression not in (*JPEG_COMPRESSIONS, *_APERIO_JPEG_2000):
        return False
    (largest,) = slide.fetch([stored_range(page, int(np.argmax(page.databytecounts)))])
    header = jpeg_header(bytes(page.jpegheader or largest)) if page.compression in JPEG_COMPRESSIONS else None
    return not (header and header.is_lossless)


def stored_jpeg(slide: Slide, level: TiffLevel, box: Box) -> bytes | None:
    """The JPEG of the level's tile that is just this box, if there is one."""
    page, (left, top, right, bottom) = level.pages[0], box
    if not _has_jpeg_tiles(page, bottom - top, right - left) or left % page.tilewidth or top % page.tilelength:
        return None
    number = top // page.tilelength * -(-page.imagewidth // page.tilewidth) + left // page.tilewidth
    return _standing_alone(page, bytes(slide.fetch([stored_range(page, number)])[0]))


def holds(jpeg: bytes, pixels: Pixels) -> bool:
    """Whether any decoder turns the JPEG into just these pixels."""
    decoded = _decoded(jpeg, len(pixels))
    return decoded is not None and np.array_equal(decoded, pixels)


def _has_jpeg_tiles(page: Any, height: int, width: int) -> bool:
    is_jpeg = page.compression == _NEW_STYLE_JPEG and not page.jpegheader and page.shaped[-1] == 3
    return is_jpeg and page.is_tiled and (page.tilelength, page.tilewidth) == (height, width)


def _page_on(grid: TileGrid, slide: Slide) -> Any:
    level = slide.level_for(grid.downscale)
    agrees = _has_jpeg_tiles(level.pages[0], grid.tile, grid.tile) and not grid.overlap
    return level.pages[0] if agrees and level.factor == grid.downscale else None


def _standing_alone(page: Any, content: bytes) -> bytes | None:
    """Makes a whole JPEG of a TIFF's tile, by adding the tables and the colour model that the tiles share."""
    if not content.startswith(_START) or _END not in content[-4096:]:
        return None
    if not (header := jpeg_header(content)) or header.is_lossless:  # TensorFlow cannot decode a lossless JPEG
        return None
    tables = bytes(page.jpegtables or b"").removeprefix(_START).rpartition(_END)[0]
    return b"".join([_START, _HOLDS_RGB * (page.photometric == _RGB), tables, content[2:]])


def _decoded(jpeg: bytes, side: int) -> Pixels | None:
    with suppress(imagecodecs.Jpeg8Error, ValueError):  # the usual reader then says what is wrong
        return imagecodecs.jpeg8_decode(jpeg, out=np.empty((side, side, 3), np.uint8))
    return None
