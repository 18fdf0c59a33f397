"""Beam's options: the user's own, over defaults that work offline."""

import contextlib
import io
from collections.abc import Sequence

from apache_beam.options.pipeline_options import DirectOptions, PipelineOptions, StandardOptions, WorkerOptions
from apache_beam.runners import create_runner

from scanshard.support import storage
from scanshard.support.config.cloud import CloudOptions
from scanshard.support.errors import ScanshardError, one_line
from scanshard.support.messages import log

# Beam's DirectRunner first tries to download Prism, then silently falls back to this, its own engine.
LOCAL_RUNNER = "apache_beam.runners.portability.fn_api_runner.FnApiRunner"
_LOCAL_NAMES = ("direct", "directrunner", "fnapirunner", LOCAL_RUNNER.lower())


def parse(arguments: Sequence[str], paths: Sequence[str]) -> PipelineOptions:
    complaint = io.StringIO()
    try:
        with contextlib.redirect_stderr(complaint):
            options = PipelineOptions(list(arguments))
            if arguments:
                options.get_all_options()
    except SystemExit as error:  # argparse's way of reporting a bad value
        problem = complaint.getvalue().strip().rpartition("error: ")[2]
        raise ScanshardError(f"A Beam option is wrong: {problem}. Correct it after the `--`.") from error

    standard = options.view_as(StandardOptions)
    if (standard.runner or "direct").lower() in _LOCAL_NAMES:
        standard.runner = LOCAL_RUNNER
        return options
    try:
        runner = type(create_runner(standard.runner)).__name__
    except (ImportError, ValueError) as error:
        raise ScanshardError(f"Beam cannot start --runner={standard.runner}: {one_line(error)}.") from error
    if runner == "DataflowRunner":
        workers = options.view_as(WorkerOptions)  # Dataflow's own cap is 2,000
        workers.max_num_workers = workers.max_num_workers or max(workers.num_workers or 0, CloudOptions.max_workers)
        for path in paths:
            if not storage.is_remote(path):
                raise ScanshardError(f"Dataflow's workers cannot reach {path}. Use a gs:// path.")
    return options


def is_in_process(options: PipelineOptions) -> bool:
    """Whether Beam's workers are threads of this process, which open no port."""
    if options.view_as(StandardOptions).runner != LOCAL_RUNNER:
        return False
    mode = options.view_as(DirectOptions).direct_running_mode
    if mode != "in_memory":
        log.warning("In %s mode Beam listens on every network interface, unauthenticated.", mode)
    return mode == "in_memory"
