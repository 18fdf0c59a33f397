"""The errors that users meet. Each message names the file, the cause and the remedy."""

import difflib
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

# TensorFlow puts the place where a node was made before the cause of its failure.
_GRAPH_TRACE = re.compile(r"Graph execution error:|Detected at node .* defined at .*|^ +File \".*\", line \d+.*", re.M)


class ScanshardError(Exception):
    """A fault that the user can act on. The command line prints it without a traceback."""

    def _render_traceback_(self) -> list[str]:
        """IPython shows this in place of the traceback."""
        return [f"{type(self).__name__}: {self}"]


class InputChanged(ScanshardError):
    """A file was replaced between planning and reading."""


class NoInput(ScanshardError):
    """A source holds nothing to read. `rejects` say why, as far as that is known."""

    def __init__(self, message: str, rejects: Sequence[Any] = ()) -> None:
        super().__init__(message)
        self.rejects = list(rejects)


class StorageError(ScanshardError):
    """A disk or bucket failed. It says nothing about the input, so it never becomes a reject."""


class MissingFileError(StorageError):
    """The path holds no file."""


class Stopped(ScanshardError):
    """The work was told to stop, and has saved its state."""


class Terminated(BaseException):
    """SIGTERM arrived. Like Ctrl-C it passes every `except Exception`, so that locks are freed and jobs cancelled."""


class RejectedInput(ScanshardError):
    """One input was meant for the dataset and cannot be used. The message is the reason."""


class SkippedInput(ScanshardError):
    """One input was never meant for the dataset. The message is the reason."""


def terminate(*_: object) -> NoReturn:
    """Handles SIGTERM by raising `Terminated`."""
    raise Terminated


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest choice, or all of them when none is near."""
    known = list(choices)
    nearest = difflib.get_close_matches(word.lower(), known, n=1)
    return f"Did you mean '{nearest[0]}'?" if nearest else f"Choose from: {', '.join(known)}."


def some_of(names: Sequence[str], limit: int = 5) -> str:
    """The first few names, and how many more there are.

    >>> some_of(["a", "b", "c"], limit=2)
    'a, b and 1 more'
    """
    shown = ", ".join(names[:limit]).encode(errors="backslashreplace").decode()
    return shown if len(names) <= limit else f"{shown} and {len(names) - limit:,} more"


def one_line(error: BaseException) -> str:
    """A library's exception as a short phrase to quote inside our own message."""
    return " ".join(_GRAPH_TRACE.sub("", str(error)).split())[:300].rstrip(".") or type(error).__name__


@contextmanager
def rejecting(what: str) -> Iterator[None]:
    """Turns a library's error on a malformed file into `RejectedInput`.

    Faults of the disk or the machine pass through.
    """
    try:
        yield
    except (ScanshardError, MemoryError, ModuleNotFoundError):
        raise
    except Exception as error:
        # Libraries wrap what the file object raises.
        for cause in (error, error.__cause__, error.__context__):
            if isinstance(cause, StorageError) or (isinstance(cause, OSError) and cause.errno):
                raise cause from None
        detail = one_line(error).rpartition("imagecodecs: ")[2]
        raise RejectedInput(f"{what} ({detail}); export or download the file again") from error
