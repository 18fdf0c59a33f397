"""Synthetic chest CT exams in the RSNA competition's layout. A planted dark clot in a bright artery is the finding."""

import io
from collections.abc import Sequence
from typing import Any

import numpy as np
import pydicom
from numpy.typing import NDArray
from pydicom import uid
from pydicom.dataset import Dataset, FileMetaDataset

from scanshard.formats.tables import write_table
from scanshard.sources.rsna_tables import EXAM_LABELS, ID_COLUMNS, SLICE_LABEL
from scanshard.support import storage

_ARTERIES = {"rightsided_pe": (-0.42, 0.0), "central_pe": (0.0, -0.3), "leftsided_pe": (0.42, 0.0)}


def write_rsna(
    folder: str, *, exams: int = 40, test_exams: int = 4, slices: int = 12, size: int = 64, seed: int = 0
) -> None:
    random = np.random.default_rng(seed)
    for split, count in (("train", exams), ("test", test_exams)):
        rows = []
        for number in range(count):
            study, series = random.bytes(6).hex(), random.bytes(6).hex()
            labels = _exam_labels(random, positive=number % 2 == 0)
            length = random.integers(max(slices // 3, 1), slices * 2 // 3 + 2)
            first = random.integers(0, max(slices - int(length), 0) + 1)
            scale = random.uniform(0.9, 1.05)
            for position in random.permutation(slices):
                image = random.bytes(6).hex()
                clots = [name for name in _ARTERIES if labels[name] and first <= position < first + length]
                pixels = chest_slice(random, size, scale, clots, large_heart=bool(labels["rv_lv_ratio_gte_1"]))
                content = ct_file(pixels, study, series, image, z=-2.5 * position)
                storage.write_bytes(storage.join(folder, split, study, series, f"{image}.dcm"), content)
                rows.append([study, series, image, int(bool(clots)), *labels.values()])
        header = (*ID_COLUMNS, SLICE_LABEL, *EXAM_LABELS) if split == "train" else ID_COLUMNS
        if rows:
            write_table(storage.join(folder, f"{split}.csv"), header, (row[: len(header)] for row in rows))


def _exam_labels(random: np.random.Generator, positive: bool) -> dict[str, int]:
    on = {"negative_exam_for_pe"}
    if positive:
        places = random.choice(list(_ARTERIES), random.integers(1, 4), replace=False)
        on = {*places, random.choice(["rv_lv_ratio_gte_1", "rv_lv_ratio_lt_1"])}
    return {name: int(name in on) for name in EXAM_LABELS}


def chest_slice(
    random: np.random.Generator, size: int, scale: float = 1.0, clots: Sequence[str] = (), *, large_heart: bool = False
) -> NDArray[np.int16]:
    """Hounsfield units."""
    y, x = np.mgrid[-1 : 1 : size * 1j, -1 : 1 : size * 1j] / scale
    pixels = np.full((size, size), -1000.0)

    def paint(value: float, centre: tuple[float, float], width: float, height: float) -> None:
        pixels[((x - centre[0]) / width) ** 2 + ((y - centre[1]) / height) ** 2 < 1] = value

    paint(40, (0, 0), 0.92, 0.78)
    paint(-820, (-0.45, 0), 0.33, 0.55)
    paint(-820, (0.45, 0), 0.33, 0.55)
    paint(700, (0, 0.6), 0.11, 0.11)
    paint(170, (0, 0.18), *((0.27, 0.24) if large_heart else (0.15, 0.14)))
    for name, centre in _ARTERIES.items():
        moved = (centre[0] + random.normal(0, 0.015), centre[1] + random.normal(0, 0.015))
        paint(random.uniform(330, 400), moved, 0.17, 0.17)
        if name in clots:
            paint(-20, moved, 0.1, 0.1)
    return np.maximum(pixels + random.normal(0, 15, pixels.shape), -1024).astype(np.int16)


def ct_file(hounsfield: NDArray[Any], study: str, series: str, image: str, z: float) -> bytes:
    """A slice as RSNA publishes it: 12-bit values, hashes for UIDs, and no patient."""
    dataset = Dataset()
    dataset.file_meta = FileMetaDataset()
    dataset.file_meta.MediaStorageSOPClassUID = uid.CTImageStorage
    dataset.file_meta.MediaStorageSOPInstanceUID = uid.generate_uid(entropy_srcs=[image])
    dataset.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian
    dataset.preamble = bytes(128)
    dataset.set_pixel_data(
        (hounsfield + 1024).clip(0, 4095).astype(np.uint16), "MONOCHROME2", 12, generate_instance_uid=False
    )
    for keyword, value in zip(ID_COLUMNS, (study, series, image), strict=True):
        dataset.add(pydicom.DataElement(keyword, "UI", value, validation_mode=pydicom.config.IGNORE))
    dataset.SOPClassUID, dataset.Modality, dataset.Manufacturer = uid.CTImageStorage, "CT", "synthetic"
    dataset.ImagePositionPatient, dataset.ImageOrientationPatient = [-175, -175, float(z)], [1, 0, 0, 0, 1, 0]
    dataset.SliceThickness, dataset.RescaleSlope, dataset.RescaleIntercept = 2.5, 1, -1024
    content = io.BytesIO()
    dataset.save_as(content)
    return content.getvalue()
