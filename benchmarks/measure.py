"""Times whole processes, and watches the memory of their largest member."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

SCANSHARD = [sys.executable, "-m", "scanshard"]
FIRST_RELEASE = "a67048e"


@dataclass(frozen=True)
class Run:
    seconds: float
    peak_bytes: int  # resident, of the largest single process
    worker_bytes: int  # the same, among its children
    output: str


def run(command: Sequence[object], **how: Any) -> Run:
    peak = worker = 0
    with tempfile.TemporaryFile("w+") as output:
        started = time.perf_counter()
        process = psutil.Popen(list(map(str, command)), stdout=output, stderr=subprocess.STDOUT, **how)
        while process.poll() is None:
            with suppress(psutil.Error):
                worker = max([worker, *(each.memory_info().rss for each in process.children(recursive=True))])
                peak = max(peak, worker, process.memory_info().rss)
            with suppress(psutil.TimeoutExpired):
                process.wait(0.2)
        seconds = time.perf_counter() - started
        output.seek(0)
        text = output.read()
    if process.returncode:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{text}")
    return Run(seconds, peak, worker, text)


def in_first_release(folder: Path) -> dict[str, Any]:
    """Arguments for `run`, with which a command uses the code of the first release. It comes from git's history."""
    if not (checkout := folder / FIRST_RELEASE).exists():
        archive = subprocess.run(["git", "archive", FIRST_RELEASE], capture_output=True, check=True).stdout
        checkout.mkdir()
        subprocess.run(["tar", "-x", "-C", checkout], input=archive, check=True)
    return {"cwd": checkout, "env": os.environ | {"PYTHONPATH": str(checkout / "src")}}


def settle(inputs: Path) -> None:
    """Finish earlier writes, and bring the inputs into the page cache, so that every run starts alike."""
    os.sync()
    for path in filter(Path.is_file, inputs.rglob("*")):
        with open(path, "rb") as file:
            while file.read(2**20):
                pass


def median_seconds(runs: Iterable[Run]) -> float:
    return statistics.median(each.seconds for each in runs)


def span(values: Sequence[float], digits: int = 1) -> str:
    return f"{min(values):,.{digits}f}-{max(values):,.{digits}f}" if len(values) > 1 else "one run"


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |")
    print(flush=True)
