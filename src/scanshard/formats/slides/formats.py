"""Opens a slide of any format."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from scanshard.formats.dicom_header import looks_like_dicom
from scanshard.formats.photos import read_photo
from scanshard.formats.slides.dicom_pyramid import dicom_pyramid
from scanshard.formats.slides.openslide_pyramid import OPENSLIDE_SUFFIX, openslide_pyramid
from scanshard.formats.slides.pyramid import Box, Pyramid
from scanshard.formats.slides.tiff_pyramid import tiff_pyramid
from scanshard.formats.tiff_photos import TIFF_MAGIC
from scanshard.support import storage

PHOTO_SUFFIX = re.compile(r"\.(png|jpe?g|bmp|webp)$", re.IGNORECASE)


@dataclass(frozen=True)
class _PhotoLevel:
    pixels: NDArray[Any]
    height: int
    width: int
    segment: tuple[int, int]
    factor: float = 1

    def read(self, box: Box, fill: float) -> NDArray[Any]:
        return self.pixels[box[1] : box[3], box[0] : box[2]]

    def jpeg(self, box: Box) -> bytes | None:
        return None


def is_dicom(path: str) -> bool:
    """Whether a file is to be read as DICOM. A file may be DICOM and TIFF at once, and then its name decides."""
    head = storage.read_bytes(path, 0, 132)
    return looks_like_dicom(head) and not (head.startswith(TIFF_MAGIC) and path.lower().endswith((".tif", ".tiff")))


def open_pyramid(paths: Sequence[str], *, checked: bool = False) -> Pyramid:
    """Opens a slide. Only a DICOM slide has several paths. `checked` skips the checks that planning has made."""
    path = paths[0]
    if OPENSLIDE_SUFFIX.search(path):
        return openslide_pyramid(path)
    if PHOTO_SUFFIX.search(path):
        content = storage.read_bytes(path)
        pixels = read_photo(content, path, None).pixels
        height, width, channels = pixels.shape
        level = _PhotoLevel(pixels, height, width, (height, width))
        return Pyramid([level], channels, pixels.dtype, is_lossy=content.startswith(b"\xff\xd8"))
    return dicom_pyramid(paths, checked=checked) if is_dicom(path) else tiff_pyramid(path)
