"""Synthetic stained slides in the HuBMAP competition's layout. Round dark bodies stand for glomeruli."""

import io
import json
from typing import Any

import numpy as np
import tifffile
from numpy.typing import NDArray
from PIL import Image

from scanshard.formats.runs import Runs
from scanshard.formats.tables import write_table
from scanshard.support import storage

_GLASS, _TISSUE, _GLOMERULUS = (242, 242, 244), (222, 160, 195), (150, 90, 170)
_PIXELS_PER_GLOMERULUS = 30_000


def tissue_field(
    random: np.random.Generator, height: int, width: int, margin: int = 60
) -> tuple[NDArray[np.uint8], NDArray[np.bool_]]:
    """A picture and its mask, with bare glass around the edge."""

    def texture(grain: int) -> NDArray[Any]:
        coarse = random.normal(size=(height // grain + 2, width // grain + 2)).astype(np.float32)
        return np.asarray(Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC))[..., None]

    y, x = np.ogrid[:height, :width]
    mask = np.zeros((height, width), bool)
    for _ in range(max(height * width // _PIXELS_PER_GLOMERULUS, 1)):
        centre, radii = (
            random.uniform(margin + 30, (height - margin - 30, width - margin - 30)),
            random.uniform(16, 30, 2),
        )
        mask |= ((y - centre[0]) / radii[0]) ** 2 + ((x - centre[1]) / radii[1]) ** 2 < 1
    picture = np.where(mask[..., None], _GLOMERULUS + 22 * texture(3), _TISSUE + 16 * texture(14))
    picture[(y < margin) | (y >= height - margin) | (x < margin) | (x >= width - margin)] = _GLASS
    return (picture + random.normal(0, 3, picture.shape)).clip(0, 255).astype(np.uint8), mask


def write_hubmap(
    folder: str, *, slides: int = 5, test_slides: int = 1, height: int = 600, width: int = 800, seed: int = 0
) -> None:
    random = np.random.default_rng(seed)
    masks, tests, information = [], [], []
    for number in range(slides + test_slides):
        id, split = random.bytes(5).hex()[:9], "train" if number < slides else "test"
        picture, mask = tissue_field(random, height, width)
        content = io.BytesIO()
        tifffile.imwrite(content, picture, tile=(128, 128), compression="zlib", photometric="rgb")
        storage.write_bytes(storage.join(folder, split, f"{id}.tiff"), content.getvalue())
        cortex = {
            "type": "Polygon",
            "coordinates": [[[0, 0], [width * 0.8, 0], [width * 0.8, height], [0, height], [0, 0]]],
        }
        anatomy = [{"type": "Feature", "geometry": cortex, "properties": {"classification": {"name": "Cortex"}}}]
        storage.write_text(storage.join(folder, split, f"{id}-anatomical-structure.json"), json.dumps(anatomy))
        information.append((f"{id}.tiff", width, height, 70_000 + number))
        if split == "train":
            masks.append((id, Runs.of_columns(mask.T).text()))
        else:
            tests.append((id, ""))
    write_table(storage.join(folder, "train.csv"), ("id", "encoding"), masks)
    write_table(storage.join(folder, "sample_submission.csv"), ("id", "predicted"), tests)
    columns = ("image_file", "width_pixels", "height_pixels", "patient_number")
    write_table(storage.join(folder, "HuBMAP-20-dataset_information.csv"), columns, information)
