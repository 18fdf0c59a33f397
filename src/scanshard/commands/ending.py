"""Ends a process of Scanshard's own with one message, and a status that tells a scheduler whether to restart it."""

import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from importlib.util import find_spec
from typing import NoReturn

from scanshard.support import masking
from scanshard.support.errors import ScanshardError, Stopped, Terminated, one_line, terminate
from scanshard.support.memory import own_process, reuse_freed_memory
from scanshard.support.messages import ERROR_FILE_VARIABLE, PARENT_VARIABLE, TIMEOUT_VARIABLE, duration, is_verbose, log

_SECONDS_TO_STOP = 120  # after the timeout, for saving a checkpoint or cancelling a job


@contextmanager
def reporting_errors(error_file: str = "") -> Iterator[None]:
    """Ends the process on any error with one message, and no traceback unless it was asked for.

    The message is also written to `error_file`, which may be on GCS. This is for a process that is Scanshard's own:
    it handles SIGTERM, and tunes the allocator, which cannot be undone.
    """
    reuse_freed_memory()
    own_process.set()
    if parent := os.environ.pop(PARENT_VARIABLE, ""):
        threading.Thread(target=_end_with, args=[int(parent)], daemon=True).start()
    timeout, is_late = float(os.environ.get(TIMEOUT_VARIABLE) or 0), threading.Event()
    try:
        with _stoppable(timeout, is_late):
            yield
        _note(error_file, None)
    except (Exception, Terminated) as error:
        if is_verbose():
            traceback.print_exc()
        if is_late.is_set():
            message = f"Stopped after {duration(timeout)}. Raise cloud.timeout_hours; a rerun goes on from here."
        elif isinstance(error, Stopped | Terminated):
            log.error("%s", str(error) or "Stopped by SIGTERM. Run the same command to go on.")
            _die_by_signal()
        elif isinstance(error, ScanshardError):
            message = str(error)
        elif isinstance(error, ModuleNotFoundError) and not find_spec("keras"):
            message = _lacking_in_light_install(error)
        else:
            message = f"Unexpected {type(error).__name__}: {one_line(error)}. Add --verbose to see where."
        log.error("%s", message)
        _note(error_file, masking.current().in_message(message))
        sys.exit(1)


@contextmanager
def _stoppable(timeout: float, is_late: threading.Event) -> Iterator[None]:
    """Handles SIGTERM and the timeout. A container's first process ignores any signal that it has no handler for."""

    def stop_late() -> None:
        is_late.set()
        os.kill(os.getpid(), signal.SIGTERM)

    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            stack.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, terminate))
        if timeout:
            # Python handles no signal while native code hangs, so the second timer ends the process outright.
            last_resort = threading.Timer(timeout + _SECONDS_TO_STOP, os._exit, [1])
            for timer in (threading.Timer(timeout, stop_late), last_resort):
                timer.daemon = True
                timer.start()
                stack.callback(timer.cancel)
        yield


def _end_with(parent: int) -> None:
    """A killed `run` can pass no signal on, and its step would keep the folder locked against the next one."""
    import psutil

    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(parent)
        while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.1)
    os.kill(os.getpid(), signal.SIGKILL)


def _note(error_file: str, message: str | None) -> None:
    """Writes the message to the file, if there is one. Without a message, an earlier failure's is deleted."""
    if error_file := os.environ.get(ERROR_FILE_VARIABLE) or error_file:
        from scanshard.support import storage

        with suppress(ScanshardError):
            if message is None:
                storage.delete([error_file])
            else:
                storage.write_bytes(error_file, message.encode(errors="backslashreplace"))


def _lacking_in_light_install(error: ModuleNotFoundError) -> str:
    if str(error.name).partition(".")[0] in ("tensorflow", "keras", "apache_beam", "kfp", "huggingface_hub"):
        return (
            f"This needs {error.name}, and the light install only predicts with a package and serves it. "
            "Name a folder that `scanshard package` wrote, or install all of Scanshard with: pip install ."
        )
    return f"This needs {error.name}, which the smallest install lacks. Add it with: light/install.sh {sys.prefix} all"


def _die_by_signal() -> NoReturn:
    """Vertex AI restarts a worker that a signal ended, and takes exit status 1 as final."""
    sys.stdout.flush()
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.raise_signal(signal.SIGTERM)
    os._exit(128 + signal.SIGTERM)  # the first process of a container survives that
