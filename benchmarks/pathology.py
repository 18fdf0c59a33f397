"""What bare glass costs, and how a model of one laboratory's slides fares on another's."""

import argparse
import logging
import shutil
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np
import tifffile

import scanshard
from benchmarks import workloads
from benchmarks.measure import SCANSHARD, median_seconds, print_table, run, settle, span
from tests.slide_support import write_changed_field
from tests.support import convert, index, write_kidney_fields

_CHANGES = {"as scanned": (1, 1), "density x 0.8": (0.8, 1), "density x 1.2": (1.2, 1), "pixels x 2": (1, 2)}


def glass(settings: argparse.Namespace) -> None:
    rows = [row for side in (30_000, 50_000) for row in _with_and_without_glass(settings, side)]
    print_table(("Slide", "Tiles", "Seconds", "Range", "Share of the time"), rows)


def _with_and_without_glass(settings: argparse.Namespace, side: int) -> list[tuple[str, ...]]:
    sources = {
        name: workloads.scanner_slides(settings.folder / f"glass-{side}-{share}", settings.data, 1, side, share)
        for name, share in (("all tissue", 0), ("80% glass", 0.8))
    }
    out, runs, tiles = settings.folder / "out", defaultdict(list), {}
    for _ in range(settings.repeats):
        for name, source in sources.items():
            shutil.rmtree(out, ignore_errors=True)
            settle(source)
            runs[name].append(run([*SCANSHARD, "convert", "slides", source, out, "--tile=256"]))
            tiles[name] = len(index(out))
    shutil.rmtree(out)
    full = median_seconds(runs["all tissue"])
    return [
        (
            f"{side:,} pixels a side, {name}",
            f"{tiles[name]:,}",
            f"{seconds:.1f}",
            span([each.seconds for each in own]),
            f"{seconds / full:.0%}",
        )
        for name, own in runs.items()
        for seconds in [median_seconds(own)]
    ]


def stains(settings: argparse.Namespace) -> None:
    """Trains on four kidney fields, and scores the fifth as it is and as another laboratory might have made it."""
    if not settings.data:
        sys.exit("This needs real data: set SCANSHARD_TEST_DATA.")
    logging.getLogger("scanshard").setLevel(logging.ERROR)
    scratch = Path(tempfile.mkdtemp(dir=settings.folder))
    fields = write_kidney_fields(settings.data, scratch / "fields")
    for path in fields.glob("*.tiff"):
        tifffile.imwrite(path, tifffile.imread(path), tile=(256, 256), resolution=(2e4, 2e4), resolutionunit=3)
    scores = defaultdict(list)
    for seed in range(settings.repeats):
        folder = scratch / str(seed)
        convert("slides", fields, folder / "dataset", seed=seed, tile=64, overlap=32, downscale=4)
        scanshard.train(folder / "dataset", folder / "model", seed=seed, epochs=25, batch_size=16)
        (held_out,) = {row["slide"] for row in index(folder / "dataset") if row["split"] == "validation"}
        for name, (density, coarser) in _CHANGES.items():
            changed = write_changed_field(fields / f"{held_out}.tiff", folder / name, density, coarser)
            scores[name].append(scanshard.predict(folder / "model", changed, folder / f"{name} predicted")["dice"])
    header = ("Held-out field", *(f"Seed {seed}" for seed in range(settings.repeats)), "Mean")
    print_table(header, [(name, *(f"{each:.3f}" for each in (*own, np.mean(own)))) for name, own in scores.items()])
    print(f"The runs and their reports are in {scratch}\n")
