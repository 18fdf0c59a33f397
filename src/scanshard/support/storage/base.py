"""The interface that the local disk and GCS both implement, and the records of a listing."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import BinaryIO, NamedTuple, Protocol

BILLING_VARIABLE = "SCANSHARD_BILLING_PROJECT"  # pays for reading a requester-pays bucket
UNREADABLE = -1  # the size given to a broken link or a device, so that it is still accounted for


TIME_BITS = 72
_HALF = 1 << TIME_BITS - 1  # a time may be negative


class FileInfo(NamedTuple):
    """A file, as a listing gives it."""

    path: str  # relative to the folder that was listed, with forward slashes
    size: int
    version: int  # modification time on disk, generation on GCS


def as_modified(file: FileInfo) -> FileInfo:
    """Returns the file with only its modification time as its version.

    A listing of a disk also keeps a mark of the inode in each version, in the bits above `TIME_BITS`.
    """
    return FileInfo(file.path, file.size, time_in(file.version))


def time_in(version: int) -> int:
    return (version + _HALF) % (1 << TIME_BITS) - _HALF


class ChecksummedFile(FileInfo):
    """A file whose listing also gave its checksum, as a bucket's does."""

    crc32c: int


class Store(Protocol):
    """A place that holds files: the local disk, or GCS."""

    def list_files(self, folder: str) -> Iterator[FileInfo]: ...

    def holds_anything(self, folder: str) -> bool: ...

    def stat(self, path: str) -> FileInfo | None: ...

    def read_bytes(self, path: str, start: int, length: int | None) -> bytes: ...

    def open_read(self, path: str, read_ahead: int) -> BinaryIO: ...

    def scratch_folder(self, folder: str) -> str | None:
        """Where on this machine to prepare a file that will be published under `folder`."""

    def publish(self, scratch_file: str, path: str, replace: bool) -> None:
        """Make a finished local file appear at `path`, all at once."""

    def move(self, source: str, destination: str) -> None: ...

    def delete(self, path: str) -> None: ...

    def lock(self, path: str) -> AbstractContextManager[bool]:
        """Yield whether this process got the lock."""
