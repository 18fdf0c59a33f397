"""Compresses a record to the same bytes in every thread and every process.

ISA-L alone does not. On x86-64, its levels 1 and 2 file the input's third byte in their hash table under a hash of the
compressor's own address, which lies on the stack (`write_first_byte`, as of ISA-L 2.32). That does no harm unless the
slot is one that the input's first three bytes belong in. Then other matches are found, and the output is valid but
different. So the slot is worked out beforehand, and a record that it would disturb is compressed on another stack.
"""

import ctypes
import platform
import struct
from concurrent.futures import ThreadPoolExecutor

import google_crc32c
from isal import igzip_lib

_IS_GLIBC_ON_X86 = platform.machine() == "x86_64" and platform.libc_ver()[0] == "glibc"
_GET_CONTEXT = ctypes.PyDLL(None).getcontext if _IS_GLIBC_ON_X86 else None
_CONTEXT_BYTES, _STACK_POINTER_AT = 1024, 160  # room for a `ucontext_t`, and the offset of RSP in it
_STATE_DEPTHS = 72 * 2**10, 96 * 2**10  # the compressor's state begins between these depths below its caller
_SMALLEST_TABLE_BITS = 13


def gzip_member(content: bytes, level: int) -> bytes:
    if _stack_would_change(content):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(gzip_member, content, level).result()
    return igzip_lib.compress(content, level, flag=igzip_lib.COMP_GZIP)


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
