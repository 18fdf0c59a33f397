"""Reads ordinary pictures as upright grey or RGB pixels. A JPEG is encoded again only if it has to be changed."""

import io
import re
import struct
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, NoReturn

import imagecodecs
import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageFile, ImageOps, UnidentifiedImageError

from scanshard.formats.resize import resize_area
from scanshard.formats.streams import jpeg_header, jpeg_is_closed, jpeg_without_filler, jpeg_without_notes
from scanshard.formats.tiff_photos import SEVERAL_FRAMES, TIFF_MAGIC, on_white, only_page, suits_pillow, tiff_pixels
from scanshard.support import limits
from scanshard.support.errors import RejectedInput, SkippedInput, rejecting

_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP")
_PICTURE_NAME = re.compile(r"(^|/)(?!\._)[^/]*\.(jpe?g|png|bmp|gif|tiff?|webp|heic|avif)$", re.IGNORECASE)
_JPEG_QUALITY = 95
_PNG = b"\x89PNG\r\n\x1a\n"
_BIG_ENDIAN_BIGTIFF = b"MM\0+"
_MID_GREY = 128
_PILLOWS_LIMIT = threading.RLock()
# For each EXIF orientation, the quarter turns that set a picture upright, and whether it is then mirrored.
_TURNS = {2: (0, True), 3: (2, False), 4: (2, True), 5: (3, True), 6: (3, False), 7: (1, True), 8: (1, False)}


@dataclass(frozen=True)
class Photo:
    """A decoded picture."""

    pixels: NDArray[Any]  # height x width x channels
    jpeg: bytes | None  # how to store it, if it came as one
    full_size: NDArray[Any]  # the pixels before any resizing
    is_encoded_again: bool = False  # whether `jpeg` is a new one, which only comes near the pixels


class _OtherTiff(ImageFile.ImageFile):
    """The size of a TIFF picture that Pillow cannot open. Only `read_photo` can give its pixels."""

    format = "TIFF"

    def __init__(self, content: bytes) -> None:
        self._page = only_page(content)
        super().__init__(io.BytesIO(content))

    def _open(self) -> None:
        self._mode, self._size = "L", (self._page.imagewidth, self._page.imagelength)

    def load(self) -> NoReturn:
        raise RejectedInput("its form of TIFF is not supported here; save it as a PNG")


def open_photo(content: bytes, name: str) -> Image.Image:
    """Reads the header alone."""
    with rejecting("it cannot be opened"):
        image = _opened_by_pillow(content) or _unknown_to_pillow(content, name)
        if image.height * image.width > limits.MAX_IMAGE_PIXELS:
            raise RejectedInput(f"it is over the limit of {limits.MAX_IMAGE_PIXELS:,} pixels; use `convert hubmap`")
        if image.format != "MPO" and getattr(image, "n_frames", 1) > 1:  # a phone's MPO adds only a preview
            raise RejectedInput(SEVERAL_FRAMES)
    return image


def _opened_by_pillow(content: bytes) -> Image.Image | None:
    if content.startswith(_BIG_ENDIAN_BIGTIFF):  # it would call the file corrupt
        return None
    try:
        with _any_size():
            return Image.open(io.BytesIO(_without_profile(content)), formats=_FORMATS)
    except UnidentifiedImageError:
        return None


def _unknown_to_pillow(content: bytes, name: str) -> Image.Image:
    if not _PICTURE_NAME.search(name):
        raise SkippedInput("not a picture")
    if content.startswith(TIFF_MAGIC):
        return _OtherTiff(content)
    header = jpeg_header(content) if content.startswith(b"\xff\xd8") else None
    if header and (header.bits != 8 or header.is_lossless):
        form = "lossless JPEG" if header.is_lossless else "JPEG"
        raise RejectedInput(f"it is a {form} of {header.bits} bits, which is not supported; save it as a PNG")
    raise RejectedInput("it is no JPEG, PNG, BMP, GIF, TIFF or WebP picture that can be read; save it as a PNG")


def is_turned(image: Image.Image) -> bool:
    """Whether it is a JPEG that a viewer shows otherwise than it is stored."""
    with rejecting("its EXIF tags cannot be read"):
        return image.format in ("JPEG", "MPO") and image.getexif().get(ExifTags.Base.Orientation, 1) not in (0, 1)


def read_photo(content: bytes, name: str, size: int | None) -> Photo:
    image = open_photo(content, name)
    header = jpeg_header(content) if image.format in ("JPEG", "MPO") else None
    is_jpeg = header is not None and not header.is_lossless  # TensorFlow cannot decode a lossless one
    with rejecting("its pixels cannot be decoded"):
        is_untouched = is_jpeg and not is_turned(image)
        is_untouched = is_untouched and image.mode in ("L", "RGB") and (not size or image.size == (size, size))
        is_untouched = is_untouched and jpeg_is_closed(content)  # or TensorFlow could not decode it
        if (pixels := _deep_pixels(image, content)) is None:
            with _any_size() if image.format == "TIFF" else nullcontext():
                upright = ImageOps.exif_transpose(image) if image.getexif() or image.format == "TIFF" else image
                pixels = np.atleast_3d(np.asarray(_grey_or_rgb(upright)))
        if is_jpeg:
            _require_whole(image, content)
    full_size, pixels = pixels, resize_area(pixels, size, size) if size else pixels
    if not is_jpeg or is_untouched:
        return Photo(pixels, jpeg_without_notes(content) if is_jpeg else None, full_size)
    encoded, image = io.BytesIO(), Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
    image.save(encoded, "JPEG", quality=_JPEG_QUALITY, subsampling=0)
    return Photo(pixels, encoded.getvalue(), full_size, is_encoded_again=True)


def _require_whole(image: Image.Image, content: bytes) -> None:
    """Raises an error if a JPEG's data stops early. libjpeg would silently read on, or fill the rest with grey."""
    ends_in_grey = np.all(np.equal(image.getpixel((image.width - 1, image.height - 1)), _MID_GREY))  # type: ignore[arg-type]
    if (ends_in_grey or not jpeg_is_closed(content)) and (bare := jpeg_without_filler(content)):
        open_photo(bare, "").load()


@contextmanager
def _any_size() -> Iterator[None]:
    """Lifts Pillow's limit on pixels for a while. It is lower than ours, and is a setting of the whole process."""
    with _PILLOWS_LIMIT:
        before, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
        try:
            yield
        finally:
            Image.MAX_IMAGE_PIXELS = before


def _without_profile(content: bytes) -> bytes:
    """Removes a PNG's colour profile and long notes. Pillow refuses those over a megabyte, and we use neither."""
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
    """Decodes the pictures that Pillow misreads, such as 16-bit colour. Returns None for all others."""
    if image.format == "PNG":
        depth, is_grey = content[24], content[25] == 0  # from its header
        # Pillow also misses the transparent shade of grey, at any depth that it must scale.
        if not (depth in (2, 4, 16) and "transparency" in image.info if is_grey else depth == 16):
            return None
        pixels = np.atleast_3d(imagecodecs.png_decode(_without_profile(content)))
        if pixels.shape[2] in (2, 4):
            pixels = on_white(pixels[..., :-1], pixels[..., -1:], np.iinfo(pixels.dtype).max)
        orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
    elif image.format == "TIFF":
        page = only_page(content)
        if suits_pillow(page) and not isinstance(image, _OtherTiff):
            return None
        pixels, orientation = tiff_pixels(page), page.tags.valueof("Orientation", 1)
    else:
        return None
    turns, is_mirrored = _TURNS.get(orientation, (0, False))
    pixels = np.rot90(pixels, turns)
    return np.ascontiguousarray(pixels[:, ::-1] if is_mirrored else pixels)


def _grey_or_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I") or image.mode == "F":  # more than 8 bits of grey
        return image
    mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
    if image.has_transparency_data:  # what lies under a transparent pixel is arbitrary
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert(mode)
