"""Finds the picture in a TIFF, BigTIFF, OME-TIFF, SVS or NDPI file: which pages hold it, at which scales."""

import itertools
import re
from collections import defaultdict
from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np
import tifffile

from scanshard.formats.faults import rejecting
from scanshard.formats.slides.tiff_notes import NOT_TISSUE, STACK, ome_images, own_description
from scanshard.formats.tiff_photos import TIFF_MAGIC
from scanshard.support import limits
from scanshard.support.errors import RejectedInput, SkippedInput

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
GREY, RGB, PALETTE, YCBCR = 1, 2, 3, 6  # a page's photometric interpretation


@dataclass(frozen=True)
class TiffLevel:
    """The pages of a TIFF that hold its picture at one size."""

    pages: list[Any]  # one, or a grey one for each channel
    factor: float  # full-resolution pixels to one of its own
    notes: str = ""  # what the file's description says of it

    @property
    def height(self) -> int:
        return self.pages[0].imagelength

    @property
    def width(self) -> int:
        return self.pages[0].imagewidth

    @property
    def segment(self) -> tuple[int, int]:
        """The height and width of the smallest piece that can be read by itself."""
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
    return page.compression == 1 and page.predictor == 1 and page.fillorder == 1 and page.bitspersample in (8, 16, 32)


def samples_in(page: Any) -> int:
    """Its channels, without the transparency of an RGB page."""
    return page.samplesperpixel - len(page.extrasamples) * (page.photometric == RGB)


def read_levels(file: BinaryIO, name: str, *, any_picture: bool) -> list[TiffLevel]:
    """Returns the full picture and then its smaller levels. Thumbnails, labels and overviews are left out.

    Without `any_picture`, the picture must be 8-bit grey or RGB, and only levels of a whole factor are kept.
    """
    if file.read(4) not in TIFF_MAGIC:
        if SLIDE_SUFFIX.search(name) and not name.rpartition("/")[2].startswith("._"):
            raise RejectedInput("its content is not TIFF; export or download it again")
        raise SkippedInput("not a slide" if any_picture else "not a TIFF or SVS slide")
    size = file.seek(0, 2)
    file.seek(0)
    with rejecting("its structure cannot be read"):
        tiff = _parsed(file, size, is_ndpi=name.lower().endswith(".ndpi"))
        if tiff.pages.first.is_ndpi and not tiff.tiff.is_ndpi:  # it has lost its suffix
            tiff = _parsed(file, size, is_ndpi=True)
        top = [page.aspage() for page in itertools.islice(tiff.pages, _PAGES_READ)]
        nested = [child.aspage() for page in top for child in page.pages or ()]
        by_size = defaultdict(list)
        listed = ome_images(top[0].description)
        others = {image.size for image in listed[1:] if NOT_TISSUE.search(image.name)} - {
            each.size for each in listed[:1]
        }
        for page in filter(_shows_tissue, (*top, *nested)):
            if (own := (page.imagelength, page.imagewidth)) not in others:
                by_size[own].append(page)
        if not by_size:
            raise SkippedInput("a slide's label or overview, which is never stored")
        full, *smaller = (by_size[size] for size in sorted(by_size, key=lambda size: -size[0] * size[1]))
        levels = [TiffLevel(full, 1, own_description(top[0], full[0]))]
        for pages in smaller:
            if _may_be_a_level(pages, full, pages[0] in nested):
                factor = (
                    _any_factor(pages[0], full[0], levels[-1].factor) if any_picture else _factor(pages[0], full[0])
                )
                levels += [TiffLevel(pages, factor)] if factor else []
        if any_picture:
            _require_one_scene([image.size for image in listed if image.size not in others], levels)
        for level in levels:
            (_require_one_plane if any_picture else _require_rgb)(level)
            _require_readable(level.pages, size)
            for page in level.pages:
                _ = page.decode  # built on first use, from the file
    return levels


def _parsed(file: BinaryIO, size: int, *, is_ndpi: bool) -> tifffile.TiffFile:
    """Parses the TIFF under a made-up name. tifffile recognises NDPI, which has wider offsets, only by its name."""
    file.seek(0)
    return tifffile.TiffFile(file, name="slide.ndpi" if is_ndpi else "slide", size=size, is_ome=False, is_shaped=False)


def _shows_tissue(page: Any) -> bool:
    """Whether a page is neither a label nor an overview.

    NDPI marks its overview by a negative magnification, and that may be its largest page.
    """
    is_overview = page.is_ndpi and page.tags.valueof(_NDPI_MAGNIFICATION, 1) <= 0
    return not is_overview and not _NOT_A_LEVEL.search(page.description)


def _may_be_a_level(pages: list[Any], full: list[Any], is_nested: bool) -> bool:
    page, base = pages[0], full[0]
    is_level = is_nested or page.is_tiled or page.is_ndpi or (page.is_reduced and not base.is_tiled)
    return is_level and (len(pages), page.samplesperpixel, page.dtype) == (len(full), base.samplesperpixel, base.dtype)


def _fits(page: Any, base: Any, factor: float) -> bool:
    across, down = base.imagewidth / factor - page.imagewidth, base.imagelength / factor - page.imagelength
    return factor > 1 and abs(across) <= 1 and abs(down) <= 1


def _factor(page: Any, base: Any) -> int | None:
    """The whole number by which a page scales the full picture down, if there is one."""
    factor = round(base.imagewidth / page.imagewidth)
    return factor if _fits(page, base, factor) else None


def _any_factor(page: Any, base: Any, before: float) -> float | None:
    """Returns a page's factor, even if it is not whole.

    Philips halves each level and pads it to whole tiles, so its factors cannot be taken from the sizes alone.
    """
    whole, tall, wide = _factor(page, base), page.tilelength, page.tilewidth
    if whole and not base.software.startswith("Philips"):
        return whole
    if page.is_tiled and not (page.imagelength % tall or page.imagewidth % wide):
        for factor in (2**power for power in range(1, 16) if 2**power > before):
            spare = page.imagelength - base.imagelength // factor, page.imagewidth - base.imagewidth // factor
            if 0 <= spare[0] <= tall and 0 <= spare[1] <= wide:
                return factor
    ratio = max(base.imagewidth, base.imagelength) / max(page.imagewidth, page.imagelength)
    return whole or (ratio if _fits(page, base, ratio) else None)


def _require_one_scene(listed: list[tuple[int, int]], levels: list[TiffLevel]) -> None:
    """Rejects an OME-TIFF of several scenes. `listed` are the sizes of its pictures, which may also be levels."""
    full = levels[0]
    scenes = [(tall, wide) for tall, wide in listed if abs(wide * full.height / full.width - tall) > 2]
    if scenes or listed.count((full.height, full.width)) > 1:
        raise RejectedInput("it holds several scenes, of which only one could be read; export each to its own file")


def _require_one_plane(level: TiffLevel) -> None:
    page, count = level.pages[0], len(level.pages)
    if (
        STACK.search(level.notes)
        or page.imagedepth != 1
        or (count > 1 and any(samples_in(own) > 1 for own in level.pages))
    ):
        raise RejectedInput("it has several focal planes or times; export one of them")
    stated = re.search(r'SizeC="(\d+)"', level.notes)
    if stated and int(stated[1]) > sum(own.samplesperpixel for own in level.pages):
        raise RejectedInput("some of its channels are in other files; export them to one file")
    if page.dtype is None or page.dtype.kind not in "biuf" or any(own.dtype != page.dtype for own in level.pages):
        raise RejectedInput("its samples are not plain numbers of one type; export it with 8 or 16 bits")
    _require_colours(page, (GREY, RGB, PALETTE))


def _require_rgb(level: TiffLevel) -> None:
    pages, page = level.pages, level.pages[0]
    planes = list(map(samples_in, pages))
    if planes not in ([1], [3], [1, 1, 1]) or page.imagedepth != 1:
        raise RejectedInput(
            f"it has {sum(planes) * page.imagedepth} full-size planes, not one picture; export it as RGB"
        )
    if len(pages) == 3 and _STACK.search(page.description) and not _COLOURS.search(page.description):
        raise RejectedInput("its 3 pages are focal planes or times, not colours; export one of them")
    if any(each.dtype != np.uint8 or each.bitspersample != 8 for each in pages):
        raise RejectedInput(
            f"its samples have {page.bitspersample} bits; export it as 8-bit RGB, or use `convert slides`"
        )
    _require_colours(page, (GREY, RGB))


def _require_colours(page: Any, known: tuple[int, ...]) -> None:
    is_converted = page.photometric == YCBCR and page.compression in (*JPEG_COMPRESSIONS, 33003)
    if page.photometric not in known and not is_converted:
        raise RejectedInput(
            f"its colour model, {getattr(page.photometric, 'name', '?')}, is not supported; export it as RGB"
        )


def _require_readable(pages: list[Any], file_size: int) -> None:
    page = pages[0]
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
