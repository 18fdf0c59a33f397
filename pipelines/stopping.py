"""Passes SIGTERM on to the steps of a local run, so that training saves a checkpoint before it ends."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil

_STEP_MODULE = "kfp.dsl.executor_main"
_PAUSE_SECONDS = 0.1


@contextmanager
def stopping_steps() -> Iterator[threading.Event]:
    """Yields an event that SIGTERM sets. From then on each step is sent it too, even one that starts later."""
    stopped, finished = threading.Event(), threading.Event()
    if threading.current_thread() is not threading.main_thread():  # no other thread may handle a signal
        yield stopped
        return

    def pass_on() -> None:
        told: set[psutil.Process] = set()
        while not finished.wait(_PAUSE_SECONDS):
            if not stopped.is_set():
                continue
            for process in psutil.Process().children(recursive=True):
                with suppress(psutil.Error):
                    if process not in told and _STEP_MODULE in process.cmdline():  # not the shell around it
                        process.terminate()
                        told.add(process)

    previous = signal.signal(signal.SIGTERM, lambda *_: stopped.set())
    threading.Thread(target=pass_on, daemon=True).start()
    try:
        yield stopped
    finally:
        finished.set()
        signal.signal(signal.SIGTERM, previous)
