"""What a TIFF's description and tags say: the size of its pixels, and what its pages stand for."""

import html
import re
from dataclasses import dataclass
from typing import Any

from scanshard.formats.slides.pyramid import Scale, plausible_mpp

NOT_TISSUE = re.compile(r"(?<![a-z])(label|macro|overview|thumb(nail)?|preview|barcode)(?![a-z])", re.IGNORECASE)
ARE_CHANNELS = re.compile(r'SizeC="\d+"|^channels=\d+$|"axes": "[^"]*[CS][^"]*"', re.MULTILINE)

_MICRONS = {"nm": 1e-3, "µm": 1, "μm": 1, "um": 1, "\\u00B5m": 1, "micron": 1, "microns": 1, "mm": 1e3, "cm": 1e4}
_MICRONS_IN_A_UNIT = {2: 25_400, 3: 10_000, 4: 1000, 5: 1}  # by the tag ResolutionUnit
_INCH, _FINEST_PRINT = 2, 2400  # dots an inch
_NUMBER = r"\d*[.,]?\d+(?:[eE][-+]?\d+)?"


@dataclass(frozen=True)
class OmeImage:
    """One of the pictures that an OME-TIFF lists."""

    name: str
    size: tuple[int, int]  # height and width
    text: str


def _attribute(text: str, name: str) -> str:
    match = re.search(rf'\s{name}="([^"]*)"', text)
    return html.unescape(match[1]) if match else ""


def ome_images(description: str) -> list[OmeImage]:
    """A few attributes are all that is needed, and writers' XML is often not well formed."""
    texts = re.split(r"<(?:\w+:)?Image(?=[\s>])", description)[1:] if "OME" in description[:2000] else []
    return [
        OmeImage(_attribute(text.partition(">")[0], "Name"), (int(height), int(width)), text)
        for text in texts
        if (height := _attribute(text, "SizeY")).isdecimal() and (width := _attribute(text, "SizeX")).isdecimal()
    ]


def own_description(first: Any, page: Any) -> str:
    """The part of the first page's description that is about a page."""
    size = page.imagelength, page.imagewidth
    return next((image.text for image in ome_images(first.description) if image.size == size), page.description)


def is_stack(description: str) -> bool:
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
