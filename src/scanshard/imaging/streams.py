"""What a JPEG, JPEG-LS or JPEG 2000 stream says about itself, read without decoding it."""

import struct
from dataclasses import dataclass

_FRAME_MARKERS = {*range(0xC0, 0xD0), 0xF7} - {0xC4, 0xC8, 0xCC}  # F7 is JPEG-LS's
_CODESTREAM, _CODING_STYLE = b"\xff\x4f\xff\x51", b"\xff\x52"
_SYCC_BOX = b"colr\x01\x00\x00\x00\x00\x00\x12"
_END_OF_IMAGE, _START_OF_SCAN = b"\xff\xd9", b"\xff\xda"


@dataclass(frozen=True)
class StreamHeader:
    """The size of a compressed image, and whether its own coding shows that it holds brightness and chroma."""

    height: int
    width: int
    is_chroma: bool


def jpeg_header(stream: bytes) -> StreamHeader | None:
    """ITU T.81 annex B. Only chroma is ever subsampled."""
    position = 2
    while position + 10 < len(stream) and stream[position] == 0xFF:
        marker = stream[position + 1]
        if marker in _FRAME_MARKERS:
            height, width, components = struct.unpack_from(">HHB", stream, position + 5)
            return StreamHeader(height, width, len(set(stream[position + 11 : position + 10 + 3 * components : 3])) > 1)
        position += 1 if marker == 0xFF else 2 + int.from_bytes(stream[position + 2 : position + 4])
    return None


def jpeg_2000_header(stream: bytes) -> StreamHeader | None:
    """ITU T.800 annex A. The decoder turns chroma into RGB by itself wherever this says that there is any."""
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
