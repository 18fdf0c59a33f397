"""What the default models reach on the small real data sets. A seed changes the split and the training."""

import argparse
import logging
import sys
import tempfile
import time
from pathlib import Path

import scanshard
from benchmarks.measure import print_table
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
