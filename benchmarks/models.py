"""Times reading, embedding, training, predicting and rerunning, each beside its peer."""

import argparse
import dataclasses
import json
import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks import converting, studies, workloads
from benchmarks.measure import SCANSHARD, Run, by_name, print_runs, race, run

PYTORCH = Path(__file__).with_name("pytorch.py")


def _converted(settings: argparse.Namespace, name: str, kind: str, source: Path, *flags: object) -> Path:
    run([*SCANSHARD, "convert", kind, source, dataset := settings.folder / name, "--refresh", *flags])
    return dataset


def _photos(settings: argparse.Namespace) -> Path:
    return settings.data / "flowers" if settings.data else workloads.small_photos(settings.folder / "photos", 500)


def _slices(settings: argparse.Namespace, encoding: str) -> Path:
    flags = "--validation=0", f"--encoding={encoding}"
    return _converted(settings, f"read-{encoding}", "rsna", converting.slice_folder(settings), *flags)


def _as_printed(named: Iterator[tuple[str, Run]], at: int = 0) -> Iterator[tuple[str, Run]]:
    """For commands that time themselves, and print their seconds last."""
    for name, done in named:
        yield name, dataclasses.replace(done, seconds=float(done.output.splitlines()[-1].split()[at]))


def reading(settings: argparse.Namespace) -> None:
    for encoding in ("raw", "packed"):
        dataset = _slices(settings, encoding)
        ours = {name: [sys.executable, "-m", "benchmarks.readers", name, dataset, 1] for name in ("train", "read")}
        print_runs(f"A pass, {encoding}", by_name(_as_printed(race(ours, {}, dataset, settings))), "read")


def passes(settings: argparse.Namespace) -> None:
    print(run([sys.executable, "-m", "benchmarks.readers", "train", _slices(settings, "packed"), 16]).output)


def embedding(settings: argparse.Namespace) -> None:
    photos = _photos(settings)
    ours = {"Scanshard": [*SCANSHARD, "embed", "hf://facebook/dinov2-small", photos, settings.out]}
    peers = {"PyTorch": [settings.peers, PYTORCH, "embed", photos, settings.folder / "embeddings.npy"]}
    print_runs("Embedding", by_name(race(ours, peers, photos, settings)), "PyTorch")


def training(settings: argparse.Namespace) -> None:
    dataset = _converted(settings, "photo-dataset", "images", photos := _photos(settings), "--task=class")
    flags = "--model=hf://timm/resnet18.a1_in1k", "--size=224", "--epochs=3"
    ours = {"Scanshard": [*SCANSHARD, "train", dataset, settings.out, *flags]}
    peers = {"timm": [settings.peers, PYTORCH, "train", photos, settings.folder / "weights.pt"]}
    print_runs("Training", by_name(race(ours, peers, photos, settings)), "timm")


def prediction(settings: argparse.Namespace) -> None:
    few, many = (studies.made(settings.folder, settings.data, "scans", times) for times in (1, 10))
    dataset = _converted(settings, "scan-dataset", "dicom", few, "--labels", few / "labels.csv", "--label-column=label")
    run([*SCANSHARD, "train", dataset, model := settings.folder / "scan-model", "--size=128", "--epochs=1"])
    ours = {
        "predict": [*SCANSHARD, "predict", model, many, settings.out],
        "convert": [*SCANSHARD, "convert", "dicom", many, settings.out],
    }
    print_runs("3,000 raw slices", by_name(race(ours, {}, many, settings)), "convert")


def rerun(settings: argparse.Namespace) -> None:
    scans, config = studies.made(settings.folder, settings.data, "scans", 1), settings.folder / "rerun.yaml"
    converting = {"kind": "dicom", "source": str(scans), "labels": str(scans / "labels.csv"), "label_column": "label"}
    config.write_text(json.dumps({"output": str(settings.out), "convert": converting, "train": {"size": 128}}))
    command, runs = [*SCANSHARD, "run", config], []
    for name, first in race({"first run": command}, {}, scans, settings):
        runs += [(name, first), (name.replace("first run", "rerun"), run(command, env=first.variables))]
    print_runs("run", by_name(runs), "first run")


def volume_model(settings: argparse.Namespace) -> None:
    """A step is timed within `train`, and the windows within `predict`'s own loop, from a stored case to its labels."""
    source = workloads.ct_volumes(settings.folder / "volumes-few", settings.data, [96] * 3, as_dicom=False)
    dataset = _converted(settings, "volume-dataset", "volumes", source, "--spacing=1.5,1.5,1.5", "--validation=0.34")
    ours = {"Scanshard": [sys.executable, "-m", "benchmarks.volume_model", dataset, settings.out]}
    *_, shape, weights = run(ours["Scanshard"]).output.split()
    peers = {"nnU-Net": [settings.peers, PYTORCH, "volume-model", "64,64,64", shape, 5, weights]}
    runs = list(race(ours, peers, dataset, settings))
    for at, title in enumerate(("A step of two patches", f"The windows of {shape.replace(',', ' x ')} voxels")):
        print_runs(title, by_name(_as_printed(iter(runs), at)), "nnU-Net")
