"""TFRecord framing, and the gzip member that wraps each record."""

import ctypes
import platform
import struct
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import BinaryIO, cast

import google_crc32c
from isal import igzip, igzip_lib

from scanshard.support import limits
from scanshard.support.errors import RejectedInput

RAW_LEVEL = 2  # isal's fastest level that stays within a few percent of zlib's default on CT
ENCODED_LEVEL = 1  # packed pixels and JPEGs hold few repeats, so searching harder for them gains nothing
HEADER_BYTES = 12  # before each payload: its length, and a checksum of that
FRAME_BYTES = 16  # the header, and the payload's checksum
_WHOLE_WINDOW, _RUNS_ONLY = 15, 1  # bits of the distance to a repeat; looking only for runs takes 60% of the time
_LARGE_RECORD, _SAMPLE_BYTES, _NOISE_SHARE = 2**17, 2**13, 0.8
_MOST_INFLATION = 1032  # that deflate can reach
_IS_GLIBC_ON_X86 = platform.machine() == "x86_64" and platform.libc_ver()[0] == "glibc"
_GET_CONTEXT = ctypes.PyDLL(None).getcontext if _IS_GLIBC_ON_X86 else None
_CONTEXT_BYTES, _STACK_POINTER_AT = 1024, 160  # room for a `ucontext_t`, and the offset of RSP in it
_STATE_DEPTHS = 72 * 2**10, 96 * 2**10  # the compressor's state begins between these depths below its caller
_SMALLEST_TABLE_BITS = 13


class DamagedRecords(ValueError):
    """The bytes are not whole, intact TFRecords. The message says how."""


class NoRecords(DamagedRecords):
    """The bytes do not even begin as TFRecords do, so they may be an intact file of another format."""


def _checksum(content: bytes) -> bytes:
    crc = google_crc32c.value(content)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def pack_record(payload: bytes, level: int = RAW_LEVEL) -> bytes:
    """One record as a gzip member of its own. A shard is such members end to end, once they are `aligned`."""
    length = struct.pack("<Q", len(payload))
    framed = b"".join((length, _checksum(length), payload, _checksum(payload)))
    if len(framed) >= _LARGE_RECORD and (level == ENCODED_LEVEL or _is_noise(framed)):
        return gzip_member(framed, ENCODED_LEVEL, _RUNS_ONLY)
    return gzip_member(framed, level)


def _is_noise(content: bytes) -> bool:
    """Whether a sample has hardly any repeats, as in stained tissue. It leaves out the end, where a mask may be."""
    starts = (len(content) * eighths // 8 for eighths in (1, 2, 4, 5))
    sample = b"".join(content[start : start + _SAMPLE_BYTES // 4] for start in starts)
    return len(gzip_member(sample, ENCODED_LEVEL)) > _NOISE_SHARE * _SAMPLE_BYTES


def unpack_record(member: bytes) -> bytes:
    """The payload of a member that holds one record. Gzip's own checksum covers all of it."""
    size = int.from_bytes(member[-4:], "little")
    if not FRAME_BYTES <= size <= min(limits.MAX_RECORD_BYTES + FRAME_BYTES, _MOST_INFLATION * len(member)):
        raise DamagedRecords("its compression is broken or cut short")
    inflater = igzip_lib.IgzipDecompressor(igzip_lib.DECOMP_GZIP)
    try:
        framed = inflater.decompress(member, size + 1)
    except igzip_lib.IsalError as error:
        raise DamagedRecords("its compression is broken") from error
    if not inflater.eof or inflater.unused_data:
        raise DamagedRecords("it is not one whole gzip member")
    if not is_record_header(framed) or struct.unpack_from("<Q", framed)[0] != len(framed) - FRAME_BYTES:
        raise DamagedRecords("it is not one whole record")
    return framed[HEADER_BYTES:-4]


def member_checksum(member: bytes) -> int:
    """The CRC-32 and the length of a member's content, from gzip's trailer. Any compressor gives the same."""
    return int.from_bytes(member[-8:], "little", signed=True)


def is_record_header(head: bytes) -> bool:
    return len(head) >= HEADER_BYTES and _checksum(head[:8]) == head[8:HEADER_BYTES]


def read_records(file: BinaryIO) -> Iterator[bytes]:
    """The checked payloads of a seekable TFRecord file, plain or GZIP."""
    head = file.read(HEADER_BYTES)
    file.seek(0)
    # A plain file whose first record is 35,615 bytes long also starts with gzip's magic.
    if head.startswith(b"\x1f\x8b") and not is_record_header(head):
        file = cast(BinaryIO, igzip.IGzipFile(fileobj=file))
    number = 0
    try:
        while header := file.read(HEADER_BYTES):
            number += 1
            if not is_record_header(header):
                raise (NoRecords if number == 1 else DamagedRecords)(f"record {number} has a broken header")
            (length,) = struct.unpack("<Q", header[:8])
            if length > limits.MAX_RECORD_BYTES:
                raise RejectedInput(
                    f"record {number} is over the limit of {limits.MAX_RECORD_BYTES:,} bytes; write smaller records"
                )
            payload, checksum = file.read(length), file.read(4)
            if len(checksum) < 4:
                raise DamagedRecords(f"it is cut short inside record {number}")
            if checksum != _checksum(payload):
                raise DamagedRecords(f"record {number} fails its checksum")
            yield payload
    except (EOFError, igzip.BadGzipFile, zlib.error, igzip_lib.IsalError) as error:
        raise DamagedRecords(f"its compression is broken or cut short near record {max(number, 1)}") from error


def gzip_member(content: bytes, level: int, window: int = _WHOLE_WINDOW) -> bytes:
    """Compresses a record to the same bytes in every thread and every process.

    ISA-L alone does not. On x86-64, its levels 1 and 2 file the input's third byte in their hash table under a hash of
    the compressor's own address, which lies on the stack (`write_first_byte`, as of ISA-L 2.32). That does no harm
    unless the slot is one that the input's first three bytes belong in. Then other matches are found, and the output is
    valid but different. So the slot is worked out beforehand, and a record that it would disturb is compressed on
    another stack.
    """
    if _stack_would_change(content):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(gzip_member, content, level, window).result()
    return igzip_lib.compress(content, level, flag=igzip_lib.COMP_GZIP, hist_bits=window)


def _stack_would_change(content: bytes) -> bool:
    """Whether this thread's stack lies where it could change the output. The answer is no where it cannot be known."""
    if _GET_CONTEXT is None or len(content) < 16:  # ISA-L takes another path for so few bytes
        return False
    context = ctypes.create_string_buffer(_CONTEXT_BYTES)
    _GET_CONTEXT(context)
    (stack,) = struct.unpack_from("<Q", context, _STACK_POINTER_AT)
    # The hash is a CRC-32C of four bytes. A short input has a smaller table, so fewer of its bits count.
    mask = (1 << min(len(content).bit_length(), _SMALLEST_TABLE_BITS)) - 1
    first_slots = [google_crc32c.value(content[start : start + 4]) & mask for start in range(3)]
    hashed = (struct.pack("<Q", stack - depth)[2:6] for depth in _STATE_DEPTHS)
    return any(google_crc32c.value(each) & mask in first_slots for each in hashed)
