"""Finds the picture in a TIFF, BigTIFF, OME-TIFF, SVS or NDPI file: which pages hold it, at which scales."""

import itertools
import re
from collections import defaultdict
from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np
import tifffile

from scanshard.imaging.faults import rejecting
from scanshard.support import limits
from scanshard.support.errors import RejectedInput, SkippedInput

_MAGIC = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
SLIDE_SUFFIX = re.compile(r"(\.ome)?\.(tiff?|svs|ndpi|btf|tf8)$", re.IGNORECASE)
_PAGES_READ = 256
_NDPI_MAGNIFICATION = 65421  # a tag
_NOT_A_LEVEL = re.compile(
    r"^(label|macro|thumbnail)\b|<ImageType>(Label|Overview|Thumbnail)", re.IGNORECASE | re.MULTILINE
)
# How OME, ImageJ and tifffile say that pages are depths or times, and that they are colours.
_STACK = re.compile(r'Size[ZT]="3"|^(slices|frames)=3$|"axes": "[^"]*[ZT][^"]*"', re.MULTILINE)
_COLOURS = re.compile(r'SizeC="3"|^channels=3$|"axes": "[^"]*[CS][^"]*"', re.MULTILINE)
JPEG_COMPRESSIONS = (6, 7, 33007, 34892)


@dataclass(frozen=True)
class Level:
    pages: list[Any]  # one, or three grey ones that are red, green and blue
    factor: int  # full-resolution pixels to one of its own

    @property
    def height(self) -> int:
        return self.pages[0].imagelength

    @property
    def width(self) -> int:
        return self.pages[0].imagewidth

    @property
    def segment(self) -> tuple[int, int]:
        """The height and width of the least that can be read."""
        return max(map(segment_shape, self.pages))

    @property
    def colour_is_guessed(self) -> bool:
        return len(self.pages) == 3 and not _COLOURS.search(self.pages[0].description)


def segment_shape(page: Any) -> tuple[int, int]:
    if page.is_tiled:
        return page.tilelength, page.tilewidth
    return 1 if is_plain(page) else min(page.rowsperstrip, page.imagelength), page.imagewidth


def is_plain(page: Any) -> bool:
    """Whether the file holds the pixels just as they are, so that any row can be read by itself."""
    return page.compression == 1 and page.predictor == 1 and page.fillorder == 1


def read_levels(file: BinaryIO, name: str) -> list[Level]:
    """The full picture first, then its pyramid. Thumbnails, labels and overviews are left out."""
    if file.read(4) not in _MAGIC:
        if SLIDE_SUFFIX.search(name) and not name.rpartition("/")[2].startswith("._"):
            raise RejectedInput("its content is not TIFF; export or download it again")
        raise SkippedInput("not a TIFF or SVS slide")
    size = file.seek(0, 2)
    file.seek(0)
    with rejecting("its structure cannot be read"):
        tiff = _parsed(file, size, is_ndpi=name.lower().endswith(".ndpi"))
        if tiff.pages.first.is_ndpi and not tiff.tiff.is_ndpi:  # it has lost its suffix
            tiff = _parsed(file, size, is_ndpi=True)
        top = [page.aspage() for page in itertools.islice(tiff.pages, _PAGES_READ)]
        nested = [child.aspage() for page in top for child in page.pages or ()]
        by_size = defaultdict(list)
        for page in filter(_shows_tissue, (*top, *nested)):
            by_size[page.imagelength, page.imagewidth].append(page)
        full, *smaller = (by_size[size] for size in sorted(by_size, key=lambda size: -size[0] * size[1]))
        _require_picture(full, size)
        levels = [Level(full, 1)]
        for pages in smaller:
            if factor := _factor(pages, full, pages[0] in nested):
                _require_picture(pages, size)
                levels.append(Level(pages, factor))
        for level in levels:
            for page in level.pages:
                _ = page.decode  # built on first use, from the file
    return levels


def _parsed(file: BinaryIO, size: int, *, is_ndpi: bool) -> tifffile.TiffFile:
    """An NDPI file looks like any TIFF, but has wider offsets, and tifffile goes by the name to tell."""
    file.seek(0)
    return tifffile.TiffFile(file, name="slide.ndpi" if is_ndpi else "slide", size=size, is_ome=False, is_shaped=False)


def _shows_tissue(page: Any) -> bool:
    """In NDPI, the overview and its map have a negative magnification. The overview may be the largest page."""
    return not page.is_ndpi or page.tags.valueof(_NDPI_MAGNIFICATION, 1) > 0


def _factor(pages: list[Any], full: list[Any], is_nested: bool) -> int | None:
    """The whole number by which pages scale the full picture down, if they are a level of its pyramid."""
    page, base = pages[0], full[0]
    is_level = is_nested or page.is_tiled or page.is_ndpi or (page.is_reduced and not base.is_tiled)
    is_alike = (len(pages), page.samplesperpixel, page.dtype) == (len(full), base.samplesperpixel, base.dtype)
    factor = round(base.imagewidth / page.imagewidth)
    fits = (
        abs(base.imagewidth / factor - page.imagewidth) <= 1 and abs(base.imagelength / factor - page.imagelength) <= 1
    )
    return (
        factor if is_level and is_alike and fits and factor > 1 and not _NOT_A_LEVEL.search(page.description) else None
    )


def _require_picture(pages: list[Any], file_size: int) -> None:
    page = pages[0]
    planes = [each.samplesperpixel - len(each.extrasamples) * (each.photometric == 2) for each in pages]
    if planes not in ([1], [3], [1, 1, 1]) or page.imagedepth != 1:
        raise RejectedInput(
            f"it has {sum(planes) * page.imagedepth} full-size planes, not one picture; export it as RGB"
        )
    if len(pages) == 3 and _STACK.search(page.description) and not _COLOURS.search(page.description):
        raise RejectedInput("its 3 pages are focal planes or times, not colours; export one of them")
    if any(each.dtype != np.uint8 or each.bitspersample != 8 for each in pages):
        raise RejectedInput(f"its samples have {page.bitspersample} bits; export it as 8-bit RGB")
    if page.photometric not in (1, 2) and not (
        page.photometric == 6 and page.compression in (*JPEG_COMPRESSIONS, 33003)
    ):
        raise RejectedInput(
            f"its colour model, {getattr(page.photometric, 'name', '?')}, is not supported; export it as RGB"
        )
    if max(page.imagelength, page.imagewidth) > limits.MAX_SLIDE_SIDE:
        raise RejectedInput(f"a side is over the limit of {limits.MAX_SLIDE_SIDE:,} pixels; check the file")
    for each in pages:
        tall, wide = segment_shape(each)
        if tall * wide * 3 > limits.MAX_SEGMENT_BYTES:
            raise RejectedInput(
                f"it is stored in compressed pieces of {wide} x {tall} pixels, which must be decoded whole and are "
                f"over the limit of {limits.MAX_SEGMENT_BYTES // 2**20} MiB; "
                "retile it with `vips tiffsave IN OUT --tile --bigtiff`"
            )
        if (
            len(each.dataoffsets) < np.prod(each.chunked)
            or np.add(each.dataoffsets, each.databytecounts).max() > file_size
        ):
            raise RejectedInput("the file is cut short; download it again")
