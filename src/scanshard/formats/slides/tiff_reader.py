"""Reads a region of a slide as a stream of rows, by byte ranges, decoding each stored piece once."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from scanshard.formats.faults import rejecting
from scanshard.formats.slides.pyramid import Box
from scanshard.formats.slides.ranges import fetch_ranges
from scanshard.formats.slides.sampling import by_channel
from scanshard.formats.slides.tiff_layout import JPEG_COMPRESSIONS, TiffLevel, is_plain, read_levels
from scanshard.support import storage

Pixels: TypeAlias = NDArray[np.uint8]  # rows x columns x 3

BACKGROUND = 255  # for what lies past the slide's edge, and for pieces that the scanner left out
_PLAIN_READ_BYTES = 8 * 2**20
_APERIO_YCBCR = 33003


class Slide:
    """An open TIFF slide. Without `any_picture`, it must be 8-bit grey or RGB, which `rows` needs."""

    def __init__(self, path: str, *, any_picture: bool = False) -> None:
        self.path = path
        with storage.open_read(path) as file:
            self.levels = read_levels(file, path, any_picture=any_picture)
        self.height, self.width = self.levels[0].height, self.levels[0].width

    def level_for(self, downscale: int) -> TiffLevel:
        """The smallest level from which whole pixels average to the wanted scale."""
        return max((level for level in self.levels if downscale % level.factor == 0), key=lambda level: level.factor)

    def rows(self, x: int, y: int, width: int, height: int, downscale: int = 1) -> "RowStream":
        """A region, given in downscaled pixels. It may reach past the slide's right and bottom edges."""
        level = self.level_for(downscale)
        step = int(downscale // level.factor)
        left, top = min(x * step, level.width - 1), min(y * step, level.height - 1)
        right, bottom = min((x + width) * step, level.width), min((y + height) * step, level.height)
        inside = min(width, -(-self.width // downscale) - x), min(height, -(-self.height // downscale) - y)
        planes = [RowStream(self.page_rows(level, at, left, top, right, bottom)) for at in range(len(level.pages))]
        return RowStream(_finished_rows(planes, bottom - top, step, inside, (width, height)))

    def page_rows(
        self, level: TiffLevel, at: int, left: int, top: int, right: int, bottom: int, fill: float = BACKGROUND
    ) -> Iterator[NDArray[Any]]:
        """A box of one of a level's pages, in slabs of rows."""
        page = level.pages[at]
        planes, _, _, _, samples = page.shaped
        if is_plain(page) and not page.is_tiled:
            yield from (rows[:, left:right] for rows in self._plain_rows(level, at, top, bottom, fill))
            return
        tall, wide = (page.tilelength, page.tilewidth) if page.is_tiled else (page.rowsperstrip, page.imagewidth)
        down, across = -(-page.imagelength // tall), -(-page.imagewidth // wide)
        columns = range(left // wide, (right - 1) // wide + 1)
        rows = range(top // tall, (bottom - 1) // tall + 1)
        together = max(_PLAIN_READ_BYTES // (tall * wide * len(columns) * 3), 1)  # thin strips share a request
        for batch in (rows[start : start + together] for start in range(0, len(rows), together)):
            first, last = max(batch[0] * tall, top), min((batch[-1] + 1) * tall, bottom)
            slab = np.empty((last - first, right - left, planes * samples), page.dtype)
            places = [(plane, row, column) for plane in range(planes) for row in batch for column in columns]
            numbers = [(plane * down + row) * across + column for plane, row, column in places]
            contents = self.fetch([stored_range(page, number) for number in numbers])
            for (plane, row, column), number, content in zip(places, numbers, contents, strict=True):
                y0, x0 = max(row * tall, first), max(column * wide, left)
                y1, x1 = min((row + 1) * tall, last), min((column + 1) * wide, right)
                target = slab[y0 - first : y1 - first, x0 - left : x1 - left, plane * samples : (plane + 1) * samples]
                with rejecting(f"its pixels near x={x0}, y={y0} cannot be decoded"):
                    if len(content):
                        piece = _decoded(page, content, number)[y0 - row * tall :, x0 - column * wide :]
                    else:
                        piece = self._in_place_of(level, at, (x0, y0, x1, y1), fill)[..., plane * samples :][
                            ..., :samples
                        ]
                    target[:] = piece[: len(target), : target.shape[1]]
            yield slab

    def _in_place_of(self, level: TiffLevel, at: int, absent: Box, fill: float) -> NDArray[Any]:
        """Fills a box that a level does not store, from a finer level if that has it.

        Scanners leave out glass, and some also lose tissue from a reduced level.
        """
        (planes, _, _, _, samples), (left, top, right, bottom) = level.pages[at].shaped, absent
        box = np.full((bottom - top, right - left, planes * samples), fill, level.pages[at].dtype)
        finer = [each for each in self.levels if each.factor < level.factor and level.factor % each.factor == 0]
        if finer:
            source = max(finer, key=lambda each: each.factor)
            step = int(level.factor // source.factor)
            end_x, end_y = min(right * step, source.width), min(bottom * step, source.height)
            region = left * step, top * step, end_x, end_y
            if left * step < end_x and top * step < end_y and self._stores_any(source, at, region):
                pixels = np.concatenate(list(self.page_rows(source, at, *region, fill)))
                small = by_channel(pixels, lambda image: image.reduce(step))
                box[: len(small), : small.shape[1]] = small
        return box

    def _stores_any(self, level: TiffLevel, at: int, box: Box) -> bool:
        """Whether a level or a finer one has a piece in a box. Most absent pieces are glass at every level."""
        for own in (own for own in self.levels if own.factor <= level.factor):
            page, (left, top, right, bottom) = own.pages[at], (edge * level.factor / own.factor for edge in box)
            if not page.is_tiled:
                return True
            tall, wide = page.tilelength, page.tilewidth
            rows = range(int(top // tall), math.ceil(min(bottom, own.height) / tall))
            columns = range(int(left // wide), math.ceil(min(right, own.width) / wide))
            across = -(-own.width // wide)
            if any(stored_range(page, row * across + column)[1] for row in rows for column in columns):
                return True
        return False

    def _plain_rows(self, level: TiffLevel, at: int, top: int, bottom: int, fill: float) -> Iterator[NDArray[Any]]:
        page = level.pages[at]
        planes, _, height, width, samples = page.shaped
        row_bytes, strips = width * samples * page.dtype.itemsize, -(-height // page.rowsperstrip)
        together = max(_PLAIN_READ_BYTES // row_bytes, 1)
        for first in range(top, bottom, together):
            last = min(first + together, bottom)
            ranges = []
            for plane in range(planes):
                for strip, row in (divmod(row, page.rowsperstrip) for row in range(first, last)):
                    offset, length = stored_range(page, plane * strips + strip)
                    ranges.append((offset + row * row_bytes, row_bytes if length else 0))
            is_absent = np.array([not length for _, length in ranges]).reshape(planes, -1).any(axis=0)
            with rejecting(f"its pixels near y={first} cannot be read"):
                contents = zip(self.fetch(ranges), ranges, strict=True)
                content = b"".join(each if length else bytes(row_bytes) for each, (_, length) in contents)
                values = np.frombuffer(content, page.dtype.newbyteorder(page.parent.byteorder))
                stored = values.astype(page.dtype, copy=False).reshape(planes, last - first, width, samples)
            rows = stored[0] if planes == 1 else np.concatenate(stored, axis=2)
            if is_absent.any():
                rows = np.where(
                    is_absent.reshape(-1, 1, 1), self._in_place_of(level, at, (0, first, width, last), fill), rows
                )
            yield rows

    def fetch(self, ranges: Sequence[tuple[int, int]]) -> list[memoryview]:
        return fetch_ranges(self.path, ranges)


def stored_range(page: Any, number: int) -> tuple[int, int]:
    """The offset and the length of a tile or strip. An absent one has 0 for either, and gets a length of 0."""
    offset = page.dataoffsets[number]
    return offset, page.databytecounts[number] if offset else 0


def _decoded(page: Any, content: memoryview, number: int) -> Pixels:
    # An NDPI page is one JPEG that is cut at its restart markers, so only its last piece has an end marker.
    if page.compression in JPEG_COMPRESSIONS and not page.jpegheader and b"\xff\xd9" not in bytes(content[-4096:]):
        raise ValueError("the compressed stream is cut short")  # libjpeg would fill the rest with grey
    stream = content if is_plain(page) else bytes(content)
    piece = page.decode(stream, number, jpegtables=page.jpegtables, jpegheader=page.jpegheader)[0][0]
    if page.compression == _APERIO_YCBCR and not _is_converted_by_codec(bytes(content[:64])):
        return np.asarray(Image.frombytes("YCbCr", piece.shape[1::-1], piece.tobytes()).convert("RGB"))
    return piece


def _is_converted_by_codec(head: bytes) -> bool:
    """OpenJPEG takes a stream for YCbCr, and converts it, only if its chroma is subsampled."""
    return not head.startswith(b"\xff\x4f\xff\x51") or head[46] != 1  # the second component's step, in SIZ


def _finished_rows(
    planes: list["RowStream"], available: int, step: int, inside: tuple[int, int], size: tuple[int, int]
) -> Iterator[Pixels]:
    """Joins the planes into RGB, averages `step` x `step` pixels into one, and pads to the size."""
    done = 0
    while available:
        count = min(max(planes[0].ready() // step, 1) * step, available)
        available -= count
        taken = [plane.take(count) for plane in planes]
        rows = np.concatenate(taken, axis=2) if len(taken) > 1 else taken[0][..., :3]
        if step > 1:
            rows = np.atleast_3d(np.asarray(Image.fromarray(rows[..., 0] if rows.shape[2] == 1 else rows).reduce(step)))
        rows = rows[: inside[1] - done, : inside[0]]
        # A level's size is rounded down, so it may end a pixel before the slide does.
        short = ((0 if available else inside[1] - done - len(rows)), inside[0] - rows.shape[1], 3 - rows.shape[2])
        if any(short):
            rows = np.pad(rows, [(0, missing) for missing in short], "edge")
        done += len(rows)
        if inside[0] < size[0]:
            rows = np.pad(rows, ((0, 0), (0, size[0] - inside[0]), (0, 0)), constant_values=BACKGROUND)
        yield rows
    yield np.full((size[1] - done, size[0], 3), BACKGROUND, np.uint8)


class RowStream:
    """Hands out rows in any count, from slabs of whatever height they come in."""

    def __init__(self, slabs: Iterator[Pixels]) -> None:
        self._slabs = slabs
        self._slab: Pixels = np.empty((0, 0, 0), np.uint8)

    def ready(self) -> int:
        """How many rows can be taken without a copy."""
        while not len(self._slab):
            self._slab = next(self._slabs)
        return min(len(self._slab), max(_PLAIN_READ_BYTES // self._slab[0].size, 1))

    def pieces(self, count: int) -> list[Pixels]:
        taken = []
        while count:
            self.ready()
            taken.append(self._slab[:count])
            count, self._slab = count - len(taken[-1]), self._slab[count:]
        return taken

    def take(self, count: int) -> Pixels:
        taken = self.pieces(count)
        return taken[0] if len(taken) == 1 else np.concatenate(taken)
