"""Decodes DICOM's stored values frame by frame, including the layouts that pydicom misreads (PS3.5 section 8).

The module is also a pydicom decoding plugin backed by imagecodecs, which is several times faster than pydicom's own
choices. pydicom keeps the jobs that it does well: splitting frames, masking unused bits, signs and YBR to RGB.
"""

from collections.abc import Iterator
from functools import cache
from typing import Any

import imagecodecs
import numpy as np
from numpy.typing import NDArray
from pydicom import uid
from pydicom.dataset import Dataset
from pydicom.pixels.decoders.base import Decoder, DecodeRunner
from pydicom.pixels.utils import as_pixel_options

from scanshard.formats.dicom_header import frame_count, has, numbers, text
from scanshard.formats.streams import jpeg_2000_header, jpeg_header, jpeg_is_closed
from scanshard.support.errors import RejectedInput, ScanshardError

Decoded = Iterator[tuple[NDArray[Any], dict[str, Any]]]  # each frame, and pydicom's description of it

_PLAIN_SYNTAXES = (uid.ImplicitVRLittleEndian, uid.ExplicitVRLittleEndian)
_SHAPE_KEYWORDS = ("Rows", "Columns", "SamplesPerPixel")
_DEPTH_KEYWORDS = ("BitsAllocated", "BitsStored", "HighBit", "PixelRepresentation")
_GREY = ("MONOCHROME1", "MONOCHROME2")
_CODECS = {
    **dict.fromkeys((uid.JPEGBaseline8Bit, uid.JPEGExtended12Bit, uid.JPEGLossless, uid.JPEGLosslessSV1), "JPEG8"),
    **dict.fromkeys(uid.JPEGLSTransferSyntaxes, "JPEGLS"),
    **dict.fromkeys((uid.JPEG2000Lossless, uid.JPEG2000), "JPEG2K"),
    **dict.fromkeys((uid.HTJ2KLossless, uid.HTJ2KLosslessRPCL, uid.HTJ2K), "JPEG2K"),
    uid.RLELossless: "DICOMRLE",
}
_END_OF_IMAGE = b"\xff\xd9"


def stored_frames(dataset: Dataset, syntax: uid.UID) -> Decoded:
    if (plain := _plain_slice(dataset, syntax)) is not None:
        yield plain, {"photometric_interpretation": text(dataset, "PhotometricInterpretation")}
        return
    options = as_pixel_options(dataset)
    bits, top = options.get("bits_stored") or 0, int(max(numbers(dataset, "HighBit"), default=0)) + 1
    may_be_raised = 0 < bits < top <= options["bits_allocated"] and options["samples_per_pixel"] == 1
    for stored, properties in _decoded(dataset, syntax, options | ({"bits_stored": top} if may_be_raised else {})):
        stored = stored.astype(stored.dtype.newbyteorder("="), copy=False)
        yield _lowered(stored, bits, top - bits) if may_be_raised else stored, properties


def _plain_slice(dataset: Dataset, syntax: uid.UID) -> NDArray[Any] | None:
    """Reads the commonest form of image, one uncompressed grey frame of 16 bits.

    Returns None for any other. pydicom gives the same values, but far more slowly.
    """
    if syntax not in _PLAIN_SYNTAXES or not has(dataset, "PixelData") or frame_count(dataset) != 1:
        return None
    found = [numbers(dataset, keyword) for keyword in (*_SHAPE_KEYWORDS, *_DEPTH_KEYWORDS)]
    if any(len(each) != 1 for each in found) or text(dataset, "PhotometricInterpretation") not in _GREY:
        return None
    rows, columns, samples, allocated, bits, high_bit, is_signed = (int(each[0]) for each in found)
    content = dataset.PixelData or b""
    is_plain = (samples, allocated, high_bit, len(content)) == (1, 16, bits - 1, 2 * rows * columns)
    if not (is_plain and 0 < bits <= 16 and is_signed in (0, 1)):
        return None
    stored = np.frombuffer(content, "<i2" if is_signed else "<u2").reshape(rows, columns)
    if bits < 16:  # the spare bits may hold anything
        stored = stored << 16 - bits
        stored >>= 16 - bits
    return stored


def _lowered(stored: NDArray[Any], bits: int, shift: int) -> NDArray[Any]:
    """Shifts down values that High Bit puts at the top of their word.

    High Bit is often misstated, so values that already fit in the low bits, and use the lowest, are not shifted.
    """
    fits = -(2 ** (bits - 1)) <= int(stored.min()) and int(stored.max()) < 2**bits
    if not fits or not (stored & (2**shift - 1)).any():
        return stored >> shift
    spare = stored.itemsize * 8 - bits
    return (stored << spare) >> spare


def _decoded(dataset: Dataset, syntax: uid.UID, options: dict[str, Any]) -> Decoded:
    decoder, colours = decoder_for(syntax), str(options.get("photometric_interpretation"))
    is_deep_ybr = colours.startswith("YBR_FULL") and options["bits_allocated"] > 8
    if not syntax.is_encapsulated and (is_deep_ybr or colours.startswith("YBR_PARTIAL")):
        raise RejectedInput(
            f"its colour model, {colours} in {options['bits_allocated']} bits, is not supported; convert it to RGB"
        )
    if syntax.is_encapsulated or "PixelData" not in dataset:
        yield from decoder.iter_array(dataset, **options)
        return
    count, pixels = options["number_of_frames"], options["rows"] * options["columns"]
    if options["bits_allocated"] == 1 and pixels % 8:  # frames then start within a byte
        unpacked = np.unpackbits(np.frombuffer(dataset.PixelData, np.uint8), bitorder="little")[: count * pixels]
        options = options | {"bits_allocated": 8}
        yield from decoder.iter_array(unpacked.tobytes(), **options, pixel_keyword="PixelData")
    elif options["bits_allocated"] == 32 and not syntax.is_little_endian:
        yield from decoder.iter_array(_in_word_order(dataset.PixelData), **options, pixel_keyword="PixelData")
    elif colours != "YBR_FULL_422":
        yield from decoder.iter_array(dataset, **options)
    elif len(dataset.PixelData) >= 3 * count * pixels:  # decompressed by a program that left the header as it was
        options = options | {"photometric_interpretation": "YBR_FULL"}
        yield from decoder.iter_array(dataset, **options)
    else:
        for number in range(count):  # pydicom forgets after one frame that chroma is subsampled
            yield from decoder.iter_array(dataset, indices=[number], **options)


def _in_word_order(content: bytes) -> bytes:
    """Puts big-endian values of 32 bits in order.

    DCMTK writes the low half first and other programs write it last, so the order that gives the smoother image is
    chosen.
    """
    whole = np.frombuffer(content, ">u4")
    swapped = (whole << 16 | whole >> 16).astype(">u4")
    roughness = [np.abs(np.diff(words).view(np.int32), dtype=np.float32).sum() for words in (whole, swapped)]
    return (swapped if roughness[1] < roughness[0] else whole).tobytes()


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
