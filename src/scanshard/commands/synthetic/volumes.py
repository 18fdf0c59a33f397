"""Synthetic abdominal CT as NIfTI, in the Decathlon's layout. Each case has a liver, most with a lesion in it."""

import json

import numpy as np
from numpy.typing import NDArray

from scanshard.formats.volumes.files import as_nifti
from scanshard.formats.volumes.grid import Grid
from scanshard.support import storage


def write_volumes(folder: str, *, cases: int = 20, size: int = 32, seed: int = 0) -> None:
    random = np.random.default_rng(seed)
    for number in range(cases):
        side, thickness = 320 / size * random.uniform(0.9, 1.1), 320 / size * random.choice([1.0, 1.0, 1.5])
        signs = random.choice([-1, 1], 3)  # scanners and converters store their axes either way round
        steps = np.fliplr(np.diag(signs * [thickness, side, side]))
        shape = [round(160 / thickness), size * 3 // 4, size]
        grid = Grid.from_steps(shape, steps, -(np.array(shape) - 1) / 2 @ steps)
        values, mask = _abdomen(random, grid, has_lesion=number % 5 > 0)
        storage.write_bytes(storage.join(folder, f"imagesTr/liver_{number}.nii.gz"), as_nifti(values, grid))
        storage.write_bytes(storage.join(folder, f"labelsTr/liver_{number}.nii.gz"), as_nifti(mask, grid))
    description = {
        "name": "synthetic",
        "modality": {"0": "CT"},
        "labels": {"0": "background", "1": "liver", "2": "lesion"},
    }
    storage.write_text(storage.join(folder, "dataset.json"), json.dumps(description, indent=1))


def _abdomen(random: np.random.Generator, grid: Grid, has_lesion: bool) -> tuple[NDArray[np.int16], NDArray[np.uint8]]:
    places = grid.places(np.moveaxis(np.indices(grid.shape), 0, 3))

    def ellipsoid(
        centre: NDArray[np.float64] | list[float], radii: NDArray[np.float64] | list[float]
    ) -> NDArray[np.bool_]:
        return (((places - centre) / radii) ** 2).sum(axis=3) < 1

    values, mask = np.where(ellipsoid([0, 0, 0], [140, 100, 1000]), -40.0, -1000), np.zeros(grid.shape, np.uint8)
    values[ellipsoid([0, 65, 0], [20, 20, 1000])] = 500  # the spine
    centre = random.normal([-50, -10, 0], 6)  # on the patient's right
    mask[ellipsoid(centre, random.uniform(50, 65, 3))] = 1
    mask[ellipsoid(random.normal(centre, 8), random.uniform(20, 30, 3)) & has_lesion] = 2
    values = np.choose(mask, [values, 110, 30]) + random.normal(0, 15, grid.shape)
    return values.astype(np.int16), mask
