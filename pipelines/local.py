"""`run`: the pipeline on this machine, through kfp's local runner."""

import contextlib
import io
import os
import re
import sys
import tempfile
import threading
import time
import warnings
from pathlib import Path
from typing import Any

from scanshard.cases.recognition import lacks_labels
from scanshard.commands.score import read_metrics
from scanshard.pipelines.checks import check_config
from scanshard.pipelines.rerun import Rerun
from scanshard.pipelines.runners import container_runner, stopping_steps
from scanshard.pipelines.work import EMBEDDINGS, PREDICTIONS, outcome_of
from scanshard.support import storage
from scanshard.support.config.file import Config, read_config
from scanshard.support.displayed import Result
from scanshard.support.errors import ScanshardError
from scanshard.support.host import process_settings, replaced
from scanshard.support.messages import PARENT_VARIABLE, duration, is_verbose, log
from scanshard.support.progress import RELAY_VARIABLE, Relay, can_draw

_KFP_LINE = re.compile(r"\d\d:\d\d:\d\d\.\d+ - |\[KFP Executor |-{20}|Found image ")
_STOPPED = "Stopped by SIGTERM. Run the command again to go on from there."


@process_settings()
def run(config: storage.AnyPath, *, containers: bool = False, image: str | None = None) -> dict[str, Any]:
    """Convert, verify, train, predict and evaluate as the config says. Returns the metrics.

    A rerun skips what is finished, and redoes what the config or the data has changed. With `containers`
    each step runs in `image`, which defaults to the config's `cloud.image`, else to what `make image` builds.
    """
    started, checked = time.monotonic(), read_config(config)
    rerun = None if containers else Rerun(checked)
    if rerun and rerun.is_needless():
        log.info("Nothing has changed since the last run. %s", outcome_of(checked))
    else:
        _run_steps(checked, containers, image)
        if rerun:
            rerun.note_finished()
        log.info("Finished in %s. %s", duration(time.monotonic() - started), outcome_of(checked))
    if checked.stops_early:
        folder = EMBEDDINGS if checked.embed else "dataset"
        return Result({folder: storage.join(checked.output, folder)}, outcome_of(checked))
    return read_metrics(storage.join(checked.output, PREDICTIONS))


def _run_steps(checked: Config, containers: bool, image: str | None) -> None:
    from kfp import local
    from kfp.local.config import LocalExecutionConfig

    from scanshard.components.building import LOCAL_IMAGE
    from scanshard.pipelines.definition import build_pipeline
    from scanshard.pipelines.steps import Site

    check_config(checked)
    _require_labels(checked)
    image = image or (checked.cloud and checked.cloud.image) or LOCAL_IMAGE
    variables = {PARENT_VARIABLE: str(os.getpid())} | ({RELAY_VARIABLE: "1"} if can_draw() and not is_verbose() else {})
    pipeline = build_pipeline(checked, Site(image, variables={} if containers else variables))
    output = _StepOutput()
    own_runner = replaced(LocalExecutionConfig, "instance", None)  # `local.init` sets one for the whole process
    with tempfile.TemporaryDirectory() as scratch, warnings.catch_warnings(), own_runner:
        warnings.simplefilter("ignore")  # kfp warns that a step's image is not used
        steps = os.path.join(scratch, "steps")  # kfp mounts it in every container
        error_file = Path(steps, "error.txt")
        runner = (
            container_runner(checked, image, str(error_file)) if containers else local.SubprocessRunner(use_venv=False)
        )
        local.init(runner, steps, os.path.join(scratch, "work"))
        with contextlib.nullcontext(threading.Event()) if containers else stopping_steps() as stopped:
            try:
                with contextlib.redirect_stdout(output), output.relay:
                    pipeline()
            except (RuntimeError, ValueError, LookupError, OSError) as error:  # the later ones, if a result is missing
                written = error_file.read_text() if error_file.exists() else ""
                raise output.failure(checked, written, stopped.is_set()) from error


def _require_labels(config: Config) -> None:
    """Refuses a config that trains without labels, which training would find only after the whole conversion."""
    convert = config.convert
    names_labels = convert.cases or convert.labels or convert.masks or convert.task in ("class", "mask")
    if config.trains and config.kind and not names_labels and lacks_labels(config.kind, config.source):
        raise ScanshardError(
            f"{config.path} names no labels, so there is nothing to train on. Add `labels: TABLE` under convert, "
            "or `task: class` if its folders are classes, or `model: FOLDER` to predict with a trained model."
        )


class _StepOutput(io.TextIOBase):
    """Passes on what the steps say, without kfp's own chatter."""

    def __init__(self) -> None:
        self._partial, self._step, self._error = "", "", ""
        self._depth = 0
        self.host_stream, self.relay = sys.stdout, Relay()

    def write(self, text: str) -> int:
        if is_verbose():
            sys.stderr.write(text)
        if _KFP_LINE.match(text):  # the runner's own messages come whole
            self._partial = self._partial.lstrip()  # kfp has indented it, in a write of its own
            if started := re.search(r"Executing task .*?'([\w-]+)'", text):
                self._step = self._step if self._error else started[1]
                log.info("== %s", self._step)
            return len(text)
        *lines, self._partial = (self._partial + text).split("\n")
        for line in lines:
            self._relay(line.removeprefix("    "))
        return len(text)

    def _relay(self, line: str) -> None:
        line = line.rstrip("\r")
        if self.relay.takes(line.strip()):
            return
        if line.strip() == "{" or self._depth:  # kfp's executor prints its arguments as JSON
            self._depth += line.count("{") - line.count("}")
        elif line.lstrip().startswith("Error: ") or (self._error and line.strip()):
            self._error += line + "\n"
        elif line.strip() and not _KFP_LINE.match(line.strip()) and not is_verbose():
            is_warning = line.startswith("Warning: ")
            (log.warning if is_warning else log.info)("%s", line.removeprefix("Warning: "))

    def failure(self, config: Config, written: str, stopped: bool) -> ScanshardError:
        logged = self._error.strip().removeprefix("Error: ").strip()
        cause = written or logged or (_STOPPED if stopped else "It gave no reason; perhaps it ran out of memory.")
        return ScanshardError(f"The {self._step} step of {config.path} failed. {cause}")
