"""Ten new cases: a model that starts from an earlier one, against one that starts from nothing.

    SCANSHARD_TEST_DATA=DIR python -m benchmarks.fine_tuning [STUDY ...]

The earlier model has seen none of the ten, and none of the patients that are scored. Each seed draws other ten.
"""

import logging
import os
import random
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import scanshard
from benchmarks.measure import print_table
from tests.support import read_csv, write_csv

Case = dict[str, str]
NEW_CASES, SEEDS = 10, range(3)


class Study(NamedTuple):
    kind: str
    source: Path
    old: list[Case]
    new: list[Case]
    metric: str
    shape: dict[str, Any]  # the options that a model takes over from the earlier one
    old_epochs: int
    epochs: tuple[int, ...]


def contrast(data: Path) -> Study:
    """From the scanners of one maker to those of the others."""
    source = data / "dicom-labelled/ct-contrast"
    rows = read_csv(source / "labels.csv")
    old = {row["patient_id"] for row in rows if row["manufacturer"] == "SIEMENS"}
    cases = [{"image": row["file"], "label": row["contrast"], "patient": row["patient_id"]} for row in rows]
    old_cases, new_cases = ([case for case in cases if (case["patient"] in old) == own] for own in (True, False))
    return Study("dicom", source, old_cases, new_cases, "auc", {"size": 128}, 60, (10, 100))


def flowers(data: Path) -> Study:
    """From three classes to two others."""
    source = data / "flowers"
    cases = [{"image": f"{own.parent.name}/{own.name}", "label": own.parent.name} for own in sorted(source.glob("*/*"))]
    old, new = ([case for case in cases if (case["label"] in ("daisy", "tulips")) == own] for own in (False, True))
    return Study("images", source, old, new, "auc", {"size": 64}, 40, (10, 100))


def hippocampus(data: Path) -> Study:
    """From sixty patients to ten others."""
    source = data / "volumes/hippocampus"
    names = [own.name for own in sorted(source.glob("images/*")) if (source / "labels" / own.name).exists()]
    cases = [{"image": f"images/{name}", "mask": f"labels/{name}"} for name in names]
    return Study("volumes", source, cases[:60], cases[60:100], "dice", {}, 5, (2,))


def converted(study: Study, training: list[Case], test: list[Case], folder: Path) -> Path:
    rows = [[*case.values(), split] for split, own in (("train", training), ("test", test)) for case in own]
    table = write_csv(folder / "cases.csv", [[*training[0], "split"], *rows])
    scanshard.convert(study.kind, study.source, folder / "dataset", cases=table, validation=0)
    return folder / "dataset"


def drawn(cases: list[Case], seed: int) -> tuple[list[Case], list[Case]]:
    """Ten cases, with each class equally often, and the cases of all other patients."""
    cases, labels = random.Random(seed).sample(cases, len(cases)), sorted({case.get("label", "") for case in cases})
    by_label = ([case for case in cases if case.get("label", "") == label] for label in labels)
    ten = [case for own in by_label for case in own[: NEW_CASES // len(labels)]]
    patients = {case.get("patient", case["image"]) for case in ten}
    return ten, [case for case in cases if case.get("patient", case["image"]) not in patients]


def compared(study: Study, folder: Path) -> dict[str, list[float]]:
    earlier, found = folder / "earlier", dict[str, list[float]]()
    scanshard.train(converted(study, study.old, [], folder), earlier, epochs=study.old_epochs, **study.shape)
    runs = {f"fine-tuned, {epochs} epochs": {"weights": earlier, "epochs": epochs} for epochs in study.epochs}
    runs |= {f"from nothing, {epochs} epochs": study.shape | {"epochs": epochs} for epochs in study.epochs}
    for seed in SEEDS:
        dataset = converted(study, *drawn(study.new, seed), folder / str(seed))
        for name, options in ({"the earlier model": {}} | runs).items():
            model = folder / f"{seed}-{name.replace(',', '')}" if options else earlier
            if options:
                scanshard.train(dataset, model, seed=seed, **options)
            metrics = scanshard.predict(model, dataset, folder / f"{seed}-{name}-out")
            found.setdefault(name, []).extend([metrics[study.metric]] if study.metric in metrics else [])
    return found


if __name__ == "__main__":
    logging.getLogger("scanshard").setLevel(logging.ERROR)
    for make in [globals()[name] for name in sys.argv[1:]] or [contrast, flowers, hippocampus]:
        with tempfile.TemporaryDirectory() as scratch:
            scores = compared(study := make(Path(os.environ["SCANSHARD_TEST_DATA"])), Path(scratch))
        print_table(
            (make.__name__, f"Mean {study.metric}", "Each seed"),
            (
                (name, f"{statistics.mean(own):.3f}", ", ".join(f"{each:.3f}" for each in own))
                for name, own in scores.items()
                if own
            ),
        )
