"""A Beam runner that stands in for a cluster. Its job never ends, and it notes in files what it is asked."""

import os
import time
from pathlib import Path

from apache_beam.runners.runner import PipelineResult, PipelineRunner, PipelineState


class Waiting(PipelineResult):
    def wait_until_finish(self, duration=None):
        Path(os.environ["RUNNER_NOTES"], "waiting").touch()
        time.sleep(600)

    def cancel(self):
        Path(os.environ["RUNNER_NOTES"], "cancelled").touch()


class WaitingRunner(PipelineRunner):
    def run_pipeline(self, pipeline, options):
        return Waiting(PipelineState.RUNNING)


class Failed(PipelineResult):
    has_job = True

    def job_id(self):
        return "2026-01-01_job"

    def wait_until_finish(self, duration=None):
        raise RuntimeError("Dataflow pipeline failed. State: FAILED, Error:\nNetwork default is not accessible.")


class FailingRunner(PipelineRunner):
    def run_pipeline(self, pipeline, options):
        return Failed(PipelineState.RUNNING)
