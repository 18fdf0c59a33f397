"""Times whole processes, and watches the memory of their largest member."""

import argparse
import itertools
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

SCANSHARD = [sys.executable, "-m", "scanshard"]
BEFORE = ", before"  # ends the name of a row that ran an earlier commit
Commands = Mapping[str, Sequence[object]]


@dataclass(frozen=True)
class Run:
    seconds: float
    peak_bytes: int  # resident, of the largest single process
    worker_bytes: int  # the same, among its children
    output: str
    variables: Mapping[str, str] | None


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
    return Run(seconds, peak, worker, text, how.get("env"))


def at_commit(folder: Path, commit: str) -> dict[str, str]:
    """The variables with which a command uses the code of an earlier commit."""
    if not (installed := folder / f"code-{commit}").exists():
        with tempfile.TemporaryDirectory() as checkout:
            archive = subprocess.run(["git", "archive", commit], capture_output=True, check=True).stdout
            subprocess.run(["tar", "-x", "-C", checkout], input=archive, check=True)
            run([sys.executable, "-m", "pip", "install", "--no-deps", "--target", installed, checkout])
    return os.environ | {"PYTHONPATH": str(installed)}


def race(ours: Commands, peers: Commands, inputs: Path, settings: argparse.Namespace) -> Iterator[tuple[str, Run]]:
    """Runs the commands in turn, so that a noisy minute touches all alike. Each starts with no `settings.out`."""
    rows = [(name, command, None) for name, command in {**ours, **peers}.items()]
    if settings.before:
        rows += [(name + BEFORE, own, at_commit(settings.folder, settings.before)) for name, own in ours.items()]
    for _, (name, command, variables) in itertools.product(range(settings.repeats), rows):
        shutil.rmtree(settings.out, ignore_errors=True)
        settle(inputs)
        yield name, run(command, env=variables)
    shutil.rmtree(settings.out, ignore_errors=True)


def by_name(named: Iterable[tuple[str, Any]]) -> dict[str, list[Any]]:
    found = defaultdict(list)
    for name, value in named:
        found[name].append(value)
    return found


def print_runs(title: str, runs: Mapping[str, Sequence[Run]], against: str, **columns: Mapping[str, str]) -> None:
    print_table(
        (title, "Seconds", "Range", f"Speed against {against}", "Largest process, MB", *columns),
        (
            (
                name,
                f"{median_seconds(each):.3g}",
                span([one.seconds for one in each], 1 if median_seconds(each) > 3 else 2),
                f"{median_seconds(runs[against]) / median_seconds(each):.2f}x",
                f"{max(one.peak_bytes for one in each) / 1e6:,.0f}",
                *(column.get(name, "") for column in columns.values()),
            )
            for name, each in runs.items()
        ),
    )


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
