"""Worker processes, for work in which Python's one interpreter would be the bound.

`multiprocessing` would import the user's script again, or fork a process that has TensorFlow's threads. These start
afresh, talk over pipes, end with their parent, and name the input that killed them.
"""

import gc
import os
import pickle
import queue
import signal
import subprocess
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from importlib import import_module
from typing import Any, BinaryIO, TypeVar, cast

from scanshard.support.errors import ScanshardError, one_line
from scanshard.support.memory import fewer_collections, reuse_freed_memory
from scanshard.support.messages import is_verbose
from scanshard.support.threads import usable_cores

Result = TypeVar("Result")

_LONGEST_PATH = 2**14
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "RAYON_NUM_THREADS"), "1")


class _Worker:
    def __init__(self, modules: Sequence[str]) -> None:
        # It notes each input in a file, since a message would wake this process thousands of times a second.
        self._note = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, str(self._note.fileno()), *modules],
            pass_fds=[self._note.fileno()],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**os.environ, **_ONE_THREAD, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            start_new_session=True,  # Ctrl-C is for the parent; a worker ends when its pipe closes
        )
        self._calls, self._events = cast(BinaryIO, self._process.stdin), cast(BinaryIO, self._process.stdout)

    def call(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
        with suppress(BrokenPipeError):
            _send(self._calls, pickle.dumps((function, arguments)))
        for result, failure in _received(self._events):
            if failure:
                raise ScanshardError(failure)
            return result
        status, path = self._process.wait(), _noted(self._note.fileno())
        working_on = f"reading {path}" if path else "starting"
        ending = f"was killed by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"
        raise ScanshardError(
            f"A worker {ending} while {working_on}. Run the command again; finished work is kept. "
            "If it recurs, move that input away, or use fewer cores if memory is short (convert has --workers)."
        )

    def stop(self) -> None:
        self._process.kill()
        self._process.wait()
        for pipe in (self._calls, self._events, self._note):
            with suppress(OSError):
                pipe.close()


class Workers:
    """Up to `count` processes, which import some `modules` first. Each starts when a call finds no other free."""

    def __init__(self, modules: Sequence[str], count: int | None = None) -> None:
        self.count, self._modules = count or usable_cores(), modules
        self._failure: ScanshardError | None = None  # the first one
        self._started: list[_Worker] = []
        self._starting = threading.Lock()
        self._idle: queue.SimpleQueue[_Worker] = queue.SimpleQueue()

    def warm_up(self) -> None:
        """Starts them all, so that their imports overlap other work."""
        for _ in range(self.count):
            self._start()

    def call(self, function: Callable[..., Result], *arguments: Any) -> Result:
        """Runs `function(*arguments, announce)` in a worker. Call this from a thread for each that is to be busy.

        The function tells `announce` each input before it touches it, so that a crash can be blamed on it.
        """
        if self._idle.empty():
            self._start()
        if self._failure:
            raise self._failure
        worker = self._idle.get()
        try:
            return cast(Result, worker.call(function, arguments))
        except ScanshardError as error:
            self._failure = self._failure or error
            raise self._failure from None
        finally:
            self._idle.put(worker)

    def close(self) -> None:
        with self._starting:
            self._failure = self._failure or ScanshardError("The work was stopped.")
        for worker in self._started:
            worker.stop()

    def _start(self) -> None:
        with self._starting:
            if len(self._started) < self.count and not self._failure:
                self._started.append(_Worker(self._modules))
                self._idle.put(self._started[-1])


def _send(pipe: BinaryIO, message: Any) -> None:
    pipe.write(pickle.dumps(message, pickle.HIGHEST_PROTOCOL))
    pipe.flush()


def _received(pipe: BinaryIO) -> Iterator[Any]:
    with suppress(EOFError, pickle.UnpicklingError):  # the other side has ended, perhaps in mid-message
        while True:
            yield pickle.load(pipe)


def _noted(note: int) -> str:
    return os.pread(note, _LONGEST_PATH, 0).partition(b"\0")[0].decode(errors="replace")


def _serve(note: int, modules: Sequence[str]) -> None:
    reuse_freed_memory()
    events = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # a library's prints must not pass for events
    calls: queue.SimpleQueue[bytes] = queue.SimpleQueue()

    def listen() -> None:
        for call in _received(sys.stdin.buffer):
            calls.put(call)
        os._exit(0)  # the parent is gone, perhaps killed: stop writing before its rerun starts

    def announce(path: str) -> None:
        os.pwrite(note, path.encode(errors="backslashreplace") + b"\0", 0)

    threading.Thread(target=listen, daemon=True).start()
    with fewer_collections(), suppress(ImportError):  # a call that needs the module says so
        for module in modules:
            import_module(module)
    gc.freeze()
    while True:
        result, failure = None, ""
        try:
            function, arguments = pickle.loads(calls.get())
            announce("")
            result = function(*arguments, announce)
        except ScanshardError as error:
            failure = str(error)
        except Exception as error:
            if is_verbose():
                traceback.print_exc()
            cause = f"{type(error).__name__}: {one_line(error)}"
            failure = (
                f"Converting {_noted(note) or 'a task'} failed ({cause}). Move it away, or see more with --verbose."
            )
        try:
            _send(events, (result, failure))
        except BrokenPipeError:
            os._exit(0)


if __name__ == "__main__":
    _serve(int(sys.argv[1]), sys.argv[2:])
