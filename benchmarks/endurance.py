"""Checks that are too large for the tests: scale, kills, a slow bucket and a gigapixel slide."""

import argparse
import hashlib
import json
import os
import random
import shutil
import subprocess
import sys
import time
from pathlib import Path

from benchmarks import workloads
from benchmarks.full_size import RSNA_SLICES
from benchmarks.measure import SCANSHARD, median_seconds, print_table, run, settle
from scanshard.support import storage


def _fresh(settings: argparse.Namespace, name: str) -> Path:
    shutil.rmtree(settings.folder / name, ignore_errors=True)
    return settings.folder / name


def _slices(settings: argparse.Namespace, count: int) -> Path:
    return workloads.slices(settings.folder / f"slices-{count}", settings.data, count)


def _shards(folder: Path) -> dict[str, str]:
    return {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in folder.glob("*.gz")}


def scale(settings: argparse.Namespace) -> None:
    rows = []
    for count in (settings.slices // 10, settings.slices):
        source, out = _slices(settings, count), _fresh(settings, "out")
        command = [*SCANSHARD, "convert", "rsna", source, out]
        settle(source)
        expected, done = run([*command, "--dry-run"]).output.strip(), run(command)
        size = sum(path.stat().st_size for path in out.glob("*.gz"))
        rows.append((count, f"{done.seconds:.1f}", f"{done.worker_bytes / 1e6:.0f}", f"{size / 1e6:,.0f}", expected))
    print_table(("Slices", "Seconds", "Largest worker, MB", "Output, MB", "The dry run said"), rows)


def planning(settings: argparse.Namespace) -> None:
    command, rows = [sys.executable, "-m", "benchmarks.full_size"], []
    for kind, count in (("rsna", RSNA_SLICES), ("dicom", 10**6), ("dicom", 10**7)):
        done = run([*command, kind, count, _fresh(settings, "out")])
        rows.append((kind.upper(), count, float(done.output.split()[-2]), done.peak_bytes))
    _fresh(settings, "out")
    print_table(
        ("Planning", "Inputs", "Seconds", "Microseconds for each", "MB"),
        (
            (name, f"{count:,}", f"{seconds:.0f}", f"{1e6 * seconds / count:.1f}", f"{size / 1e6:,.0f}")
            for name, count, seconds, size in rows
        ),
    )


def kills(settings: argparse.Namespace) -> None:
    source, generator = _slices(settings, settings.slices // 10), random.Random(0)
    command = [*SCANSHARD, "convert", "rsna", source, "--shard-mb", "10"]
    seconds = run([*command, clean := _fresh(settings, "clean")]).seconds
    expected, equal, found, kept = _shards(clean), 0, 0, 0
    for _ in range(20):
        out = _fresh(settings, "out")
        with subprocess.Popen([*command, out], stderr=subprocess.PIPE) as process:
            time.sleep(generator.uniform(0.3, 1) * seconds)  # before that, only imports are running
            process.kill()
            process.communicate()
        before = {(path.name, path.stat().st_mtime_ns) for path in out.glob("*.gz")}
        run([*command, out])
        equal += _shards(out) == expected
        found += len(before)
        kept += len(before & {(path.name, path.stat().st_mtime_ns) for path in out.glob("*.gz")})
    print(f"{equal} of 20 killed jobs resumed to a clean run's bytes, keeping {kept} of {found} shards on disk.\n")


def latency(settings: argparse.Namespace) -> None:
    from tests.gcs_front import serving_gcs

    with serving_gcs() as front:
        os.environ |= {"STORAGE_EMULATOR_HOST": front.url, "NO_GCE_CHECK": "true"}
        storage.copy_folder(str(_slices(settings, settings.slices // 10)), "gs://bucket/rsna")
        runs = {0.0: [], 0.03: []}
        for _ in range(settings.repeats):
            for front.latency, timed in runs.items():
                timed.append(
                    run([*SCANSHARD, "convert", "rsna", "gs://bucket/rsna", "gs://bucket/out", "--shard-mb=25"])
                )
                front.latency = 0
                storage.delete_folder("gs://bucket/out")
    print_table(
        ("Added to each request", "Seconds"),
        ((f"{1000 * delay:.0f} ms", f"{median_seconds(timed):.1f}") for delay, timed in runs.items()),
    )


def gigapixel(settings: argparse.Namespace) -> None:
    source = workloads.slides(settings.folder / "gigapixel", settings.data, 1, 40_000, 50_000)
    converted = run([*SCANSHARD, "convert", "hubmap", source, out := _fresh(settings, "out"), "--validation=0"])
    stitched = run([sys.executable, "-m", "benchmarks.stitch_truth", out])
    rows = [
        (name, f"{done.seconds:.0f}", f"{done.peak_bytes / 1e6:.0f}")
        for name, done in (("convert", converted), ("stitch, encode and outline", stitched))
    ]
    print_table(("40,000 x 50,000 pixels", "Seconds", "Largest process, MB"), rows)
    print(json.loads(stitched.output.splitlines()[-1]), "\n")
