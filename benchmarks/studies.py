"""Inputs of every kind for the table of features, in any amount. They are cut from real data if there is any."""

import io
from collections.abc import Callable, Iterator
from pathlib import Path

import imagecodecs
import numpy as np
import pydicom

from benchmarks import workloads
from scanshard.formats.tables import write_table
from tests.volume_support import affine_of, write_nifti

SLICES_PER_PATIENT = 20


def scans(folder: Path, data: Path | None, count: int) -> None:
    """CT slices in a folder for each patient, with a class, three findings and a number in `labels.csv`."""
    plain, patients = workloads.ct_files(data), range(count // SLICES_PER_PATIENT)
    for number in range(count):
        dataset = pydicom.dcmread(io.BytesIO(workloads.numbered(plain[number % len(plain)], number)))
        dataset.PatientID = dataset.PatientName = f"P{(patient := number // SLICES_PER_PATIENT)}"
        for kind, (name, own) in enumerate({"Study": patient, "Series": patient, "SOP": number}.items(), 1):
            setattr(dataset, f"{name}InstanceUID", f"2.25.{kind}.{own}")
        dataset.FrameOfReferenceUID = f"2.25.4.{patient}"
        (folder / dataset.PatientID).mkdir(exist_ok=True)
        dataset.save_as(folder / dataset.PatientID / f"{number}.dcm")
    rows = ((f"P{at}", at % 2, at % 2, at // 2 % 2, at // 4 % 2, 30 + at % 50 + 0.5) for at in patients)
    write_table(str(folder / "labels.csv"), ("PatientID", "label", "mass", "fluid", "air", "age"), rows)


def _crops(data: Path | None, count: int, side: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    fields, random = workloads.fields(data), np.random.default_rng(side)
    for number in range(count):
        top, left = random.integers(960 - side), random.integers(1920 - side)
        pixels, mask = (each[top : top + side, left : left + side].copy() for each in fields[number % len(fields)])
        pixels[0, :4, 0] = list(number.to_bytes(4))
        yield pixels, mask


def photos(folder: Path, data: Path | None, count: int) -> None:
    """Small pictures, with five classes in `few.csv` and a thousand in `many.csv`."""
    for number, (pixels, _) in enumerate(_crops(data, count, 48)):
        (folder / f"{number}.png").write_bytes(imagecodecs.png_encode(pixels))
    for name, classes in (("few", 5), ("many", 1000)):
        rows = ((f"{number}.png", f"c{number % classes}") for number in range(count))
        write_table(str(folder / f"{name}.csv"), ("image", "label"), rows)


def pictures(folder: Path, data: Path | None, count: int) -> None:
    for number, (pixels, mask) in enumerate(_crops(data, count, 256)):
        for name, values in (("images", pixels), ("masks", mask * np.uint8(255))):
            (folder / name).mkdir(exist_ok=True)
            (folder / name / f"{number}.png").write_bytes(imagecodecs.png_encode(values))


def volumes(folder: Path, data: Path | None, count: int) -> None:
    z, y, x = np.ogrid[-1:1:48j, -1:1:96j, -1:1:96j]
    for number, (pixels, _) in enumerate(_crops(data, count, 96)):
        mask = np.add(*((z**2 + y**2 + x**2 < reach) for reach in (0.3, 0.1)), dtype=np.uint8)
        noise = np.random.default_rng(number).integers(20, size=mask.shape)
        for name, values in (("image", (pixels[..., 1] + 60 * mask + noise).astype("i2")), ("mask", mask)):
            write_nifti(folder / f"case{number}" / f"{name}.nii.gz", values.T, affine_of(np.diag([1.0, 1, 1])))


def slides(folder: Path, data: Path | None, count: int) -> None:
    workloads.scanner_slides(folder, data, count, 1920)
    rows = ((f"slide{number}", number % 2) for number in range(count))
    write_table(str(folder / "labels.csv"), ("slide", "label"), rows)


def texts(folder: Path, data: Path | None, count: int) -> None:
    """Synthetic words, in texts whose lengths vary as those of comments do."""
    random = np.random.default_rng(0)
    words = np.array(["".join(random.choice(list("etaoinshr"), random.integers(2, 6))) for _ in range(5000)])
    lengths = random.lognormal(3, 0.9, count).astype(int) + 3
    rows = ((at, " ".join(words[random.zipf(1.3, length) % 5000]), at % 2) for at, length in enumerate(lengths))
    write_table(str(folder / "texts.csv"), ("id", "text", "label"), rows)


USUAL: dict[str, tuple[Callable[[Path, Path | None, int], object], int]] = {
    "scans": (scans, 300),
    "rsna": (workloads.slices, 750),
    "photos": (photos, 3000),
    "pictures": (pictures, 100),
    "volumes": (volumes, 6),
    "slides": (slides, 10),
    "hubmap": (lambda folder, data, count: workloads.slides(folder, data, 2, 3840, 960 * count), 3),
    "texts": (texts, 2000),
    "notes": (texts, 40),
}


def made(folder: Path, data: Path | None, name: str, times: int) -> Path:
    """So many `times` the usual amount of one study."""
    own, (write, usual) = folder / f"studies-{times}" / name, USUAL[name]
    if not (done := own.with_suffix(".done")).exists():
        own.mkdir(parents=True, exist_ok=True)
        write(own, data, usual * times)
        done.touch()
    return own
