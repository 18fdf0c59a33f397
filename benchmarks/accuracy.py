"""What the default models reach on the small real data sets. A seed changes the split and the training."""

import argparse
import logging
import sys
import tempfile
import time
from pathlib import Path

import scanshard
from benchmarks.measure import print_table
from tests.planted import write_planted
from tests.support import convert, write_kidney_fields


def measure(settings: argparse.Namespace) -> None:
    if not (data := settings.data):
        sys.exit("This needs real data: set SCANSHARD_TEST_DATA.")
    logging.getLogger("scanshard").setLevel(logging.ERROR)
    scratch, contrast = Path(tempfile.mkdtemp(dir=settings.folder)), data / "dicom-labelled/ct-contrast"
    labels = {"labels": contrast / "labels.csv", "label_column": "contrast", "validation": 0.3}
    fields, tiles = write_kidney_fields(data, scratch / "fields"), {"tile": 64, "overlap": 32, "downscale": 4}
    resnet = {"model": "hf://timm/resnet18.a1_in1k", "size": 224, "epochs": 5, "freeze": True}
    tasks = {
        "contrast": ("dicom", contrast, labels, {"size": 128, "epochs": 40}, "auc"),
        "kidney": ("hubmap", fields, tiles, {"epochs": 25, "batch_size": 16}, "dice"),
        "flowers": ("images", data / "flowers", {}, {"size": 64, "epochs": 30}, "macro_f1"),
        "flowers-resnet": ("images", data / "flowers", {}, resnet, "macro_f1"),
        "comments": ("text", data / "text/validation.csv", {"tokenizer": "fit"}, {"epochs": 3}, "auc"),
    }
    rows = []
    for name, (kind, source, converting, training, metric) in tasks.items():
        for seed in range(settings.repeats) if name in (settings.only or tasks) else ():
            started, folder = time.perf_counter(), scratch / f"{name}-{seed}"
            convert(kind, source, folder / "dataset", seed=seed, **converting)
            scanshard.train(folder / "dataset", folder / "model", seed=seed, **training)
            value = scanshard.predict(folder / "model", folder / "dataset", folder / "predictions")[metric]
            rows.append((name, seed, metric, f"{value:.3f}", f"{time.perf_counter() - started:.0f}"))
    print_table(("Task", "Seed", "Metric", "Value", "Seconds"), rows)
    print(f"The runs and their reports are in {scratch}\n")


def planted(settings: argparse.Namespace) -> None:
    """The default model on synthetic images with three planted findings, and on others with a planted size."""
    logging.getLogger("scanshard").setLevel(logging.ERROR)
    rows = []
    for seed in range(settings.repeats):
        folder, found = Path(tempfile.mkdtemp(dir=settings.folder)), {}
        for task, kind in (("multilabel", "dicom"), ("regression", "images")):
            is_number, run = task == "regression", folder / task
            labels = write_planted(run / "in", 600, kind=kind, findings=not is_number, number=is_number, seed=seed)
            convert(kind, run / "in", run / "dataset", labels=labels, task=task, seed=seed)
            scanshard.train(run / "dataset", run / "model", seed=seed)
            found |= scanshard.predict(run / "model", run / "dataset", run / "predictions")
        aucs = ", ".join(f"{name} {auc:.3f}" for name, auc in found["auc_by_label"].items())
        rows.append((seed, aucs, f"{found['mae'] / found['baseline']['mae']:.3f}"))
    print_table(("Seed", "AUC", "Error against the constant baseline's"), rows)
