"""A small synthetic study for each task and family of models, trained for a moment."""

from typing import NamedTuple

import numpy as np
from PIL import Image

import scanshard
from scanshard.commands.synthetic.ct import write_rsna
from scanshard.commands.synthetic.slides import write_hubmap
from scanshard.commands.synthetic.volumes import write_volumes
from tests.planted import write_planted
from tests.slide_support import square, tissue, write_geojson, write_slide, write_witness_slides
from tests.support import convert, write_comments, write_csv, write_photos, write_scans
from tests.tiny_transformers import write_roberta, write_vit
from tests.volume_support import scan, write_nifti


class Study(NamedTuple):
    source: object
    dataset: object
    model: object
    raw: dict  # the options that give `predict` the source's truth


def scans(source):
    write_scans(source, patients=20, shape=(24, 24))
    return "dicom", {"labels": source / "labels.csv", "validation": 0.4}


def photos(source):
    write_photos(source)
    return "images", {}


def findings(source):
    return "images", {"labels": write_planted(source, 24), "task": "multilabel"}


def numbers(source):
    return "images", {"labels": write_planted(source, 16, findings=False, number=True), "task": "regression"}


def texts(source):
    write_comments(source / "train.csv", 60)
    return "text", {"tokenizer": write_roberta(source.parent / "roberta") / "tokenizer.json", "max_tokens": 16}


def picture_masks(source):
    for number in range(8):
        mask = np.zeros((40, 48), np.uint8)
        mask[number : number + 16, 8:30] = 1
        for folder, pixels in (("images", mask * 150 + tissue(40, 48, number)[..., 0] // 2), ("masks", mask)):
            (source / folder).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(source / folder / f"case{number}.png")
    return "images", {}


def volumes(source):
    write_volumes(str(source), cases=5, size=16)
    return "volumes", {}


def labelled_volumes(source):
    for number in range(8):
        write_nifti(source / f"case{number}.nii.gz", scan(number) + 900 * (number % 2))
    rows = [("file", "label"), *((f"case{number}.nii.gz", number % 2) for number in range(8))]
    return "volumes", {"labels": write_csv(source / "labels.csv", rows)}


def labelled_slides(source):
    write_witness_slides(source, lambda random, found, _: tissue(32, 32, random.integers(10**6)) // (1 + found), 10, 32)
    return "slides", {"labels": source / "labels.csv", "tile": 32, "tiles": "all"}


def outlined_slides(source):
    for number in range(4):
        pixels = tissue(96, 96, number)
        pixels[20:60, 30:70] //= 3
        write_slide(source / f"s{number}.tif", pixels)
        write_geojson(source / f"s{number}.geojson", ("tumour", square(30, 20, 70, 60)))
    return "slides", {"tile": 32, "tiles": "all"}


def hubmap(source):
    write_hubmap(str(source), slides=3, height=256, width=320)
    return "hubmap", {"tile": 64}


def rsna(source):
    write_rsna(str(source), exams=8, test_exams=2, slices=5, size=32)
    return "rsna", {}


VIT, ROBERTA = object(), object()
STUDIES = {
    "classes": (scans, {}),
    "folds": (scans, {}),
    "series": (scans, {"by": "patient"}),
    "photos": (photos, {"model": "efficientnetb0", "weights": "none", "size": 32}),
    "transformer": (photos, {"model": VIT}),
    "frozen transformer": (photos, {"model": VIT, "freeze": True}),
    "own model": (photos, {"model": "tests.custom_model:tiny"}),
    "findings": (findings, {"model": "resnet50", "weights": "none", "size": 32}),
    "numbers": (numbers, {}),
    "text": (texts, {}),
    "text transformer": (texts, {"model": ROBERTA}),
    "masks": (picture_masks, {"epochs": 20}),
    "transformer masks": (picture_masks, {"model": VIT, "size": 36, "epochs": 10}),
    "volume": (volumes, {}),
    "volume classes": (labelled_volumes, {}),
    "pooled slides": (labelled_slides, {"by": "slide"}),
    "slide masks": (outlined_slides, {"epochs": 10}),
    "hubmap": (hubmap, {"epochs": 10}),
    "exams": (rsna, {"model": "rsna-cnn", "exams": '{"epochs": 2}'}),
}


def trained(name, folder):
    write, options = STUDIES[name]
    source, dataset, model = folder / "source", folder / "dataset", folder / "model"
    kind, converting = write(source)
    convert(kind, source, dataset, **converting | ({"folds": 2, "validation": None} if name == "folds" else {}))
    options = {"epochs": 2} | options
    if options.get("model") in (VIT, ROBERTA):
        options["model"] = write_vit(folder / "vit") if options["model"] is VIT else folder / "roberta"
    for fold in range(2) if name == "folds" else [None]:
        scanshard.train(dataset, model if fold is None else model / f"fold{fold}", fold=fold, **options)
    return Study(source, dataset, model, {"labels": converting["labels"]} if "labels" in converting else {})
