"""Ordinary pictures: upright, grey or RGB, and a JPEG left as it is unless it must change."""

import io
import re
import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from scanshard.imaging.faults import rejecting
from scanshard.imaging.resize import resize_area
from scanshard.support import limits
from scanshard.support.errors import RejectedInput, SkippedInput

_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP")
_PICTURE_NAME = re.compile(r"(^|/)(?!\._)[^/]*\.(jpe?g|png|bmp|gif|tiff?|webp|heic|avif)$", re.IGNORECASE)
_JPEG_QUALITY = 95

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # our own limit applies


@dataclass(frozen=True)
class Photo:
    pixels: NDArray[Any]  # height x width x channels
    jpeg: bytes | None  # how to store it, if it came as one


def open_photo(content: bytes, name: str) -> Image.Image:
    """Reads the header alone."""
    with rejecting("it cannot be opened"):
        try:
            image = Image.open(io.BytesIO(content), formats=_FORMATS)
        except UnidentifiedImageError:
            if _PICTURE_NAME.search(name):
                raise RejectedInput("it is no JPEG, PNG, BMP, GIF, TIFF or WebP picture; save it as one") from None
            raise SkippedInput("not a picture") from None
        if image.height * image.width > limits.MAX_IMAGE_PIXELS:
            raise RejectedInput(f"it is over the limit of {limits.MAX_IMAGE_PIXELS:,} pixels; use `convert hubmap`")
        if image.format != "MPO" and getattr(image, "n_frames", 1) > 1:  # a phone's MPO adds only a preview
            raise RejectedInput("it holds several frames; save each as a picture of its own")
    return image


def read_photo(content: bytes, name: str, size: int | None) -> Photo:
    image = open_photo(content, name)
    is_jpeg = image.format in ("JPEG", "MPO")
    with rejecting("its pixels cannot be decoded"):
        is_upright = image.getexif().get(ExifTags.Base.Orientation, 1) in (0, 1)
        is_untouched = is_upright and image.mode in ("L", "RGB") and (not size or image.size == (size, size))
        pixels = np.atleast_3d(np.asarray(_grey_or_rgb(ImageOps.exif_transpose(image))))
    pixels = resize_area(pixels, size, size) if size else pixels
    if not is_jpeg or is_untouched:
        return Photo(pixels, content if is_jpeg else None)
    encoded = io.BytesIO()
    Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels).save(
        encoded, "JPEG", quality=_JPEG_QUALITY, subsampling=0
    )
    return Photo(pixels, encoded.getvalue())


def _grey_or_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I") or image.mode == "F":  # more than 8 bits of grey
        return image
    mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
    if image.has_transparency_data:  # what lies under a transparent pixel is arbitrary
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert(mode)
