"""Ordinary pictures: upright, grey or RGB, and a JPEG left as it is unless it must change."""

import io
import re
import struct
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import imagecodecs
import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from scanshard.imaging.faults import rejecting
from scanshard.imaging.resize import resize_area
from scanshard.imaging.streams import jpeg_is_closed
from scanshard.support import limits
from scanshard.support.errors import RejectedInput, SkippedInput

_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP")
_PICTURE_NAME = re.compile(r"(^|/)(?!\._)[^/]*\.(jpe?g|png|bmp|gif|tiff?|webp|heic|avif)$", re.IGNORECASE)
_JPEG_QUALITY = 95
_PNG = b"\x89PNG\r\n\x1a\n"
_WHITE_IS_ZERO = 0
_PILLOWS_LIMIT = threading.RLock()
_TURNS = {
    2: (0, True),
    3: (2, False),
    4: (2, True),
    5: (3, True),
    6: (3, False),
    7: (1, True),
    8: (1, False),
}  # by EXIF


@dataclass(frozen=True)
class Photo:
    """A decoded picture."""

    pixels: NDArray[Any]  # height x width x channels
    jpeg: bytes | None  # how to store it, if it came as one


def open_photo(content: bytes, name: str) -> Image.Image:
    """Reads the header alone."""
    with rejecting("it cannot be opened"):
        try:
            with _any_size():
                image = Image.open(io.BytesIO(_without_profile(content)), formats=_FORMATS)
        except UnidentifiedImageError:
            if _PICTURE_NAME.search(name):
                raise RejectedInput(
                    "it is no JPEG, PNG, BMP, GIF, TIFF or WebP picture that can be read; save it as a PNG"
                ) from None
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
        is_untouched = is_untouched and is_jpeg and jpeg_is_closed(content)  # or TensorFlow could not decode it
        if (pixels := _deep_pixels(image, content)) is None:
            with _any_size() if image.format == "TIFF" else nullcontext():
                pixels = np.atleast_3d(np.asarray(_grey_or_rgb(ImageOps.exif_transpose(image))))
    pixels = resize_area(pixels, size, size) if size else pixels
    if not is_jpeg or is_untouched:
        return Photo(pixels, content if is_jpeg else None)
    encoded = io.BytesIO()
    Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels).save(
        encoded, "JPEG", quality=_JPEG_QUALITY, subsampling=0
    )
    return Photo(pixels, encoded.getvalue())


@contextmanager
def _any_size() -> Iterator[None]:
    """Our own limit applies in place of Pillow's, which is lower and is a setting of the whole process."""
    with _PILLOWS_LIMIT:
        before, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
        try:
            yield
        finally:
            Image.MAX_IMAGE_PIXELS = before


def _without_profile(content: bytes) -> bytes:
    """Pillow refuses a PNG whose colour profile or notes are over a megabyte, and we use neither."""
    if not content.startswith(_PNG):
        return content
    kept, position, start = [], 0, len(_PNG)
    while start + 8 <= len(content):
        length, name = struct.unpack_from(">I4s", content, start)
        if name in (b"iCCP", b"zTXt") or (name == b"iTXt" and length > 2**16):
            kept.append(content[position:start])
            position = start + length + 12
        start += length + 12
    return b"".join([*kept, content[position:]]) if kept else content


def _deep_pixels(image: Image.Image, content: bytes) -> NDArray[Any] | None:
    """Reads what Pillow misreads: it keeps only the high byte of 16-bit colour, for one. Returns None for the rest."""
    tags = image.getexif()
    if image.format == "PNG" and content[24] == 16 and content[25] != 0:  # the depth and colour type in its header
        pixels = imagecodecs.png_decode(_without_profile(content))
    elif image.format != "TIFF":
        return None
    elif image.mode.startswith("I;16") and tags.get(ExifTags.Base.PhotometricInterpretation) == _WHITE_IS_ZERO:
        pixels = np.invert(imagecodecs.tiff_decode(content))[..., None]
    elif image.mode == "LA" or (image.mode in ("RGB", "RGBA") and np.max(tags[ExifTags.Base.BitsPerSample]) > 8):
        pixels = imagecodecs.tiff_decode(content)
        pixels = np.moveaxis(pixels, 0, 2) if tags.get(ExifTags.Base.PlanarConfiguration) == 2 else pixels
        pixels = pixels[..., :3] if image.mode == "RGB" else pixels  # a fourth sample need not be alpha
    else:
        return None
    if pixels.shape[2] in (2, 4):
        white = np.iinfo(pixels.dtype).max
        alpha = pixels[..., -1:] / white
        pixels = np.rint(pixels[..., :-1] * alpha + white * (1 - alpha)).astype(pixels.dtype)
    turns, is_mirrored = _TURNS.get(tags.get(ExifTags.Base.Orientation, 1), (0, False))
    pixels = np.rot90(pixels, turns)
    return np.ascontiguousarray(pixels[:, ::-1] if is_mirrored else pixels)


def _grey_or_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I") or image.mode == "F":  # more than 8 bits of grey
        return image
    mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
    if image.has_transparency_data:  # what lies under a transparent pixel is arbitrary
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert(mode)
