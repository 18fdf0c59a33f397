"""Keeps long texts in a temporary file, so that planning does not hold a corpus in memory."""

import os
import tempfile
import weakref
from dataclasses import dataclass

from scanshard.support.errors import StorageError


class Spool:
    """A temporary file of texts. It is deleted when nothing refers to any of them."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self._size = 0
        weakref.finalize(self, self._file.close)

    def put(self, value: str | bytes) -> "Spooled":
        content = memoryview(value if isinstance(value, bytes) else value.encode(errors="surrogatepass"))
        start = self._size
        try:
            while self._size < start + len(content):
                self._size += self._file.write(content[self._size - start :])
        except OSError as error:
            raise StorageError(
                f"Cannot write in {tempfile.gettempdir()}: {error.strerror}. Free some space, or set TMPDIR."
            ) from error
        return Spooled(self, start, len(content))

    def get(self, start: int, length: int) -> bytes:
        return os.pread(self._file.fileno(), length, start)


@dataclass(frozen=True, slots=True, eq=False)
class Spooled:
    """Stands for a text among an item's details. `str` gives the text, and a worker receives it as one."""

    spool: Spool
    start: int
    length: int

    def __bytes__(self) -> bytes:
        return self.spool.get(self.start, self.length)

    def __str__(self) -> str:
        return bytes(self).decode(errors="surrogatepass")

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return str, (str(self),)

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Spooled) and bytes(self) == bytes(other))


def unspooled(value: object) -> str:
    """Turns a `Spooled` into its text. Pass this to `json.dumps` as `default`."""
    if isinstance(value, Spooled):
        return str(value)
    raise TypeError(f"Object of type {type(value).__name__} is not JSON serializable")
