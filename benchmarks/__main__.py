"""`python -m benchmarks [SUITE ...]` prints a Markdown table for each suite."""

import argparse
import os
from pathlib import Path

from benchmarks import accuracy, converting, endurance, features, models, pathology
from benchmarks.measure import SCANSHARD, median_seconds, run


def start_up(settings: argparse.Namespace) -> None:
    print(f"`scanshard --help`: {median_seconds(run([*SCANSHARD, '--help']) for _ in range(9)):.2f} s\n")


SUITES = {
    "slices": converting.slices,
    "volumes": converting.volumes,
    "runners": converting.runners,
    "glass": pathology.glass,
    "slides": converting.slides,
    "scanner": converting.scanner,
    "small": converting.small,
    "workers": converting.workers,
    "reading": models.reading,
    "embedding": models.embedding,
    "training": models.training,
    "prediction": models.prediction,
    "rerun": models.rerun,
    "volume-model": models.volume_model,
    "features": features.measure,
    "planning": endurance.planning,
    "start-up": start_up,
}
ON_REQUEST = {
    "scale": endurance.scale,
    "kills": endurance.kills,
    "latency": endurance.latency,
    "gigapixel": endurance.gigapixel,
    "passes": models.passes,
    "accuracy": accuracy.measure,
    "stains": pathology.stains,
    "planted": accuracy.planted,
    "pooling": accuracy.pooling,
    "heat": accuracy.heat,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"by default {', '.join(SUITES)}; also {', '.join(ON_REQUEST)}")
    parser.add_argument("--data", type=Path, default=os.environ.get("SCANSHARD_TEST_DATA") or None)
    parser.add_argument("--folder", type=Path, default=".bench", help="for the workloads, which are kept")
    parser.add_argument("--slices", type=int, default=7500)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--seed", type=int, default=0, help="the first, where each repeat has its own")
    parser.add_argument("--only", action="append", help="a baseline, feature or model to run; may be repeated")
    parser.add_argument("--before", metavar="COMMIT", help="also run Scanshard's rows with the code of this commit")
    parser.add_argument("--interface", dest="interfaces", action="append", help="a column of `features` to fill")
    parser.add_argument("--peers", default=".venv/peers/bin/python", help="the Python that has PyTorch and nnU-Net")
    settings = parser.parse_args()
    origin = "real" if settings.data else "synthetic"
    settings.folder = settings.folder.absolute() / origin
    settings.out = settings.folder / "out"
    settings.folder.mkdir(parents=True, exist_ok=True)
    print(f"{os.cpu_count()} cores, {origin} images\n")
    for suite in settings.suites or SUITES:
        (SUITES | ON_REQUEST)[suite](settings)


main()
