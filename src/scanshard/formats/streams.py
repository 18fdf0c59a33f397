"""What a JPEG, JPEG-LS or JPEG 2000 stream says about itself, read or removed without decoding it."""

import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass

_FRAME_MARKERS = {*range(0xC0, 0xD0), 0xF7} - {0xC4, 0xC8, 0xCC}  # F7 is JPEG-LS's
_CODESTREAM, _CODING_STYLE = b"\xff\x4f\xff\x51", b"\xff\x52"
_SYCC_BOX = b"colr\x01\x00\x00\x00\x00\x00\x12"
_HUFFMAN_SEQUENTIAL, _LOSSLESS = (0xC0, 0xC1), (0xC3, 0xC7, 0xCB, 0xCF, 0xF7)
_ADOBE, _SCAN = 0xEE, 0xDA
_READ_AHEAD = 16  # bytes that libjpeg may want past the last that it needs
_END_OF_IMAGE, _START_OF_SCAN = b"\xff\xd9", b"\xff\xda"
_MARKER = re.compile(rb"\xff[^\x00\x01\xd0-\xd8\xff]")  # one that has a length, or ends the image
_JFIF, _COMMENT, _JFIF_FIELDS = 0xE0, 0xFE, 12  # bytes, before its thumbnail


@dataclass(frozen=True)
class StreamHeader:
    """The size of a compressed image, and whether its own coding shows that it holds brightness and chroma."""

    height: int
    width: int
    is_chroma: bool
    bits: int = 0  # this and the next are given for JPEG only
    is_lossless: bool = False


def _segments(stream: bytes) -> Iterator[tuple[int, int]]:
    """Each marker of a JPEG's header, and where it is (ITU T.81 annex B)."""
    position = 2
    while 0 <= (position := stream.find(b"\xff", position)) < len(stream) - 10:
        marker = stream[position + 1]
        yield marker, position
        if marker == _SCAN:
            return
        position += 1 if marker in (0, 0xFF) else 2 + int.from_bytes(stream[position + 2 : position + 4])


def jpeg_header(stream: bytes) -> StreamHeader | None:
    """Reads a JPEG's header. It holds chroma if a component is subsampled, or if Adobe's marker says so."""
    is_chroma = False
    for marker, position in _segments(stream):
        if marker == _ADOBE and stream.startswith(b"Adobe", position + 4):
            is_chroma = stream[position + 15 : position + 16] == b"\x01"
        elif marker in _FRAME_MARKERS:
            bits, height, width, components = struct.unpack_from(">BHHB", stream, position + 4)
            is_chroma |= len(set(stream[position + 11 : position + 10 + 3 * components : 3])) > 1
            return StreamHeader(height, width, is_chroma, bits, marker in _LOSSLESS)
    return None


def jpeg_without_filler(stream: bytes) -> bytes | None:
    """A JPEG of one scan, without the end marker or zeros that let a decoder invent the rest. None for other JPEGs."""
    places = dict(_segments(stream))
    if _SCAN not in places or not places.keys() & _HUFFMAN_SEQUENTIAL:
        return None
    scan = stream[places[_SCAN] + 2 :].partition(_END_OF_IMAGE)[0]
    if _START_OF_SCAN in scan:
        return None
    kept = scan.rstrip(b"\0")
    # A flat area can be coded as zeros, but an end marker follows those.
    is_closed = stream.startswith(_END_OF_IMAGE, places[_SCAN] + 2 + len(scan))
    return stream[: places[_SCAN] + 2] + (scan if is_closed else kept) + bytes(_READ_AHEAD)


def jpeg_without_notes(stream: bytes) -> bytes:
    """Drops all that decoding does not need: EXIF, XMP, comments, profiles, thumbnails and whatever follows the end."""
    kept, position = [stream[:2]], 2
    while found := _MARKER.search(stream, position):
        start, marker = found.start(), found[0][1]
        kept.append(stream[position:start])  # a scan's data
        if found[0] == _END_OF_IMAGE:
            break
        position = start + 2 + int.from_bytes(stream[start + 2 : start + 4])
        segment = stream[start:position]
        if marker == _JFIF and segment.startswith(b"JFIF\0", 4):
            kept.append(b"\xff\xe0\x00\x10" + segment[4 : 4 + _JFIF_FIELDS].ljust(_JFIF_FIELDS + 2, b"\0"))
        elif not (_JFIF <= marker < 0xF0 or marker == _COMMENT) or (marker == _ADOBE and segment[4:9] == b"Adobe"):
            kept.append(segment)
    return b"".join([*kept, _END_OF_IMAGE])


def jpeg_2000_header(stream: bytes) -> StreamHeader | None:
    """Reads a JPEG 2000 header (ITU T.800 annex A). If it holds chroma, the decoder converts that to RGB by itself."""
    start = stream.find(_CODESTREAM)
    if start < 0 or len(stream) < start + 45:
        return None
    length, _, right, bottom, left, top = struct.unpack_from(">HHIIII", stream, start + 4)
    is_subsampled = len(set(stream[start + 43 : start + 4 + length : 3])) > 1
    style = stream.find(_CODING_STYLE, start + 4 + length)
    is_transformed = style > 0 and stream[style + 8 : style + 9] == b"\x01"
    return StreamHeader(bottom - top, right - left, is_subsampled or is_transformed or _SYCC_BOX in stream[:start])


def jpeg_is_closed(stream: bytes) -> bool:
    """Whether its last scan has an end marker. Without one, libjpeg fills what is missing with grey."""
    return stream.rfind(_END_OF_IMAGE) > stream.rfind(_START_OF_SCAN)
