"""Tunes the C allocator for a process that streams images."""

import ctypes
import platform

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h


def reuse_freed_memory() -> None:
    """By default glibc hands each image's buffers back to the kernel, and faults them in again for the next."""
    if platform.libc_ver()[0] == "glibc":
        set_option = ctypes.CDLL(None).mallopt
        set_option(_MMAP_THRESHOLD, 2**25)  # the most that it allows
        set_option(_TRIM_THRESHOLD, 2**27)


def encourage_reuse() -> None:
    """Has the same effect in a user's process, and changes no setting: glibc reuses blocks up to the largest freed."""
    bytes(2**25 - 2**16)  # never touched, so it takes no memory
