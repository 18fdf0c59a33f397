"""Synthetic studies of every kind that has a case table."""

import zlib
from pathlib import Path

import imagecodecs
import numpy as np

import scanshard
from scanshard.shards.conversion import write_case_table
from scanshard.shards.inputs import Listing
from scanshard.support.config.options import ConvertOptions
from scanshard.support.config.validation import parse_options
from tests.slide_support import square, tissue, write_geojson, write_slide
from tests.support import SerialExecutor, dicom, index, noise, read_csv, save, write_csv
from tests.volume_support import write_nifti

ENDINGS = {"images": ".png", "dicom": ".dcm", "volumes": ".nii.gz", "slides": ".tif", "hubmap": ".tif"}
TILED = {"tile": 32, "tiles": "all"}


def options_for(kind):
    return TILED if kind in ("slides", "hubmap") else {}


def write_image(kind, path, seed=None, **header):
    """Each name gives other pixels, unless a seed is given."""
    path, seed = Path(path), zlib.crc32(str(path).encode()) if seed is None else seed
    path.parent.mkdir(parents=True, exist_ok=True)
    if kind == "images":
        path.write_bytes(imagecodecs.png_encode(noise((32, 32), seed, 256, np.uint8)))
    elif kind == "dicom":
        save(dicom(noise((32, 32), seed), **header), path)
    elif kind == "volumes":
        write_nifti(path, noise((6, 6, 4), seed, dtype=np.int16))
    else:
        write_slide(path, tissue(32, 32, seed))


def write_mask(kind, stem, side=8):
    """Returns its path."""
    Path(stem).parent.mkdir(parents=True, exist_ok=True)
    if kind == "slides":
        write_geojson(path := Path(f"{stem}.geojson"), ("Tumor", square(0, 0, side, side)))
    elif kind == "volumes":
        write_nifti(path := Path(f"{stem}.nii.gz"), (np.arange(144) < side).reshape(6, 6, 4).astype(np.uint8))
    else:
        mask = np.zeros((32, 32), np.uint8)
        mask[:side, :side] = 255
        (path := Path(f"{stem}.png")).write_bytes(imagecodecs.png_encode(mask))
    return path


def write_cases(kind, source, table, **options):
    """As `scanshard.write_cases`, without worker processes. Returns the rows."""
    checked = parse_options(ConvertOptions, options)
    write_case_table(kind, Listing.of(str(source), str(table), bool, checked), str(table), checked, SerialExecutor())
    return read_csv(table)


def save_rows(table, rows):
    return write_csv(table, [list(rows[0]), *([row.get(name, "") for name in rows[0]] for row in rows)])


def splits_by_case(dataset):
    scanshard.verify(dataset)
    return {row.get("slide") or row.get("case") or row["id"]: row["split"] for row in index(dataset)}
