"""Tells a malformed file from a failing machine."""

from collections.abc import Iterator
from contextlib import contextmanager

from scanshard.support.errors import RejectedInput, ScanshardError, StorageError, one_line


@contextmanager
def rejecting(what: str) -> Iterator[None]:
    """Turns a library's error on a malformed file into `RejectedInput`.

    Faults of the disk or the machine pass through.
    """
    try:
        yield
    except (ScanshardError, MemoryError):
        raise
    except Exception as error:
        # Libraries wrap what the file object raises.
        for cause in (error, error.__cause__, error.__context__):
            if isinstance(cause, StorageError) or (isinstance(cause, OSError) and cause.errno):
                raise cause from None
        detail = one_line(error).rpartition("imagecodecs: ")[2]
        raise RejectedInput(f"{what} ({detail}); export or download the file again") from error
