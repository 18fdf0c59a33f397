"""One way to read and write paths, whether they are local or `gs://`."""

import io
import os
import posixpath
import secrets
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import BinaryIO, Self, TypeAlias, cast

import google_crc32c

from scanshard.support.errors import ScanshardError
from scanshard.support.storage import memory
from scanshard.support.storage.base import BILLING_VARIABLE, UNREADABLE, ChecksummedFile, FileInfo, Store, as_modified
from scanshard.support.storage.local import LocalStore, explained
from scanshard.support.threads import map_ahead

__all__ = ["BILLING_VARIABLE", "UNREADABLE", "ChecksummedFile", "FileInfo", "as_modified"]

AnyPath: TypeAlias = str | os.PathLike[str]
REMOTE_REQUESTS = 16  # how many requests one task keeps in flight to hide a bucket's latency
_PREFETCH_BYTES = 4 * 2**20
_CHECKSUM_BYTES = 2**20  # fits a processor's cache
_NOTED: dict[int, dict[str, int | None]] = {}


def is_remote(path: str) -> bool:
    return path.startswith("gs://")


def absolute(path: AnyPath, start: str | None = None) -> str:
    """Returns a path in its one standard spelling. A relative path begins at `start`, or else in the working folder."""
    if not isinstance(path, str | os.PathLike):
        raise ScanshardError(f"A path was expected, and this is a {type(path).__name__}. Name the folder or the file.")
    text = os.fspath(path)
    if is_remote(text):
        return text.rstrip("/")
    if text.startswith("gs:/"):
        raise ScanshardError(f"'{text}' lacks a slash. Give gs:// paths as strings, not as Path objects.")
    if "://" in text:
        raise ScanshardError(f"Cannot open {text}: use a local path or gs://BUCKET/PATH.")
    text = os.path.expanduser(text)
    if start and is_remote(start) and not os.path.isabs(text):
        return "gs://" + posixpath.normpath(posixpath.join(start.removeprefix("gs://"), text))
    return os.path.abspath(os.path.join(start or "", text))


def require_utf8(path: str) -> None:
    """Refuses a path that is not valid UTF-8, since Beam, TensorFlow and configs cannot hold one."""
    try:
        path.encode()
    except UnicodeEncodeError:
        shown = os.fsencode(path).decode(errors="backslashreplace")
        raise ScanshardError(f"The name of {shown} is not valid UTF-8. Rename the folder.") from None


def join(folder: str, *names: str) -> str:
    """Joins names to a folder. If the last name is a whole path, on disk or in a bucket, it is returned as it is."""
    return names[-1] if names and is_remote(names[-1]) else posixpath.join(folder, *names)


parent = posixpath.dirname


def requests_ahead(path: str) -> int:
    return REMOTE_REQUESTS if is_remote(path) else 1


def list_files(folder: str) -> list[FileInfo]:
    """Every file below a folder, sorted by path; none if the folder does not exist."""
    return sorted(_store(folder).list_files(folder))


def walk(folder: str) -> Iterator[FileInfo]:
    """As `list_files`, but one file at a time and in any order."""
    return _store(folder).list_files(folder)


def files_at(path: str) -> Iterable[FileInfo]:
    """The one file that a path names, or those below it."""
    return [single] if (single := stat(path)) else walk(path)


def total_bytes(path: AnyPath) -> int:
    """Returns the size of a file, or of all the files below a folder, on disk or on GCS."""
    return sum(file.size for file in files_at(absolute(path)))


def stat(path: str) -> FileInfo | None:
    return _store(path).stat(path)


def exists(path: str) -> bool:
    return stat(path) is not None


def holds_anything(path: str) -> bool:
    """Whether the path is a file, or a folder with a file in it. It does not list the whole folder."""
    return exists(path) or _store(path).holds_anything(path)


def read_bytes(path: str, start: int = 0, length: int | None = None) -> bytes:
    content = _store(path).read_bytes(path, start, length)
    if not start and length is None:
        for noted in [noted for noted in list(_NOTED.values()) if path in noted]:
            noted[path] = google_crc32c.value(content)
    return content


@contextmanager
def noting_checksums(paths: Iterable[str]) -> Iterator[dict[str, int | None]]:
    """Yields a dict that receives the checksum of each of these files when any thread reads it whole.

    This saves reading the file a second time for its checksum.
    """
    noted: dict[str, int | None] = dict.fromkeys(paths)
    _NOTED[id(noted)] = noted
    try:
        yield noted
    finally:
        del _NOTED[id(noted)]


def checksum(path: str) -> int:
    """The CRC-32C of a file of any size."""
    if is_remote(path) and isinstance(listed := stat(path), ChecksummedFile):
        return listed.crc32c
    crc32c = 0
    with open_read(path, _CHECKSUM_BYTES) as file, explained("read", path):
        while piece := file.read(_CHECKSUM_BYTES):
            crc32c = google_crc32c.extend(crc32c, piece)
    return crc32c


def prefetch(path: str) -> None:
    """Have a local disk read a file in the background, since it is wanted soon."""
    if not is_remote(path) and hasattr(os, "posix_fadvise"):
        with suppress(OSError, ValueError):  # only a hint; reading it will say what is wrong
            descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
            try:
                os.posix_fadvise(descriptor, 0, _PREFETCH_BYTES, os.POSIX_FADV_WILLNEED)
            finally:
                os.close(descriptor)


def open_read(path: str, read_ahead: int = 2**16) -> BinaryIO:
    """A seekable file that fetches only the ranges that are read. The default holds most headers in one request."""
    return _store(path).open_read(path, read_ahead)


def write_bytes(path: str, content: bytes) -> None:
    with Draft(parent(path)) as draft:
        draft.write(content)
        draft.publish(path)


def write_text(path: str, text: str) -> None:
    write_bytes(path, text.encode())


def update_bytes(path: str, content: bytes) -> None:
    """Writes a file unless it already holds just this."""
    present = stat(path)
    if not present or present.size != len(content) or read_bytes(path) != content:
        write_bytes(path, content)


def move(source: str, destination: str) -> None:
    """Renames a file within its disk or bucket, replacing any that has the new name."""
    _store(source).move(source, destination)


def delete(paths: Iterable[str]) -> None:
    doomed = list(paths)
    ahead = requests_ahead(doomed[0]) if doomed else 1
    list(map_ahead(lambda path: _store(path).delete(path), doomed, ahead))


def delete_folder(folder: str) -> None:
    delete(join(folder, file.path) for file in list_files(folder))
    if not is_remote(folder):
        for emptied, _, _ in os.walk(folder, topdown=False):
            with suppress(OSError):
                os.rmdir(emptied)


@contextmanager
def local_copy(path: str) -> Iterator[str]:
    """A local path with the file's content, for libraries that know no buckets."""
    if not is_remote(path):
        open_read(path).close()
        yield path
        return
    with tempfile.TemporaryDirectory() as folder:
        copy = os.path.join(folder, posixpath.basename(path))
        write_bytes(copy, read_bytes(path))
        yield copy


def copy_folder(source: str, destination: str) -> None:
    for file in list_files(source):
        write_bytes(join(destination, file.path), read_bytes(join(source, file.path)))


@contextmanager
def exclusive(lock_path: str, folder: str) -> Iterator[None]:
    """Keep other jobs out of a folder."""
    with _store(lock_path).lock(lock_path) as acquired:
        if not acquired:
            raise ScanshardError(f"Another job is writing to {folder}. Wait for it to end, or choose another folder.")
        yield


class Draft:
    """A file that nobody sees until it is published whole, under a name chosen at the end."""

    SUFFIX = ".draft"

    def __init__(self, folder: str, *, private: bool = False) -> None:
        self._store, self._path, self._file = _store(folder), "", cast(BinaryIO, io.BytesIO())
        self._folder = self._store.scratch_folder(folder) or tempfile.gettempdir()
        if folder.startswith(memory.ROOT):
            return
        self._path = os.path.join(self._folder, f".{secrets.token_hex(8)}{self.SUFFIX}")
        with explained("write in", self._folder):
            self._file = open(self._path, "xb")  # noqa: SIM115
            if private:
                os.chmod(self._path, 0o600)

    def write(self, content: bytes) -> None:
        with explained("write in", self._folder):
            self._file.write(content)

    def publish(self, path: str, *, replace: bool = True) -> None:
        if isinstance(self._file, io.BytesIO):
            memory.write(path, self._file.getvalue())
            return
        with explained("write", path):
            self._file.close()
        self._store.publish(self._path, path, replace)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with suppress(OSError):
            self._file.close()
        with suppress(OSError):
            if self._path:
                os.remove(self._path)


def _store(path: str) -> Store:
    return _gcs() if is_remote(path) else memory.MemoryStore() if path.startswith(memory.ROOT) else LocalStore()


@cache
def _gcs() -> Store:
    from scanshard.support.storage.gcs import GcsStore  # slow to import, and local runs must not look for credentials

    return GcsStore()


# A forked process, such as a worker of PyTorch's DataLoader, must not talk over its parent's connections.
os.register_at_fork(after_in_child=_gcs.cache_clear)
