"""Pads gzip members so that TensorFlow reads them all, and works out where it stops among members without padding.

TensorFlow inflates a file through a buffer, which it refills whenever a step gives no output. A member's last bytes
give none: they only close the deflate stream and hold gzip's trailer. If a refill falls among them, the next step gives
nothing, and TensorFlow refills again. If the file has no more bytes by then, it drops the rest of the buffer without an
error (`ZlibInputStream::ReadNBytes`).

Those closing bytes are at most 15: eight of trailer, and seven to end a deflate block and add an empty one. So where
the lengths of the buffer and of all members are multiples of 16, no refill falls among them. That stays true however
the members are joined or reordered.
"""

import zlib
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

ALIGNMENT = 16
_BUFFER_BYTES = 2**18  # no option of `TFRecordDataset` changes it
_HEADER_BYTES, _TRAILER_BYTES = 10, 8
_HAS_COMMENT = b"\x10"  # the header's flags, which are its fourth byte


def aligned(member: bytes) -> bytes:
    """Pads a member with a blank comment in its header. It must be aligned already, or have a plain header."""
    padding = -len(member) % ALIGNMENT
    if not padding:
        return member
    comment = b" " * (padding - 1) + b"\0"
    return b"".join((member[:3], _HAS_COMMENT, member[4:_HEADER_BYTES], comment, memoryview(member)[_HEADER_BYTES:]))


def are_aligned(lengths: NDArray[np.int64]) -> bool:
    return not (lengths % ALIGNMENT).any()


def members_reached(lengths: NDArray[np.int64], read: Callable[[int, int], bytes]) -> int:
    """Counts the members of a file that stock TensorFlow reads. `read` fetches bytes by their offset and length."""
    ends = np.cumsum(lengths)
    size, refill = int(ends[-1]), _BUFFER_BYTES
    while refill < size:
        row = int(np.searchsorted(ends, refill, "right"))
        length, end = int(lengths[row]), int(ends[row])
        left = end - refill
        if left <= _TRAILER_BYTES or (left < ALIGNMENT and _ends_without_output(read(end - length, length), left)):
            if size <= refill + _BUFFER_BYTES:
                return row + 1
            refill = end  # the second refill tops the buffer up, which shifts all later ones
        refill += _BUFFER_BYTES
    return len(lengths)


def _ends_without_output(member: bytes, count: int) -> bool:
    """Whether all of a member's content comes out before its last `count` bytes go in."""
    try:
        content = zlib.decompressobj(zlib.MAX_WBITS | 16).decompress(member[:-count])
    except zlib.error:  # whoever reads the record will name the damage
        return False
    return len(content) == int.from_bytes(member[-4:], "little")
