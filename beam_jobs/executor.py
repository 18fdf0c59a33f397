"""Chooses where each stage of a conversion runs, and turns a runner's failure into one message."""

import logging
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Self

from scanshard.beam_jobs.pool import WorkerPool
from scanshard.support.errors import ScanshardError, one_line
from scanshard.support.threads import usable_cores


class BeamExecutor:
    """Runs each stage's tasks through Beam, on local worker processes or on the runner that the user named."""

    def __init__(self, beam_options: Sequence[str], workers: int | None, paths: Sequence[str]) -> None:
        self.workers = workers or usable_cores()
        self._beam_options, self._paths = beam_options, paths
        self._pool = WorkerPool(self.workers)

    def warm_up(self) -> None:
        """Starts the local workers, so that their imports overlap the planning."""
        if not self._beam_options:
            self._pool.start(self.workers)

    def run(self, stage: str, task_files: Sequence[str], *, run_locally: bool = False) -> None:
        is_plain = not self._beam_options
        if run_locally or is_plain:
            self._pool.submit(task_files)  # Beam takes seconds to load, and the workers need not wait for that
        if run_locally:
            if not is_plain:
                self._options()  # so that a wrong one is found early
            for task_file in task_files:
                self._pool.result(task_file)
            return
        options = self._options()
        from scanshard.beam_jobs import pipeline, runner_options

        pool = self._pool if runner_options.is_in_process(options) else None
        if pool and not is_plain:
            pool.submit(task_files)
        try:
            pipeline.run_stage(stage, task_files, options, pool)
        except Exception as error:
            raise self._pool.failure or _explain(error) from error

    def _options(self) -> Any:
        with _without_advice():
            from scanshard.beam_jobs import runner_options

            return runner_options.parse(self._beam_options, self._paths)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.close()


@contextmanager
def _without_advice() -> Iterator[None]:
    """Without its extra for Google Cloud, Beam's import warns that BigQuery is missing, which is never used here."""

    def is_wanted(record: logging.LogRecord) -> bool:
        return "bigquery" not in str(record.msg)

    logging.root.addFilter(is_wanted)
    try:
        yield
    finally:
        logging.root.removeFilter(is_wanted)


def _explain(error: Exception) -> ScanshardError:
    """Runners wrap a worker's exception in its traceback, as text."""
    logs = "".join(f" {note}" for note in getattr(error, "__notes__", ()) if note)
    ours = re.findall(r"scanshard\.support\.errors\.\w+: (.+?)(?: \[while running .*)?$", str(error), re.MULTILINE)
    if ours:
        return ScanshardError(ours[-1] + logs)
    if isinstance(error, ScanshardError):
        return ScanshardError(str(error).partition(" [while running ")[0])
    lines = str(error).strip().splitlines() or [type(error).__name__]
    # Dataflow's first line ends in "Error:", and the cause follows it.
    cause = lines[-1] if "Traceback (most" in str(error) else " ".join(lines).rpartition(", Error:")[2]
    return ScanshardError(
        f"The Beam job failed: {one_line(Exception(cause))}. "
        f"Check the Beam options, and run the command again; finished shards are kept.{logs}"
    )
