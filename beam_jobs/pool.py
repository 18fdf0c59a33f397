"""Local worker processes for Beam's in-process runner.

Beam's own worker processes each import Beam, listen on every interface, and can hang the job when one dies.
These start in a fraction of the time, talk over pipes, and name the input that killed them.
"""

import json
import os
import secrets
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

from scanshard.support.errors import ScanshardError

_POOLS: dict[str, "WorkerPool"] = {}  # Beam pickles its functions, so they find their pool by name
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "RAYON_NUM_THREADS"), "1")


def run_in_pool(task_file: str, pool: str) -> dict[str, int]:
    return _POOLS[pool].run(task_file)


class _Worker:
    def __init__(self) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "scanshard.beam_jobs.worker"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env={**os.environ, **_ONE_THREAD, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            start_new_session=True,  # Ctrl-C is for the parent; a worker ends when its pipe closes
        )

    def run(self, task_file: str) -> dict[str, int]:
        assert self._process.stdin
        assert self._process.stdout
        with suppress(BrokenPipeError):
            print(json.dumps(task_file), file=self._process.stdin, flush=True)
        working_on = "starting"
        for line in self._process.stdout:
            event, detail = json.loads(line)
            if event == "done":
                return dict(detail)
            if event == "failed":
                raise ScanshardError(detail)
            working_on = f"reading {detail}"
        status = self._process.wait()
        ending = f"was killed by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"
        raise ScanshardError(
            f"A worker {ending} while {working_on}. Run the command again; finished shards are kept. "
            "If it recurs, move that input away, or lower --workers if memory is short."
        )

    def stop(self) -> None:
        self._process.kill()
        self._process.wait()
        for pipe in (self._process.stdin, self._process.stdout):
            with suppress(OSError):
                assert pipe
                pipe.close()


class WorkerPool:
    def __init__(self, size: int) -> None:
        self.size, self.name = size, secrets.token_hex(8)
        self.failure: ScanshardError | None = None  # the first one
        self._workers: list[_Worker] = []
        self._idle: list[_Worker] = []
        self._rank: dict[str, int] = {}
        self._waiting: set[int] = set()
        self._changed = threading.Condition()
        _POOLS[self.name] = self

    def start(self, tasks: int) -> None:
        with self._changed:
            while len(self._workers) < min(self.size, tasks):
                self._workers.append(_Worker())
                self._idle.append(self._workers[-1])

    def expect(self, task_files: Sequence[str]) -> None:
        """Among tasks that wait for a worker, those earlier in this list go first."""
        self._rank = {task_file: rank for rank, task_file in enumerate(task_files)}
        self.start(len(task_files))

    @contextmanager
    def running(self, task_files: Sequence[str]) -> Iterator[None]:
        """Run tasks without Beam, beside the block, and wait for them at its end."""
        self.expect(task_files)
        threads = ThreadPoolExecutor(self.size)
        try:
            outcomes = threads.map(self.run, task_files)
            yield
            list(outcomes)
        finally:
            threads.shutdown(wait=False, cancel_futures=True)  # after an error, `close` ends those that run

    def run(self, task_file: str) -> dict[str, int]:
        rank = self._rank[task_file]
        with self._changed:
            self._waiting.add(rank)
            self._changed.wait_for(lambda: self.failure or (self._idle and rank == min(self._waiting)))
            self._waiting.discard(rank)
            self._changed.notify_all()
            if self.failure:
                raise self.failure
            worker = self._idle.pop()
        try:
            return worker.run(task_file)
        except ScanshardError as error:
            self.failure = self.failure or error
            raise
        finally:
            with self._changed:
                self._idle.append(worker)
                self._changed.notify_all()

    def close(self) -> None:
        with self._changed:
            self.failure = self.failure or ScanshardError("The conversion was stopped.")
            self._changed.notify_all()
        for worker in self._workers:
            worker.stop()
        del _POOLS[self.name]
