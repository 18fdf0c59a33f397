"""Synthetic images with planted findings and a planted number."""

import json
import shutil
from pathlib import Path

import google_crc32c
import numpy as np
from PIL import Image

from tests.support import dicom, read_csv, save, write_csv

FINDINGS = ["nodule", "line", "patch"]


def planted(random, findings, radius=0.0, side=64, ground=110):
    """Grey values: a bright disc, a dark line and a striped patch as `findings` say, and a blob of the radius."""
    y, x = np.mgrid[:side, :side]
    picture = ground + random.normal(0, 8, (side, side))
    (y0, x0), (y1, x1), (y2, x2) = random.integers(14, side - 14, (3, 2))
    picture[np.hypot(y - side / 2 - random.normal(0, 3), x - side / 2 - random.normal(0, 3)) < radius] += 60
    if "patch" in findings:
        picture += 45 * (-1) ** (x // 2) * ((abs(y - y2) < 6) & (abs(x - x2) < 6))
    if "line" in findings:
        picture[(abs(y - y1) < 2) & (abs(x - x1) < 11)] = 25
    if "nodule" in findings:
        picture[np.hypot(y - y0, x - x0) < 4] = 235
    return picture.clip(0, 255).astype(np.uint8)


def write_planted(folder, count, *, kind="images", findings=True, number=False, each=1, seed=0, ground_of=None):
    """Writes `each` images for each patient, and a labels.csv with a column for each finding or for `radius_um`.

    `ground_of(random)` gives what lies behind the findings, if that is not to be plain.
    """
    random, folder = np.random.default_rng(seed), Path(folder)
    rows = [["file", "patient_id", *FINDINGS * findings, *["radius_um"] * number]]
    for patient in range(count):
        present = [name for name in FINDINGS if findings and random.random() < 0.35]
        radius = random.uniform(5, 20) * number
        for copy in range(each):
            name, pixels = (
                f"s{seed}p{patient}-{copy}.{'dcm' if kind == 'dicom' else 'png'}",
                planted(random, present, radius, ground=ground_of(random) if ground_of else 110),
            )
            folder.mkdir(parents=True, exist_ok=True)
            if kind == "dicom":
                ids = {"PatientID": f"S{seed}P{patient}", "SeriesInstanceUID": f"1.2.{patient}.{copy // 2}"}
                save(dicom(pixels, Modality="DX", **ids), folder / name)
            else:
                Image.fromarray(pixels).save(folder / name)
            cells = [*[int(each in present) for each in FINDINGS] * findings, *[round(700 * radius, 1)] * number]
            rows.append([name, f"S{seed}P{patient}", *cells])
    return write_csv(folder / "labels.csv", rows)


def clutter(random):
    """Blotches of other greys than the findings'."""
    return np.asarray(Image.fromarray(random.integers(60, 190, (8, 8), np.uint8)).resize((64, 64), Image.BILINEAR))


def heat_on_findings(source, predictions):
    """For each explained disc or line: whether the peak of its map is within 5 pixels of it, and the peak's height."""
    found, labels = (
        np.load(predictions / "explanations.npz"),
        {row["file"]: row for row in read_csv(source / "labels.csv")},
    )
    results = []
    for id, heats in zip(found["ids"], found["heat"], strict=True):
        pixels = np.asarray(Image.open(source / id))
        for name, value in (("nodule", 235), ("line", 25)):
            if labels[id][name] == "1":
                heat = heats[list(found["names"]).index(name)]
                peak = (np.array(np.unravel_index(heat.argmax(), heat.shape)) + 0.5) * len(pixels) / len(heat)
                results.append((np.linalg.norm(np.argwhere(pixels == value) - peak, axis=1).min() < 5, heat.max()))
    return results


def with_shuffled_weights(model, copy, seed):
    """A copy of a model in which each layer keeps its values, in a random order."""
    import keras

    shutil.copytree(model, copy)
    network, random = keras.saving.load_model(copy / "model.keras"), np.random.default_rng(seed)
    network.set_weights([random.permutation(each.ravel()).reshape(each.shape) for each in network.get_weights()])
    network.save(copy / "model.keras")
    checksum = {"network_crc32c": google_crc32c.value((copy / "model.keras").read_bytes())}
    (copy / "model.json").write_text(json.dumps(json.loads((copy / "model.json").read_text()) | checksum))
    return copy
