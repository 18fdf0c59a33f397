"""Times whole conversions beside their baselines."""

import argparse
import sys
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from benchmarks import workloads
from benchmarks.baselines import BASELINES, SPACING
from benchmarks.measure import SCANSHARD, print_runs, race, run

SLOW = ("notebook", "stock Beam")  # run only if --only names them
TUNED = "tuned script"


def compare(
    suite: str, kind: str, source: Path, ours: Mapping[str, Sequence[str]], against: str, settings: argparse.Namespace
) -> None:
    """`ours` gives the flags of each of Scanshard's rows. The other rows are the suite's baselines."""
    out, runs, sizes = settings.out, defaultdict(list), {}
    commands = {name: [*SCANSHARD, "convert", kind, source, out, *flags] for name, flags in ours.items()}
    peers = {
        own: [sys.executable, "-m", "benchmarks.baselines", name, source, out]
        for name in BASELINES
        if (own := name.removeprefix(f"{suite}/")) != name
        and (own in (against, *settings.only) if settings.only else own not in SLOW)
    }
    for name, done in race(commands, peers, source, settings):
        runs[name].append(done)
        sizes[name] = f"{sum(path.stat().st_size for path in [*out.glob('*.gz'), *out.glob('*.nrrd')]) / 1e6:,.0f}"
        if name == "Scanshard":
            runs["Scanshard, rerun"].append(run(commands[name]))
    source_bytes = sum(path.stat().st_size for path in source.rglob("*") if path.is_file())
    print(f"The source has {source_bytes / 1e6:,.0f} MB.\n")
    print_runs(suite.capitalize(), runs, against, **{"Output, MB": sizes})


def slice_folder(settings: argparse.Namespace) -> Path:
    return workloads.slices(settings.folder / f"slices-{settings.slices}", settings.data, settings.slices)


def slices(settings: argparse.Namespace) -> None:
    ours = {"Scanshard": [], "Scanshard, packed": ["--encoding=packed"]}
    compare("slices", "rsna", slice_folder(settings), ours, TUNED, settings)


def volumes(settings: argparse.Namespace) -> None:
    spacing = f"--spacing={','.join(map(str, SPACING))}"
    ours, usual = {"raw": [spacing], "packed": [spacing, "--encoding=packed"]}, [150, 200, 250, 300] * 3
    for name, depths in (("nifti", usual), ("series", usual), ("long", [1000] * 2)):
        source = workloads.ct_volumes(
            settings.folder / f"volumes-{name}", settings.data, depths, as_dicom=name == "series"
        )
        print(f"{len(depths)} cases, {sum(depths):,} slices: {name}")
        compare("volumes", "volumes", source, ours, "SimpleITK script", settings)


def slides(settings: argparse.Namespace) -> None:
    source = workloads.slides(settings.folder / "slides", settings.data, 2, 20_160, 20_160)
    compare("slides", "hubmap", source, {"Scanshard": []}, TUNED, settings)


def scanner(settings: argparse.Namespace) -> None:
    source = workloads.scanner_slides(settings.folder / "scanner", settings.data, 2, 20_000)
    ours = {
        "raw": ["--tile=256"],
        "JPEG": ["--tile=256", "--encoding=jpeg"],
        "JPEG, the slide's own tiles": ["--tile=240", "--encoding=jpeg"],
    }
    compare("scanner", "hubmap", source, ours, "raw", settings)


def small(settings: argparse.Namespace) -> None:
    source = workloads.small_photos(settings.folder / "small", 30_000)
    compare("small", "images", source, {"one worker": ["--workers=1"], "all cores": []}, "one worker", settings)


def runners(settings: argparse.Namespace) -> None:
    ours = {"the local pool": [], "--runner DirectRunner": ["--runner=DirectRunner"]}
    compare("runners", "rsna", slice_folder(settings), ours, "the local pool", settings)


def workers(settings: argparse.Namespace) -> None:
    """The slices are resized, so that one worker needs over a minute and the disk does not set the pace."""
    ours = {"one worker": ["--size=384", "--workers=1"], "two workers": ["--size=384", "--workers=2"]}
    compare("workers", "rsna", slice_folder(settings), ours, "one worker", settings)
