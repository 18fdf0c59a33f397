"""Runs a conversion's tasks in worker processes, where no runner is named.

Beam's own worker processes each import Beam, listen on every interface, and can hang the job when one dies.
"""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from scanshard.shards.stages import run_task
from scanshard.sources import modules_of
from scanshard.support.processes import Workers


class WorkerPool(Workers):
    """An `Executor` that gives each task to the first worker that is free."""

    def __init__(self, kind: str, workers: int | None) -> None:
        super().__init__([run_task.__module__, *modules_of(kind)], workers)
        self.workers, self._threads = self.count, ThreadPoolExecutor(self.count)

    def run(self, stage: str, task_files: Sequence[str], *, run_locally: bool = False) -> None:
        list(self._threads.map(partial(self.call, run_task), task_files))

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        super().close()
