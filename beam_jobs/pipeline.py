"""The Beam pipeline that runs one stage's tasks. It has no branches, since some runners mishandle them."""

import logging
import secrets
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import apache_beam as beam
from apache_beam.metrics import Metrics
from apache_beam.options.pipeline_options import DirectOptions, GoogleCloudOptions, PipelineOptions
from apache_beam.utils import interactive_utils

from scanshard.beam_jobs.pool import WorkerPool, run_in_pool
from scanshard.shards.stages import run_task
from scanshard.support.errors import Terminated, terminate
from scanshard.support.host import replaced
from scanshard.support.messages import is_verbose, log

COUNTERS = "scanshard"  # their namespace


class RunTasks(beam.PTransform):
    """From the paths of task files to the number of tasks that ran."""

    def __init__(self, run: Callable[[str], dict[str, int]]) -> None:
        super().__init__()
        self._run = run

    def expand(self, task_files: beam.PCollection) -> beam.PCollection:
        return (
            task_files
            | "Spread" >> beam.Reshuffle()  # or a fused stage would keep every task on one worker
            | "Run" >> beam.Map(_counted, self._run)
            | "Count" >> beam.CombineGlobally(sum).without_defaults()  # a job whose last stage dies would hang
        )


def _counted(task_file: str, run: Any) -> int:
    for name, count in run(task_file).items():
        Metrics.counter(COUNTERS, name).inc(count)
    return 1


def run_stage(stage: str, task_files: Sequence[str], options: PipelineOptions, pool: WorkerPool | None) -> Any:
    """Runs a stage and returns Beam's result. With a `pool`, which already has the tasks, Beam only waits for them."""
    transform = RunTasks(run_task)
    if pool:
        transform = RunTasks(partial(run_in_pool, pool=pool.name))
        options.view_as(DirectOptions).direct_num_workers = 1
    if not is_verbose():
        logging.getLogger("apache_beam").setLevel(logging.CRITICAL if pool else logging.ERROR)
    naming = options.view_as(GoogleCloudOptions)  # each stage is a job, and Dataflow wants their names unique
    naming.job_name = f"{naming.job_name or 'scanshard'}-{stage}-{secrets.token_hex(3)}"
    with _as_if_in_a_script():
        pipeline = beam.Pipeline(options=options)
        _ = pipeline | "Tasks" >> beam.Create(task_files, reshuffle=False) | stage.capitalize() >> transform
        result = pipeline.run()
    if pool:
        return result  # the in-process runner has finished by now
    with _cancelling(result):
        if link := _link_to(result, naming):
            log.info("The %s stage runs at %s", stage, link)
        try:
            result.wait_until_finish()
        except Exception as error:
            error.add_note(f"Its logs are at {link}" if link else "")
            raise
    return result


def _link_to(result: Any, naming: GoogleCloudOptions) -> str | None:
    if not getattr(result, "has_job", False):  # only Dataflow's results have it
        return None
    return f"https://console.cloud.google.com/dataflow/jobs/{naming.region}/{result.job_id()}?project={naming.project}"


@contextmanager
def _as_if_in_a_script() -> Iterator[None]:
    """Under IPython, Beam loads its interactive runner for every transform, and that needs a pandas older than 3."""
    with (
        replaced(interactive_utils, "is_in_ipython", lambda: False),
        replaced(beam.pipeline, "is_in_ipython", lambda: False),
    ):
        yield


@contextmanager
def _cancelling(result: Any) -> Iterator[None]:
    """Cancels the job on Ctrl-C or SIGTERM, which is how Vertex AI stops a step. It would otherwise run on."""
    is_main = threading.current_thread() is threading.main_thread()
    previous = signal.signal(signal.SIGTERM, terminate) if is_main else None
    try:
        yield
    except (KeyboardInterrupt, Terminated):
        log.info("Cancelling the Beam job.")
        result.cancel()
        raise
    finally:
        if is_main:
            signal.signal(signal.SIGTERM, previous)
