"""The TIFF pictures that Pillow misreads or cannot open: those of more than 8 bits, and a few of 8."""

import io
import math
from typing import Any

import numpy as np
import tifffile
from numpy.typing import NDArray
from tifffile import EXTRASAMPLE, PHOTOMETRIC

from scanshard.support import limits
from scanshard.support.errors import RejectedInput

TIFF_MAGIC = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
SEVERAL_FRAMES = "it holds several frames; save each as a picture of its own"

_GREYS = (PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.MINISBLACK)
_SAMPLES = {**dict.fromkeys((*_GREYS, PHOTOMETRIC.PALETTE), 1), PHOTOMETRIC.RGB: 3, PHOTOMETRIC.SEPARATED: 4}
_ALPHAS = (EXTRASAMPLE.ASSOCALPHA, EXTRASAMPLE.UNASSALPHA)
_MOST_SAMPLES = 5


def only_page(content: bytes) -> Any:
    """The header of the file's one picture."""
    file = tifffile.TiffFile(io.BytesIO(content))
    page = file.pages.first
    stacked = (file.imagej_metadata or {}).get("images", 1)
    if file.pages.is_multipage or page.imagedepth > 1 or stacked > 1:
        raise RejectedInput(SEVERAL_FRAMES)
    if page.is_reduced and page.subifds:
        raise RejectedInput("it is a camera's raw file, of which only a preview can be read; export it as a PNG")
    if page.photometric in _GREYS and page.samplesperpixel > 1 + _has_alpha(page):
        raise RejectedInput(f"it holds {page.samplesperpixel} planes of grey; save them as RGB, or each on its own")
    # The file's header would be read as pixels. Old-style JPEG has an offset of its own.
    if not all(page.dataoffsets) and page.compression != tifffile.COMPRESSION.OJPEG:
        raise RejectedInput("some of its strips or tiles are absent; export or download the file again")
    return page


def suits_pillow(page: Any) -> bool:
    if np.max(page.bitspersample) > 8 or page.sampleformat != tifffile.SAMPLEFORMAT.UINT:
        return False
    if page.photometric == PHOTOMETRIC.PALETTE:  # Pillow keeps the high byte of each colour
        return bool(np.array_equal(_palette(page), page.colormap.T >> 8))
    if EXTRASAMPLE.ASSOCALPHA in page.extrasamples and page.planarconfig == tifffile.PLANARCONFIG.SEPARATE:
        return page.photometric not in _GREYS and page.compression != tifffile.COMPRESSION.NONE
    return not (page.extrasamples and page.photometric in _GREYS)


def tiff_pixels(page: Any) -> NDArray[Any]:
    """Grey or RGB, as it lies in the file: not yet turned upright."""
    count = _samples(page)
    pixels = np.moveaxis(page.asarray(squeeze=False, maxworkers=1)[:, 0], 0, -1)
    pixels = pixels.reshape(page.imagelength, page.imagewidth, -1)
    colours, alpha = pixels[..., :count], pixels[..., count : count + 1]
    if page.photometric == PHOTOMETRIC.PALETTE:
        colours = _palette(page)[colours[..., 0].astype(np.intp)]
    elif page.bitspersample < 8:
        colours = np.rint(colours * (255 / (2**page.bitspersample - 1))).astype(np.uint8)
    white = 2 ** max(page.bitspersample, 8) - 1
    if page.photometric == PHOTOMETRIC.MINISWHITE and "PhotometricInterpretation" in page.tags:
        colours = white - colours if colours.dtype.kind == "u" else -colours if colours.dtype.kind == "f" else ~colours
    elif page.photometric == PHOTOMETRIC.SEPARATED:
        colours = np.rint((white - colours[..., :3]) * (1 - colours[..., 3:] / white)).astype(colours.dtype)
    if _has_alpha(page):
        colours = on_white(colours, alpha, white, is_premultiplied=EXTRASAMPLE.ASSOCALPHA in page.extrasamples[:1])
    return _in_stored_type(colours)


def _samples(page: Any) -> int:
    """How many samples of a pixel give its colour. Refuses the forms that are not read."""
    is_ycbcr_jpeg = page.photometric == PHOTOMETRIC.YCBCR and page.compression == tifffile.COMPRESSION.JPEG
    count = 3 if is_ycbcr_jpeg else _SAMPLES.get(page.photometric, 0)  # the JPEG decoder gives RGB
    kind = page.dtype.kind if page.dtype and isinstance(page.bitspersample, int) else "?"
    is_known = 0 < count <= page.samplesperpixel <= _MOST_SAMPLES and kind in "buif"
    if is_known and (_has_alpha(page) or page.photometric == PHOTOMETRIC.SEPARATED):  # both need a known white
        is_known = kind == "u" and page.bitspersample >= 8 and page.photometric != PHOTOMETRIC.PALETTE
        if EXTRASAMPLE.ASSOCALPHA in page.extrasamples:
            is_known = is_known and page.photometric in (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.RGB)
    if not is_known:
        model = getattr(page.photometric, "name", page.photometric)
        raise RejectedInput(
            f"its form of TIFF ({model}, {page.samplesperpixel} samples of {page.dtype}) is not supported; "
            "save it as a PNG"
        )
    if math.prod(page.chunks) > limits.MAX_IMAGE_PIXELS * page.samplesperpixel:
        raise RejectedInput(f"its tiles are over the limit of {limits.MAX_IMAGE_PIXELS:,} pixels; check the file")
    return count


def _has_alpha(page: Any) -> bool:
    if "ExtraSamples" not in page.tags:  # OpenCV leaves it out
        return bool(page.photometric == PHOTOMETRIC.RGB and page.samplesperpixel == 4)
    return any(sample in _ALPHAS for sample in page.extrasamples[:1])


def _palette(page: Any) -> NDArray[Any]:
    """In 8 bits, unless that would merge colours."""
    colours: NDArray[Any] = page.colormap.T
    if colours.max() < 256:  # old programs wrote 8 bits into the map's 16
        return colours.astype(np.uint8)
    is_merged = len(np.unique(colours >> 8, axis=0)) < len(np.unique(colours, axis=0))
    return colours if is_merged else (colours >> 8).astype(np.uint8)


def _in_stored_type(pixels: NDArray[Any]) -> NDArray[Any]:
    """Signed and wide grey is int32 wherever that holds it, so that datasets already written keep their bytes."""
    if pixels.shape[2] == 1 and (pixels.dtype == np.int16 or (pixels.dtype == np.uint32 and pixels.max() < 2**31)):
        return pixels.astype(np.int32)
    return pixels.astype(np.float32) if pixels.dtype == np.float16 else pixels


def on_white(colours: NDArray[Any], alpha: NDArray[Any], white: int, *, is_premultiplied: bool = False) -> NDArray[Any]:
    """Lays a picture of any depth on white.

    >>> on_white(np.array([100, 100, 100]), np.array([0, 51, 255]), 255).tolist()
    [255, 224, 100]
    """
    opacity = alpha / white
    blended = (colours if is_premultiplied else colours * opacity) + white * (1 - opacity)
    return np.rint(np.minimum(blended, white)).astype(colours.dtype)
