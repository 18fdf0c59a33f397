"""Folders that exist only in this process, for files that must never reach a disk."""

import io
import posixpath
import secrets
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import BinaryIO

from scanshard.support.errors import MissingFileError
from scanshard.support.storage.base import FileInfo

ROOT = "/dev/null/"  # no real file can lie below it

_folders: dict[str, dict[str, bytes]] = {}  # the files of each, by their whole paths


@contextmanager
def memory_folder() -> Iterator[str]:
    """Yields the path of an empty folder, which is gone afterwards.

    >>> from scanshard.support import storage
    >>> with memory_folder() as folder:
    ...     storage.write_text(f"{folder}/a/b.txt", "text")
    ...     storage.list_files(folder), storage.read_bytes(f"{folder}/a/b.txt", 1, 2)
    ([FileInfo(path='a/b.txt', size=4, version=0)], b'ex')
    """
    _folders[name := secrets.token_hex(12)] = {}
    try:
        yield ROOT + name
    finally:
        del _folders[name]


def write(path: str, content: bytes) -> None:
    _files(path)[path] = content


def _files(path: str) -> dict[str, bytes]:
    return _folders.get(path.removeprefix(ROOT).partition("/")[0], {})


class MemoryStore:
    """The `Store` of those folders."""

    def list_files(self, folder: str) -> Iterator[FileInfo]:
        below = ((path, own) for path, own in list(_files(folder).items()) if path.startswith(f"{folder}/"))
        return (FileInfo(path[len(folder) + 1 :], len(own), 0) for path, own in below)

    def holds_anything(self, folder: str) -> bool:
        return any(self.list_files(folder))

    def stat(self, path: str) -> FileInfo | None:
        content = _files(path).get(path)
        return None if content is None else FileInfo(posixpath.basename(path), len(content), 0)

    def read_bytes(self, path: str, start: int, length: int | None) -> bytes:
        if (content := _files(path).get(path)) is None:
            raise MissingFileError(f"{path} does not exist. Check the path.")
        return content[start : None if length is None else start + length]

    def open_read(self, path: str, read_ahead: int) -> BinaryIO:
        return io.BytesIO(self.read_bytes(path, 0, None))

    def scratch_folder(self, folder: str) -> str | None:
        return folder

    def publish(self, scratch_file: str, path: str, replace: bool) -> None:
        raise NotImplementedError  # a draft for these folders is no file

    def move(self, source: str, destination: str) -> None:
        write(destination, _files(source).pop(source))

    def delete(self, path: str) -> None:
        _files(path).pop(path, None)

    def lock(self, path: str) -> AbstractContextManager[bool]:
        return nullcontext(True)
