"""The folders that the manual's pages begin with, written into the working folder."""

import shutil
from pathlib import Path

import imagecodecs
import numpy as np

from scanshard.commands.synthetic.volumes import write_volumes
from tests.slide_support import square, tissue, write_geojson, write_slide
from tests.support import (
    ROOT,
    dicom,
    naive_rle,
    noise,
    read_csv,
    save,
    write_csv,
    write_kidney_fields,
    write_photos,
    write_scans,
)


def real_scans(real):
    shutil.copytree(real / "dicom-labelled/ct-contrast", "scans")
    shutil.copytree(real / "ct-series/lidc-idri/LIDC-IDRI-0003", "new-scans/LIDC-IDRI-0003")


def real_volumes(real):
    shutil.copytree(real / "volumes/hippocampus", "hippocampus")
    (unlabelled,) = (
        path for path in Path("hippocampus/images").iterdir() if not Path("hippocampus/labels", path.name).exists()
    )
    Path("new-scans").mkdir()
    shutil.copy(unlabelled, "new-scans/scan.nii.gz")


def real_slides(real):
    write_kidney_fields(real, Path("kidney"))
    Path("new-slides").mkdir()
    Path("kidney/R22C5.tiff").rename("new-slides/R22C5.tiff")
    Path("kidney/R22C5.json").unlink()


def real_sites(real):
    real_scans(real)
    rows = read_csv("scans/labels.csv")
    Path("site-b").mkdir()
    for folder, maker in (("scans", "SIEMENS"), ("site-b", "GE MEDICAL SYSTEMS")):
        own = [row for row in rows if row["manufacturer"] == maker]
        write_csv(f"{folder}/labels.csv", [list(rows[0]), *(row.values() for row in own)])
        for row in own:
            Path("scans", row["file"]).rename(Path(folder, row["file"]))


def sites():
    scans()
    shutil.copytree("scans", "site-b")


def arrays(_=None):
    shutil.copy(ROOT / "examples/custom.py", ".")
    for patient in range(30):
        folder = Path(f"arrays/{patient % 3}/patient{patient}")
        folder.mkdir(parents=True)
        for number, name in enumerate("ab"):
            pixels = noise((8, 8), 2 * patient + number, 128, np.uint8)
            pixels[patient % 3 * 2 : patient % 3 * 2 + 3] += 100
            np.save(folder / f"{name}.npy", pixels)


def scans():
    rows = [(row["file"], row["label"]) for row in read_csv(write_scans(Path("scans")))]
    write_csv("scans/labels.csv", [("file", "contrast"), *rows])
    write_scans(Path("new-scans"), patients=1).unlink()


def synthetic_scans(_=None):
    write_scans(Path("scans"))


def volumes(folder="hippocampus"):
    write_volumes(folder, cases=4, size=8)
    Path("new-scans").mkdir(exist_ok=True)
    shutil.copy(min(Path(folder, "imagesTr").iterdir()), "new-scans/scan.nii.gz")


def slides(folder="kidney", names=("Tumor", "Stroma")):
    for seed in range(3):
        write_slide(Path(f"{folder}/{seed}.tif"), tissue(128, 128, seed))
        shapes = square(10, 10, 60, 60), square(70, 20, 120, 100), square(30, 30, 40, 40)
        write_geojson(Path(f"{folder}/{seed}.geojson"), *zip(names, shapes, strict=False))
    write_slide(Path("new-slides/a.tif"), tissue(128, 128, 9))


def everything():
    """For the pages of details, which share one folder."""
    write_scans(Path("scans"))
    write_photos(Path("flowers"), 4)
    write_volumes("ct", cases=4, size=8)
    cases = sorted(path.name for path in Path("ct/imagesTr").iterdir())
    write_csv("ages.csv", [("file", "age"), *zip(cases, (31.5, 48, 62, 77), strict=False)])
    slides("camelyon", ("_0", "_1", "_2"))
    for seed in range(10):
        write_slide(Path(f"tcga/s{seed}.tif"), tissue(448, 448, seed))
    write_csv("clinical.csv", [("slide", "subtype"), *((f"s{seed}", "AB"[seed % 2]) for seed in range(10))])
    mask, runs = np.zeros((16, 16), np.uint8), [("ImageId", "EncodedPixels")]
    mask[4:9, 5:12] = 1
    for number in range(5):
        for name, pixels in (("images", noise((16, 16, 3), number, 256, np.uint8)), ("masks", mask)):
            Path("glands", name).mkdir(parents=True, exist_ok=True)
            Path(f"glands/{name}/{number}.png").write_bytes(imagecodecs.png_encode(pixels))
        save(dicom(noise(seed=number), Modality="CR", PatientID=f"P{number}"), f"films/film{number}.dcm")
        runs.append((f"film{number}", naive_rle(mask)))
    write_csv("train-rle.csv", runs)


def nothing(_=None):
    pass


# By page: the data that its output is from, and small synthetic data that lets its commands run quickly.
REAL = {
    "classify": real_scans,
    "cases": synthetic_scans,
    "volumes": real_volumes,
    "slides": real_slides,
    "reading": real_scans,
    "cloud": nothing,
    "competitions": nothing,
    "notebooks": real_scans,
    "handing-on": real_sites,
    "extending": arrays,
}
SMALL = REAL | {"classify": scans, "volumes": volumes, "slides": slides, "reading": scans, "notebooks": scans}
SMALL["handing-on"] = sites
