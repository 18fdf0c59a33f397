"""A pydicom decoding plugin backed by imagecodecs, which is several times faster than pydicom's own choices.

pydicom keeps the jobs that it does well: splitting frames, masking unused bits, signs and YBR to RGB.
"""

from functools import cache
from typing import Any

import imagecodecs
import numpy as np
from numpy.typing import NDArray
from pydicom import uid
from pydicom.pixels.decoders.base import Decoder, DecodeRunner

from scanshard.formats.streams import jpeg_2000_header, jpeg_header, jpeg_is_closed
from scanshard.support.errors import RejectedInput, ScanshardError

_CODECS = {
    uid.JPEGBaseline8Bit: "JPEG8",
    uid.JPEGExtended12Bit: "JPEG8",
    uid.JPEGLossless: "JPEG8",
    uid.JPEGLosslessSV1: "JPEG8",
    uid.JPEGLSLossless: "JPEGLS",
    uid.JPEGLSNearLossless: "JPEGLS",
    uid.JPEG2000Lossless: "JPEG2K",
    uid.JPEG2000: "JPEG2K",
    uid.HTJ2KLossless: "JPEG2K",
    uid.HTJ2KLosslessRPCL: "JPEG2K",
    uid.HTJ2K: "JPEG2K",
    uid.RLELossless: "DICOMRLE",
}
_END_OF_IMAGE = b"\xff\xd9"


def require_decoders() -> None:
    """Stop before any work: a missing decoder would otherwise reject every file that needs it."""
    for syntax in _CODECS:
        if not is_available(syntax):
            raise ScanshardError(
                f"The installed imagecodecs cannot decode {syntax.name}. "
                "Reinstall its wheel: pip install --force-reinstall --only-binary :all: imagecodecs"
            )


def is_available(syntax: uid.UID) -> bool:
    return bool(getattr(imagecodecs, _CODECS[syntax]).available)


@cache
def decoder_for(syntax: uid.UID) -> Decoder:
    """A decoder of our own, so that other users of pydicom in this process see no change."""
    if syntax not in _CODECS and syntax not in uid.UncompressedTransferSyntaxes:
        raise RejectedInput(f"its transfer syntax, {syntax.name}, is not supported; convert it with `gdcmconv --raw`")
    decoder = Decoder(syntax)
    if syntax in _CODECS:
        decoder.add_plugin("imagecodecs", (__name__, decode_frame.__name__))
    return decoder


def decode_frame(stream: bytes, runner: DecodeRunner) -> bytearray:
    codec = _CODECS[runner.transfer_syntax]
    if codec == "DICOMRLE":
        return _decode_rle(stream, runner)
    if not (jpeg_is_closed(stream) if codec == "JPEG8" else _END_OF_IMAGE in stream):
        raise ValueError("the compressed stream is cut short")
    header = jpeg_2000_header(stream) if codec == "JPEG2K" else jpeg_header(stream)
    if header and header.height * header.width > runner.rows * runner.columns:  # checked before memory is taken
        raise ValueError(
            f"the stream holds an image of {header.width} x {header.height}, which is more than the header says"
        )

    # Where the header and the stream disagree about colour, the stream knows how it was coded.
    is_chroma = bool(header and header.is_chroma and runner.samples_per_pixel == 3)
    if codec == "JPEG8":
        pixels = _decode_jpeg(stream, runner)
        if is_chroma and runner.photometric_interpretation in ("RGB", "YBR_ICT", "YBR_RCT"):
            runner.set_option("photometric_interpretation", "YBR_FULL")
    elif codec == "JPEGLS":
        pixels = imagecodecs.jpegls_decode(stream)
    else:
        pixels = imagecodecs.jpeg2k_decode(stream)
        if is_chroma or runner.photometric_interpretation in ("YBR_ICT", "YBR_RCT"):  # the codec has made it RGB
            runner.set_option("photometric_interpretation", "RGB")

    expected = (runner.rows, runner.columns, runner.samples_per_pixel)
    if np.atleast_3d(pixels).shape != expected:
        raise ValueError(f"the stream holds an image of {pixels.shape} and the header says {expected}")
    runner.set_option("planar_configuration", 0)
    # The stream's sample size may differ from Bits Allocated (PS3.5 8.2), in either direction.
    if pixels.itemsize * 8 > runner.bits_allocated:
        runner.set_option("bits_allocated", pixels.itemsize * 8)
        runner.set_option("bits_stored", pixels.itemsize * 8)
    pixels = np.ascontiguousarray(pixels, f"<{pixels.dtype.kind}{runner.bits_allocated // 8}")
    return bytearray(pixels.data)  # pydicom corrects it in place


def _decode_jpeg(stream: bytes, runner: DecodeRunner) -> NDArray[Any]:
    # Naming one colour space on both sides stops libjpeg converting, so YBR is converted exactly once.
    space = "RGB" if runner.samples_per_pixel == 3 else None
    try:
        return imagecodecs.jpeg8_decode(stream, colorspace=space, outcolorspace=space)
    except imagecodecs.Jpeg8Error:
        if runner.transfer_syntax not in (uid.JPEGLossless, uid.JPEGLosslessSV1):
            raise
        return imagecodecs.jpegsof3_decode(stream)  # accepts the odd Huffman tables of some scanners


def _decode_rle(stream: bytes, runner: DecodeRunner) -> bytearray:
    """PS3.5 Annex G: a PackBits segment for each byte of each sample, most significant first."""
    sample_bytes, pixels = runner.bits_allocated // 8, runner.rows * runner.columns
    count, *starts = np.frombuffer(stream, "<u4", 16).tolist()
    if count != sample_bytes * runner.samples_per_pixel:
        raise ValueError(f"the RLE stream has {count} segments, which does not fit the header")
    planes = np.empty((runner.samples_per_pixel, pixels, sample_bytes), np.uint8)
    for number, (start, end) in enumerate(zip(starts, [*starts[1:count], len(stream)], strict=False)):
        segment = imagecodecs.packbits_decode(stream[start:end])
        if len(segment) < pixels:
            raise ValueError("the compressed stream is cut short")
        sample, byte = divmod(number, sample_bytes)
        planes[sample, :, -1 - byte] = np.frombuffer(segment, np.uint8, pixels)
    runner.set_option("planar_configuration", 1)
    return bytearray(planes.data)
