"""Tunes the C allocator for a process that streams images, and Python's collector for one that plans."""

import ctypes
import gc
import platform
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from scanshard.support.threads import usable_cores

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _ARENA_MAX = -1, -3, -8  # from glibc's malloc.h

own_process = threading.Event()  # is set in a command or a step, where no program of the user's goes on afterwards


def reuse_freed_memory() -> None:
    """Makes glibc keep freed memory.

    By default it returns each image's buffers to the kernel, and has to fault them in again for the next image.
    """
    if platform.libc_ver()[0] == "glibc":
        set_option = ctypes.CDLL(None).mallopt
        set_option(_MMAP_THRESHOLD, 2**25)  # the most that it allows
        set_option(_TRIM_THRESHOLD, 2**27)
        set_option(_ARENA_MAX, max(usable_cores(), 2))  # with its usual eight for each core, a reader's memory triples


def return_freed_memory() -> None:
    """Keeps memory level over many epochs in a user's process, where `reuse_freed_memory` may not change a setting."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def encourage_reuse() -> None:
    """Has the effect of `reuse_freed_memory` in a user's process, without changing a setting.

    It frees one large block, and glibc then keeps all freed blocks up to that size.
    """
    bytes(2**25 - 2**16)  # never touched, so it takes no memory


@contextmanager
def fewer_collections() -> Iterator[None]:
    """Imports and planning make many lasting objects, and searching them for garbage again and again is slow."""
    before = gc.get_threshold()
    gc.set_threshold(before[0] and 100_000)
    try:
        yield
    finally:
        gc.set_threshold(*before)
