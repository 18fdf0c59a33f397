"""Reads a DICOM image's stored values frame by frame, including the layouts that pydicom misreads (PS3.5 section 8)."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydicom import uid
from pydicom.dataset import Dataset
from pydicom.pixels.utils import as_pixel_options

from scanshard.formats.dicom_codecs import decoder_for
from scanshard.formats.dicom_header import frame_count, has, numbers, text
from scanshard.support.errors import RejectedInput

Decoded = Iterator[tuple[NDArray[Any], dict[str, Any]]]  # each frame, and pydicom's description of it

_PLAIN_SYNTAXES = (uid.ImplicitVRLittleEndian, uid.ExplicitVRLittleEndian)
_PLAIN_KEYWORDS = (
    "Rows",
    "Columns",
    "SamplesPerPixel",
    "BitsAllocated",
    "BitsStored",
    "HighBit",
    "PixelRepresentation",
)
_GREY = ("MONOCHROME1", "MONOCHROME2")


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
    found = [numbers(dataset, keyword) for keyword in _PLAIN_KEYWORDS]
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
    return min(
        whole, swapped, key=lambda words: np.abs(np.diff(words).view(np.int32), dtype=np.float32).sum()
    ).tobytes()
