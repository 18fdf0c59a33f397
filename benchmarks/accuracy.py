"""What the default models reach on the small real data sets. A seed changes the split and the training."""

import argparse
import itertools
import logging
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

import scanshard
from benchmarks.measure import print_table
from scanshard.support.config.file import read_config
from scanshard.support.config.validation import given
from tests.planted import clutter, heat_on_findings, with_shuffled_weights, write_planted
from tests.slide_support import attention_on_witnesses, photo_tiles, write_witness_slides
from tests.support import ROOT, convert, write_kidney_fields

_DINOV2, _MINILM = "hf://facebook/dinov2-small", "hf://sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"


def _recipe(competition: str) -> dict[str, Any]:
    return given(read_config(ROOT / f"examples/{competition}-winners.yaml").train)


def measure(settings: argparse.Namespace) -> None:
    if not (data := settings.data):
        sys.exit("This needs real data: set SCANSHARD_TEST_DATA.")
    logging.getLogger("scanshard").setLevel(logging.ERROR)
    scratch, contrast = Path(tempfile.mkdtemp(dir=settings.folder)), data / "dicom-labelled/ct-contrast"
    labels = {"labels": contrast / "labels.csv", "label_column": "contrast", "validation": 0.3}
    fields, tiles = write_kidney_fields(data, scratch / "fields"), {"tile": 64, "overlap": 32, "downscale": 4}
    resnet = {"model": "hf://timm/resnet18.a1_in1k", "size": 224, "epochs": 5, "freeze": True}
    dinov2, comments = {"model": _DINOV2, "freeze": True}, {"tokenizer": "fit", "max_tokens": 128}
    tasks = {
        "contrast": ("dicom", contrast, labels, {"size": 128, "epochs": 40}, "auc"),
        "kidney": ("hubmap", fields, tiles, {"epochs": 25, "batch_size": 16}, "dice"),
        "flowers": ("images", data / "flowers", {}, {"size": 64, "epochs": 30}, "macro_f1"),
        "flowers-resnet": ("images", data / "flowers", {}, resnet, "macro_f1"),
        "comments": ("text", data / "text/validation.csv", {"tokenizer": "fit"}, {"epochs": 3}, "auc"),
    }
    pretrained = {
        "flowers-dinov2": ("images", data / "flowers", {}, dinov2, "macro_f1"),
        "flowers-winners": (
            "images",
            data / "flowers",
            {},
            _recipe("flowers") | {"size": 126, "epochs": 3},
            "macro_f1",
        ),
        "contrast-dinov2": ("dicom", contrast, labels, dinov2, "auc"),
        "kidney-dinov2": ("hubmap", fields, tiles, dinov2 | {"epochs": 5}, "dice"),
        "kidney-winners": ("hubmap", fields, tiles, _recipe("hubmap") | {"size": 64, "epochs": 5}, "dice"),
        "comments-winners": (
            *("text", data / "text/validation.csv", comments),
            *(_recipe("toxic") | {"model": _MINILM, "epochs": 1, "batch_size": 32}, "auc"),
        ),
    }
    rows = []
    for name, (kind, source, converting, training, metric) in (tasks | pretrained).items():
        for seed in range(settings.seed, settings.seed + settings.repeats) if name in (settings.only or tasks) else ():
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


def pooling(settings: argparse.Namespace) -> None:
    """Synthetic slides of sixteen real photos, of which one or two may show a sunflower."""
    if not settings.data:
        sys.exit("This needs real data: set SCANSHARD_TEST_DATA.")
    logging.getLogger("scanshard").setLevel(logging.ERROR)
    rows, tiles = [], photo_tiles(settings.data / "flowers", "sunflowers", 112)
    for seed in range(settings.seed, settings.seed + settings.repeats):
        folder = Path(tempfile.mkdtemp(dir=settings.folder))
        witnesses = write_witness_slides(folder / "in", tiles, 160, 112, seed)
        labels = {"labels": folder / "in/labels.csv", "label_column": "diagnosis", "split_column": "split"}
        convert("slides", folder / "in", folder / "dataset", tile=112, tiles="all", **labels)
        scanshard.train(folder / "dataset", folder / "model", model=_DINOV2, by="slide", size=112, seed=seed)
        found = scanshard.predict(folder / "model", folder / "dataset", folder / "predictions")["units"]
        looks = attention_on_witnesses(folder / "dataset", folder / "predictions", witnesses)
        rows.append((seed, *(f"{each:.3f}" for each in (found["auc"], found["mean_of_records"]["auc"], *looks))))
    print_table(("Seed", "AUC", "AUC of the tiles' mean", "Top tile is right", "Attention on the right tiles"), rows)


def heat(settings: argparse.Namespace) -> None:
    """Heat maps of planted discs and lines, from the default model and from five shuffles of its weights."""
    logging.getLogger("scanshard").setLevel(logging.ERROR)
    found, grounds = defaultdict(list), {"plain": None, "blotches": clutter}
    for ground, seed in itertools.product(grounds, range(settings.seed, settings.seed + settings.repeats)):
        folder = Path(tempfile.mkdtemp(dir=settings.folder))
        labels, model = write_planted(folder / "in", 400, seed=seed, ground_of=grounds[ground]), folder / "model"
        convert("images", folder / "in", folder / "dataset", labels=labels, task="multilabel", seed=seed)
        scanshard.train(folder / "dataset", model, seed=seed)
        for each in (model, *(with_shuffled_weights(model, folder / str(at), at) for at in range(5))):
            scanshard.predict(each, folder / "dataset", folder / "out", explain=True)
            found[ground, "trained" if each == model else "shuffled"] += heat_on_findings(folder / "in", folder / "out")
    rows = []
    for names, own in found.items():
        is_on, heights = np.transpose(own)
        peaks = (f"{each:.2f}" for each in np.percentile(heights, (0, 50, 100)))
        rows.append((*names, len(own), f"{is_on.mean():.0%}", *peaks))
    print_table(("Ground", "Weights", "Maps", "Peak on the finding", "Least peak", "Median", "Highest"), rows)
