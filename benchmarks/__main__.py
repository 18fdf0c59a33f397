"""`python -m benchmarks [SUITE ...]` prints a Markdown table for each suite."""

import argparse
import os
import shutil
import sys
from collections import defaultdict
from pathlib import Path

from benchmarks import accuracy, endurance, workloads
from benchmarks.baselines import BASELINES
from benchmarks.measure import SCANSHARD, median_seconds, print_table, run, settle

SLOW = ("notebook", "stock Beam")  # run once, however many repeats the others get


def compare(suite: str, kind: str, source: Path, settings: argparse.Namespace) -> None:
    out = settings.folder / "out"
    ours = [*SCANSHARD, "convert", kind, source, out]
    commands = {"Scanshard": ours, "Scanshard, one worker": [*ours, "--workers", "1"]} | {
        name.partition("/")[2]: [sys.executable, "-m", "benchmarks.baselines", name, source, out]
        for name in BASELINES
        if name.startswith(suite)
    }
    if settings.only:
        commands = {name: commands[name] for name in commands if name in ("Scanshard", *settings.only)}
    runs, sizes = defaultdict(list), {}
    for repeat in range(settings.repeats):  # in turn, so that a noisy minute touches all alike
        for name, command in commands.items():
            if repeat and name in SLOW:
                continue
            shutil.rmtree(out, ignore_errors=True)
            settle(source)
            runs[name].append(run(command))
            sizes[name] = sum(path.stat().st_size for path in out.glob("*.gz"))
            if name == "Scanshard":
                runs["Scanshard, rerun"].append(run(command))
    shutil.rmtree(out, ignore_errors=True)
    print_table(
        (suite.capitalize(), "Seconds", "Range", "Against Scanshard", "Largest process, MB", "Output, MB"),
        (
            (
                name,
                f"{median_seconds(each):.1f}",
                f"{min(one.seconds for one in each):.1f}-{max(one.seconds for one in each):.1f}"
                if len(each) > 1
                else "one run",
                f"{median_seconds(each) / median_seconds(runs['Scanshard']):.2f}x",
                f"{max(one.peak_bytes for one in each) / 1e6:,.0f}",
                f"{sizes[name] / 1e6:,.0f}" if sizes.get(name) else "",
            )
            for name, each in runs.items()
        ),
    )


def slice_folder(settings: argparse.Namespace) -> Path:
    return workloads.slices(settings.folder / f"slices-{settings.slices}", settings.data, settings.slices)


def slices(settings: argparse.Namespace) -> None:
    compare("slices", "rsna", slice_folder(settings), settings)


def slides(settings: argparse.Namespace) -> None:
    compare(
        "slides", "hubmap", workloads.slides(settings.folder / "slides", settings.data, 2, 20_160, 20_160), settings
    )


def reading(settings: argparse.Namespace) -> None:
    # The notebook takes minutes to write its shards, and its reader has no buffer to fill, so it gets fewer.
    few = workloads.slices(settings.folder / "slices-1500", settings.data, 1500)
    ours, theirs = settings.folder / "read-ours", settings.folder / "read-notebook"
    run([*SCANSHARD, "convert", "rsna", slice_folder(settings), ours, "--validation", "0", "--refresh"])
    if not theirs.exists():
        run([sys.executable, "-m", "benchmarks.baselines", "slices/notebook", few, theirs])
    rates = {}
    for name, folder in (("Scanshard", ours), ("inflating alone", ours), ("notebook", theirs)):
        settle(folder)
        done = run([sys.executable, "-m", "benchmarks.readers", name, folder, settings.repeats])
        rates[name] = float(done.output.splitlines()[-1])
    print_table(
        ("Training input", "Slices/s", "Against the notebook"),
        ((name, f"{rate:,.0f}", f"{rate / rates['notebook']:.2f}x") for name, rate in rates.items()),
    )


def start_up(settings: argparse.Namespace) -> None:
    print(f"`scanshard --help`: {median_seconds(run([*SCANSHARD, '--help']) for _ in range(9)):.2f} s\n")


SUITES = {"slices": slices, "slides": slides, "reading": reading, "start-up": start_up}
ON_REQUEST = {
    "scale": endurance.scale,
    "planning": endurance.planning,
    "kills": endurance.kills,
    "latency": endurance.latency,
    "gigapixel": endurance.gigapixel,
    "accuracy": accuracy.measure,
    "planted": accuracy.planted,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"by default {', '.join(SUITES)}; also {', '.join(ON_REQUEST)}")
    parser.add_argument("--data", type=Path, default=os.environ.get("SCANSHARD_TEST_DATA") or None)
    parser.add_argument("--folder", type=Path, default=".bench", help="for the workloads, which are kept")
    parser.add_argument("--slices", type=int, default=7500)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", action="append", help="compare with this baseline alone; may be repeated")
    settings = parser.parse_args()
    origin = "real" if settings.data else "synthetic"
    settings.folder = settings.folder.absolute() / origin
    settings.folder.mkdir(parents=True, exist_ok=True)
    print(f"{os.cpu_count()} cores, {origin} images\n")
    for suite in settings.suites or SUITES:
        (SUITES | ON_REQUEST)[suite](settings)


main()
