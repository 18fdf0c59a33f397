"""A TIFF of any depth and any number of channels, as a pyramid. Its tiles and strips are fetched by byte ranges."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from scanshard.formats.slides import tiff_layout
from scanshard.formats.slides.pyramid import Box, Level, Pyramid, by_channel, fetch_ranges
from scanshard.formats.slides.tiff_layout import APERIO_YCBCR, JPEG_COMPRESSIONS, is_plain, samples_in, segment_shape
from scanshard.formats.streams import jpeg_header
from scanshard.support import storage
from scanshard.support.errors import RejectedInput, rejecting

_NEW_STYLE_JPEG, _APERIO_RGB = 7, 33005  # compressions
_START, _END = b"\xff\xd8", b"\xff\xd9"
_HOLDS_RGB = b"\xff\xee\x00\x0eAdobe\x00\x64\x00\x00\x00\x00\x00"  # without this marker, decoders assume YCbCr


def tiff_pyramid(path: str, *, is_mask: bool = False, only_rgb: bool = False) -> Pyramid:
    """With `only_rgb`, the picture must be 8-bit grey or RGB, and only levels of a whole factor are kept."""
    with storage.open_read(path) as file:
        found, notes = tiff_layout.read_levels(file, path, only_rgb=only_rgb)
    pages, page = found[0][1], found[0][1][0]
    # A microscope's software stores the colour of each channel as a palette, and the indices are the measurement.
    if page.photometric == tiff_layout.PALETTE and not (is_mask or "SizeC=" in notes or notes.startswith("ImageJ")):
        raise RejectedInput("its colours are a palette; export it as RGB")
    levels: list[_TiffLevel] = []
    for factor, own in found:
        levels.append(_TiffLevel(path, own, factor, [each for each in levels if each.factor < factor]))
    channels, names = sum(map(samples_in, pages)), tiff_layout.channel_names(notes, pages)
    is_guessed = pages[1:] and not names and not tiff_layout.ARE_CHANNELS.search(notes)
    return Pyramid(
        [Level(*own.size, own.factor, max(map(segment_shape, own.pages)), own.read, own.jpegs) for own in levels],
        channels,
        page.dtype,
        tiff_layout.microns_a_pixel(notes, page),
        page.compression in JPEG_COMPRESSIONS if is_mask else _is_lossy_colour(path, page),
        names if len(names) == channels else (),
        "its pages are taken as channels; if they are focal planes, export one" if is_guessed else "",
    )


@dataclass(frozen=True)
class _TiffLevel:
    path: str
    pages: Sequence[Any]  # one, or a grey one for each channel
    factor: float
    finer: Sequence["_TiffLevel"]

    @property
    def size(self) -> tuple[int, int]:
        return self.pages[0].imagelength, self.pages[0].imagewidth

    def read(self, box: Box, fill: float) -> NDArray[Any]:
        planes = [self._read_page(at, box, fill)[..., : samples_in(page)] for at, page in enumerate(self.pages)]
        return np.concatenate(planes, axis=2) if planes[1:] else planes[0]

    def jpegs(self, boxes: Sequence[Box]) -> list[bytes | None]:
        page = self.pages[0]
        if not (page.is_tiled and page.compression == _NEW_STYLE_JPEG and not page.jpegheader and page.shaped[-1] == 3):
            return [None] * len(boxes)
        tiles = [(_pieces(page, box)[0], box) for box in boxes]
        ranges = [_stored_range(page, number) if own == box else (0, 0) for (number, _, own), box in tiles]
        return [_whole_jpeg(page, bytes(content)) for content in fetch_ranges(self.path, ranges)]

    def _read_page(self, at: int, box: Box, fill: float) -> NDArray[Any]:
        page, (left, top, right, bottom) = self.pages[at], box
        planes, _, _, width, samples = page.shaped
        pieces, has_plain_rows = _pieces(page, box), is_plain(page) and not page.is_tiled
        ranges = [_stored_range(page, number) for number, _, _ in pieces]
        if has_plain_rows:  # so only the wanted rows of each strip are fetched
            row_bytes = width * samples * page.dtype.itemsize
            ranges = [
                (offset + max(top - y, 0) * row_bytes, (min(end, bottom) - max(y, top)) * row_bytes if length else 0)
                for (offset, length), (_, _, (_, y, _, end)) in zip(ranges, pieces, strict=True)
            ]
        found = np.empty((bottom - top, right - left, planes * samples), page.dtype)
        for (number, plane, own), content in zip(pieces, fetch_ranges(self.path, ranges), strict=True):
            x0, y0, x1, y1 = part = max(own[0], left), max(own[1], top), min(own[2], right), min(own[3], bottom)
            channels = slice(plane * samples, (plane + 1) * samples)
            with rejecting(f"its pixels near x={x0}, y={y0} cannot be decoded"):
                if not _stored_range(page, number)[1]:
                    piece = self._in_place_of(at, part, fill)[..., channels]
                elif has_plain_rows:
                    values = np.frombuffer(content, page.dtype.newbyteorder(page.parent.byteorder))
                    piece = values.reshape(y1 - y0, width, samples)[:, x0:]
                else:
                    piece = _decoded(page, content, number)[y0 - own[1] :, x0 - own[0] :]
                found[y0 - top : y1 - top, x0 - left : x1 - left, channels] = piece[: y1 - y0, : x1 - x0]
        return found

    def _in_place_of(self, at: int, absent: Box, fill: float) -> NDArray[Any]:
        """Fills a box that the level does not store, from a finer level if that has it.

        Scanners leave out glass, and some also lose tissue from a reduced level.
        """
        page, (left, top, right, bottom) = self.pages[at], absent
        found = np.full((bottom - top, right - left, page.samplesperpixel), fill, page.dtype)
        source = next((each for each in reversed(self.finer) if self.factor % each.factor == 0), None)
        # Most absent pieces are glass at every level, which the tables of offsets show without any reading.
        if source and any(own._stores_any(at, absent, self.factor) for own in (source, *source.finer)):
            step, region = int(self.factor // source.factor), source._own_box(absent, self.factor)
            if region[0] < region[2] and region[1] < region[3]:
                small = by_channel(source._read_page(at, region, fill), lambda image: image.reduce(step))
                found[: len(small), : small.shape[1]] = small
        return found

    def _own_box(self, box: Box, factor: float) -> Box:
        """The pixels of this level that lie under a box of a level of another factor."""
        left, top, right, bottom = (edge * factor / self.factor for edge in box)
        return int(left), int(top), min(math.ceil(right), self.size[1]), min(math.ceil(bottom), self.size[0])

    def _stores_any(self, at: int, box: Box, factor: float) -> bool:
        page = self.pages[at]
        return any(_stored_range(page, number)[1] for number, _, _ in _pieces(page, self._own_box(box, factor)))


def _pieces(page: Any, box: Box) -> list[tuple[int, int, Box]]:
    """The number, the plane and the box of each tile or strip that a box touches."""
    tall, wide = (page.tilelength, page.tilewidth) if page.is_tiled else (page.rowsperstrip, page.imagewidth)
    down, across = math.ceil(page.imagelength / tall), math.ceil(page.imagewidth / wide)
    rows, columns = range(box[1] // tall, math.ceil(box[3] / tall)), range(box[0] // wide, math.ceil(box[2] / wide))
    return [
        ((plane * down + y) * across + x, plane, (x * wide, y * tall, (x + 1) * wide, (y + 1) * tall))
        for plane, y, x in itertools.product(range(page.shaped[0]), rows, columns)
    ]


def _stored_range(page: Any, number: int) -> tuple[int, int]:
    """The offset and the length of a tile or strip. An absent one has 0 for either, and gets a length of 0."""
    offset = page.dataoffsets[number]
    return offset, page.databytecounts[number] if offset else 0


def _decoded(page: Any, content: memoryview, number: int) -> NDArray[Any]:
    # An NDPI page is one JPEG that is cut at its restart markers, so only its last piece has an end marker.
    if page.compression in JPEG_COMPRESSIONS and not page.jpegheader and _END not in bytes(content[-4096:]):
        raise ValueError("the compressed stream is cut short")  # libjpeg would fill the rest with grey
    stream = content if is_plain(page) else bytes(content)
    piece = page.decode(stream, number, jpegtables=page.jpegtables, jpegheader=page.jpegheader)[0][0]
    # OpenJPEG takes a stream for YCbCr, and converts it, only if its chroma is subsampled. Byte 46 is the second
    # component's step, in SIZ.
    if page.compression == APERIO_YCBCR and bytes(content[:4]) == b"\xff\x4f\xff\x51" and content[46] == 1:
        return np.asarray(Image.frombytes("YCbCr", piece.shape[1::-1], piece.tobytes()).convert("RGB"))
    return piece


def _whole_jpeg(page: Any, content: bytes) -> bytes | None:
    """Makes a JPEG that stands alone of a TIFF's tile, by adding the tables and the colour model that tiles share."""
    header = jpeg_header(content) if content.startswith(_START) and _END in content[-4096:] else None
    if not header or header.is_lossless:  # TensorFlow cannot decode a lossless JPEG
        return None
    tables = bytes(page.jpegtables or b"").removeprefix(_START).rpartition(_END)[0]
    return b"".join([_START, _HOLDS_RGB if page.photometric == tiff_layout.RGB else b"", tables, content[2:]])


def _is_lossy_colour(path: str, page: Any) -> bool:
    if page.samplesperpixel < 3 or page.compression not in JPEG_COMPRESSIONS:
        return page.samplesperpixel >= 3 and page.compression in (APERIO_YCBCR, _APERIO_RGB)
    (largest,) = fetch_ranges(path, [_stored_range(page, int(np.argmax(page.databytecounts)))])
    header = jpeg_header(bytes(page.jpegheader or largest))
    return not (header and header.is_lossless)
