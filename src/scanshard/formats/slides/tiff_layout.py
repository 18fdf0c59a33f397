"""Finds the picture in a TIFF, BigTIFF, OME-TIFF, SVS or NDPI file: its pages, its levels, and its scale."""

import html
import itertools
import re
from collections import defaultdict
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import tifffile

from scanshard.formats.slides.pyramid import Scale, plausible_mpp
from scanshard.formats.tiff_photos import TIFF_MAGIC
from scanshard.support import limits
from scanshard.support.errors import RejectedInput, SkippedInput, rejecting

SLIDE_SUFFIX = re.compile(r"(\.ome)?\.(tiff?|svs|ndpi|btf|tf8)$", re.IGNORECASE)
_PAGES_READ = 256
_NDPI_MAGNIFICATION = 65421  # a tag
_NOT_A_LEVEL = re.compile(
    r"^(label|macro|thumbnail)\b|<ImageType>(Label|Overview|Thumbnail)", re.IGNORECASE | re.MULTILINE
)
JPEG_COMPRESSIONS, APERIO_YCBCR = (6, 7, 33007, 34892), 33003
GREY, RGB, PALETTE, YCBCR = 1, 2, 3, 6  # a page's photometric interpretation
NOT_TISSUE = re.compile(r"(?<![a-z])(label|macro|overview|thumb(nail)?|preview|barcode)(?![a-z])", re.IGNORECASE)
ARE_CHANNELS = re.compile(r'SizeC="\d+"|^channels=\d+$|"axes": "[^"]*[CS][^"]*"', re.MULTILINE)

_MICRONS = {"nm": 1e-3, "µm": 1, "μm": 1, "um": 1, "\\u00B5m": 1, "micron": 1, "microns": 1, "mm": 1e3, "cm": 1e4}
_MICRONS_IN_A_UNIT = {2: 25_400, 3: 10_000, 4: 1000, 5: 1}  # by the tag ResolutionUnit
_INCH, _FINEST_PRINT = 2, 2400  # dots an inch
_NUMBER = r"\d*[.,]?\d+(?:[eE][-+]?\d+)?"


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


def read_levels(file: BinaryIO, name: str, *, only_rgb: bool) -> tuple[list[tuple[float, list[Any]]], str]:
    """Returns the factor and the pages of each level, the largest first, and what the file says of the picture.

    Thumbnails, labels and overviews are left out.
    """
    if file.read(4) not in TIFF_MAGIC:
        if SLIDE_SUFFIX.search(name) and not name.rpartition("/")[2].startswith("._"):
            raise RejectedInput("its content is not TIFF; export or download it again")
        raise SkippedInput("not a TIFF or SVS slide" if only_rgb else "not a slide")
    size = file.seek(0, 2)
    file.seek(0)
    with rejecting("its structure cannot be read"):
        tiff = _parsed(file, size, is_ndpi=name.lower().endswith(".ndpi"))
        if tiff.pages.first.is_ndpi and not tiff.tiff.is_ndpi:  # it has lost its suffix
            tiff = _parsed(file, size, is_ndpi=True)
        top = [page.aspage() for page in itertools.islice(tiff.pages, _PAGES_READ)]
        nested = [child.aspage() for page in top for child in page.pages or ()]
        by_size = defaultdict(list)
        listed = _ome_images(top[0].description)
        others = {image.size for image in listed if NOT_TISSUE.search(image.name) and image.size != listed[0].size}
        for page in filter(_shows_tissue, (*top, *nested)):
            if (own := (page.imagelength, page.imagewidth)) not in others:
                by_size[own].append(page)
        if not by_size:
            raise SkippedInput("a slide's label or overview, which is never stored")
        full, *smaller = (by_size[size] for size in sorted(by_size, key=lambda size: -size[0] * size[1]))
        levels: list[tuple[float, list[Any]]] = [(1, full)]
        for pages in smaller:
            if _may_be_a_level(pages, full, pages[0] in nested):
                factor = _factor(pages[0], full[0]) if only_rgb else _any_factor(pages[0], full[0], levels[-1][0])
                levels += [(factor, pages)] if factor else []
        full_size = full[0].imagelength, full[0].imagewidth
        notes = next((image.text for image in listed if image.size == full_size), full[0].description)
        _require_one_scene([image.size for image in listed if image.size not in others], full_size)
        for _, pages in levels:
            _require_one_plane(pages, notes if pages is full else "")
            if only_rgb:
                _require_rgb(pages)
            _require_readable(pages, size)
            for page in pages:
                _ = page.decode  # built on first use, from the file
    return levels, notes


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


def _require_one_scene(listed: list[tuple[int, int]], full: tuple[int, int]) -> None:
    """Rejects an OME-TIFF of several scenes. `listed` are the sizes of its pictures, which may also be levels."""
    scenes = [(tall, wide) for tall, wide in listed if abs(wide * full[0] / full[1] - tall) > 2]
    if scenes or listed.count(full) > 1:
        raise RejectedInput("it holds several scenes, of which only one could be read; export each to its own file")


def _require_one_plane(pages: list[Any], notes: str) -> None:
    page, planes = pages[0], sum(map(samples_in, pages)) * pages[0].imagedepth
    if _is_stack(notes) or page.imagedepth != 1 or (pages[1:] and planes > len(pages)):
        raise RejectedInput(f"its {planes} full-size planes are focal planes or times, not colours; export one of them")
    stated = re.search(r'SizeC="(\d+)"', notes)
    if stated and int(stated[1]) > sum(own.samplesperpixel for own in pages):
        raise RejectedInput("some of its channels are in other files; export them to one file")
    if page.dtype is None or page.dtype.kind not in "biuf" or any(own.dtype != page.dtype for own in pages):
        raise RejectedInput("its samples are not plain numbers of one type; export it with 8 or 16 bits")
    is_converted = page.photometric == YCBCR and page.compression in (*JPEG_COMPRESSIONS, APERIO_YCBCR)
    if page.photometric not in (GREY, RGB, PALETTE) and not is_converted:
        model = getattr(page.photometric, "name", "?")
        raise RejectedInput(f"its colour model, {model}, is not supported; export it as RGB")


def _require_rgb(pages: list[Any]) -> None:
    page, planes, remedy = pages[0], sum(map(samples_in, pages)), "export it as 8-bit RGB, or use `convert slides`"
    if planes not in (1, 3):
        raise RejectedInput(f"it has {planes} full-size planes, not one picture; {remedy}")
    if page.dtype != np.uint8 or any(each.bitspersample != 8 for each in pages):
        raise RejectedInput(f"its samples have {page.bitspersample} bits; {remedy}")
    if page.photometric == PALETTE:
        raise RejectedInput(f"its colours are a palette; {remedy}")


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
        end = np.add(each.dataoffsets, each.databytecounts).max(initial=0)
        if len(each.dataoffsets) < np.prod(each.chunked) or end > file_size:
            raise RejectedInput("the file is cut short; download it again")


class _OmeImage(NamedTuple):
    """One of the pictures that an OME-TIFF lists."""

    name: str
    size: tuple[int, int]  # height and width
    text: str


def _attribute(text: str, name: str) -> str:
    match = re.search(rf'\s{name}="([^"]*)"', text)
    return html.unescape(match[1]) if match else ""


def _ome_images(description: str) -> list[_OmeImage]:
    """A few attributes are all that is needed, and writers' XML is often not well formed."""
    texts = re.split(r"<(?:\w+:)?Image(?=[\s>])", description)[1:] if "OME" in description[:2000] else []
    return [
        _OmeImage(_attribute(text.partition(">")[0], "Name"), (int(height), int(width)), text)
        for text in texts
        if (height := _attribute(text, "SizeY")).isdecimal() and (width := _attribute(text, "SizeX")).isdecimal()
    ]


def _is_stack(description: str) -> bool:
    """Whether OME, ImageJ or tifffile says that the pages are several depths or times."""
    shape, axes = re.search(r'"shape": \[([^]]*)', description), re.search(r'"axes": "(\w+)"', description)
    if shape and axes:
        return any(axis in "ZT" and side != "1" for axis, side in zip(axes[1], shape[1].split(", "), strict=False))
    return bool(re.search(r'Size[ZT]="(?!1")\d+"|^(slices|frames)=(?!1$)\d+$', description, re.MULTILINE))


def channel_names(description: str, pages: list[Any]) -> tuple[str, ...]:
    """From OME's channels, or from the page that Akoya's QPTIFF has for each."""
    names = [_attribute(tag, "Name") for tag in re.findall(r"<(?:\w+:)?Channel\s[^>]*>", description)]
    names = names or [match[1] for page in pages if (match := re.search(r"<Name>([^<]*)<", page.description))]
    return tuple(names) if all(names) else ()


def microns_a_pixel(description: str, page: Any) -> Scale | None:
    """Returns the size of a pixel.

    The scanner's description is preferred to the resolution tags, which many writers leave at a default.
    """

    def number(text: str) -> float:
        return float(text.replace(",", ".")) if re.fullmatch(_NUMBER, text) else 0

    if aperio := re.search(rf"\|\s*MPP\s*=\s*({_NUMBER})", description):
        return plausible_mpp(number(aperio[1]), number(aperio[1]))
    if _attribute(description, "PhysicalSizeX"):
        across, down = (
            number(_attribute(description, name)) * _MICRONS.get(_attribute(description, f"{name}Unit") or "um", 0)
            for name in ("PhysicalSizeX", "PhysicalSizeY")
        )
        return plausible_mpp(across, down or across)
    # Philips lists the spacing of each level, in millimetres, with that of the rows first.
    spacings = re.findall(rf'"DICOM_PIXEL_SPACING"[^>]*>\D*?({_NUMBER})\D+?({_NUMBER})', description)
    if spacings:
        down, across = min((number(rows), number(columns)) for rows, columns in spacings)
        return plausible_mpp(across * 1000, down * 1000)
    unit = re.search(r"^unit=(.*)$", description, re.MULTILINE) if description.startswith("ImageJ") else None
    microns = _MICRONS.get(unit[1], 0) if unit else _MICRONS_IN_A_UNIT.get(page.resolutionunit, 0)
    across, down = page.resolution
    is_for_print = not unit and page.resolutionunit == _INCH and across <= _FINEST_PRINT
    return plausible_mpp(microns / across, microns / down) if across and down and not is_for_print else None
