"""Files on this machine."""

import errno
import fcntl
import os
import stat
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO

from scanshard.support.errors import MissingFileError, StorageError
from scanshard.support.storage.base import TIME_BITS, UNREADABLE, FileInfo

_REMEDIES = {
    errno.ENOSPC: "Free some space",
    errno.EDQUOT: "Free some space",
    errno.EFBIG: "Raise the limit on file size",
    errno.EACCES: "Fix its permissions",
    errno.EPERM: "Fix its permissions",
    errno.EROFS: "Choose a folder that can be written",
    errno.EEXIST: "Choose a path that is a folder",
    errno.ENOTDIR: "Choose a path that is a folder",
    errno.EISDIR: "Name a file",
    errno.ENAMETOOLONG: "Choose a shorter path",
}


@contextmanager
def explained(action: str, path: str) -> Iterator[None]:
    """Turn the operating system's error into a message with a remedy."""
    try:
        yield
    except OSError as error:
        if action == "read" and error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP):
            raise MissingFileError(f"{path} does not exist. Check the path.") from error
        remedy = _REMEDIES.get(error.errno or 0, "Check the disk")
        raise StorageError(
            f"Cannot {action} {path}: {error.strerror or error}. {remedy}, then run the command again."
        ) from error


class LocalStore:
    """The `Store` for paths on this machine."""

    def list_files(self, folder: str) -> Iterator[FileInfo]:
        return _walk(folder, "", ()) if os.path.isdir(folder) else iter(())

    def holds_anything(self, folder: str) -> bool:
        return os.path.isdir(folder) and any(_walk(folder, "", ()))

    def stat(self, path: str) -> FileInfo | None:
        with suppress(MissingFileError), explained("read", path):
            status = os.stat(path)
            if not stat.S_ISDIR(status.st_mode):
                return FileInfo(os.path.basename(path), status.st_size, _version(status))
        return None

    def read_bytes(self, path: str, start: int, length: int | None) -> bytes:
        with explained("read", path):
            if not start and length is None:
                with open(path, "rb", 0) as whole:
                    return whole.readall()
            with open(path, "rb") as file:
                file.seek(start)
                return file.read(length)

    def open_read(self, path: str, read_ahead: int) -> BinaryIO:
        with explained("read", path):
            return open(path, "rb")

    def scratch_folder(self, folder: str) -> str:
        with explained("create", folder):
            os.makedirs(folder, exist_ok=True)
        return folder

    def publish(self, scratch_file: str, path: str, replace: bool) -> None:
        with explained("write", path):
            if replace or not os.path.exists(path):
                os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
                os.replace(scratch_file, path)

    def move(self, source: str, destination: str) -> None:
        self.publish(source, destination, replace=True)

    def delete(self, path: str) -> None:
        with explained("delete", path), suppress(FileNotFoundError):
            os.remove(path)

    @contextmanager
    def lock(self, path: str) -> Iterator[bool]:
        self.scratch_folder(os.path.dirname(path))
        with explained("create", path):
            descriptor = os.open(path, os.O_CREAT | os.O_RDWR, 0o666)
        try:
            yield _take_lock(descriptor)
        finally:
            os.close(descriptor)


def _version(status: os.stat_result) -> int:
    """Returns the file's modification time, with a mark of its inode in the higher bits.

    Slices often share their size and their time, so only the mark shows that one file has replaced another.
    """
    mark = zlib.crc32(b"%d %d" % (status.st_ino, status.st_ctime_ns))
    return status.st_mtime_ns + (mark << TIME_BITS)


def _take_lock(descriptor: int) -> bool:
    try:
        # The kernel drops it when the process dies, so a killed job never blocks its rerun.
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:
        pass  # some cluster file systems have no locks; refusing to run there would be worse
    return True


def _place_in_order(entry: os.DirEntry[str]) -> str:
    """A sort key with which the whole walk comes out in the order of its paths."""
    try:
        return entry.name + "/" if entry.is_dir() else entry.name
    except OSError:
        return entry.name


def _walk(folder: str, prefix: str, ancestors: tuple[tuple[int, int], ...]) -> Iterator[FileInfo]:
    with explained("list", folder):
        status = os.stat(folder)
        entries = sorted(os.scandir(folder), key=_place_in_order)
    identity = (status.st_dev, status.st_ino)
    if identity in ancestors:  # a link back up the tree
        return
    for entry in entries:
        path = prefix + entry.name
        try:
            status = entry.stat()
        except OSError:
            yield FileInfo(path, UNREADABLE, 0)
            continue
        if stat.S_ISDIR(status.st_mode):
            yield from _walk(entry.path, path + "/", (*ancestors, identity))
        else:
            yield FileInfo(path, status.st_size if stat.S_ISREG(status.st_mode) else UNREADABLE, _version(status))
