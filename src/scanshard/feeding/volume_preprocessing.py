"""Chooses the patch, the spacing and the scaling of intensities for a 3-D model, from the data."""

import math
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from scanshard.fields.volume import QUANTILES, Volume
from scanshard.formats.volumes.grid import Grid
from scanshard.formats.volumes.resampling import resample_image
from scanshard.shards.dataset import Dataset
from scanshard.shards.volumes import StoredCase, stored_cases, stored_grid
from scanshard.support.config.validation import sides_in
from scanshard.support.errors import ScanshardError

_VOXELS = {"cpu": 2**17}  # in a patch; any other device takes the next
_VOXELS_ON_AN_ACCELERATOR = 128**3
_KEPT_SHARE = 0.005, 0.995  # of the foreground's values, when the dataset sets the scale
_AIR = -4000, -800  # Hounsfield units, with the padding around a CT's field of view
_LARGEST_SIDE = 1024


class Scale(BaseModel):
    """How one channel is normalised: it is clipped to a range, and then standardised by a mean and a deviation."""

    low: float
    high: float
    mean: float
    deviation: float
    is_ct: bool = False


class VolumePreprocessing(BaseModel):
    """How a volume becomes a 3-D model's input. All sides are in the order of its stored axes: Z, Y, X."""

    input: Literal["volume"] = "volume"
    patch: tuple[int, int, int]
    spacing: tuple[float, float, float]
    keeps_spacing: bool = False  # whether each case is taken at its own spacing, of which `spacing` is the median
    is_whole: bool = False  # whether the patch holds a whole case, as a label from a table needs
    scales: list[Scale | None]  # for each channel; None scales each case by its own values

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.patch, len(self.scales)

    def normalised(self, values: NDArray[Any], case: StoredCase) -> NDArray[np.float32]:
        """Returns any part of the case, normalised. The channels of `values` are last."""
        found = values.astype(np.float32)
        for channel, scale in enumerate(self.scales):
            own, scale = found[..., channel], scale or _scale_of_case(case, channel)
            np.clip(own, scale.low, scale.high, out=own)
            own -= scale.mean
            own /= scale.deviation
        return found

    def whole_view(self, case: StoredCase) -> NDArray[np.float32]:
        """Returns the whole case, centred in one patch. A case that is too large is shrunk to fit."""
        extent = case.grid.spacing * case.grid.shape
        grid = case.grid.upright(
            (np.multiply(self.spacing, max((extent / self.spacing / self.patch).max(), 1))).tolist()
        )
        found, starts = np.zeros(self.shape, np.float32), np.subtract(self.patch, grid.shape) // 2
        box = tuple(slice(start, start + side) for start, side in zip(starts, grid.shape, strict=True))
        found[box] = self.normalised(resampled(case.whole().values, case.grid, grid), case)
        return found


def resampled(values: NDArray[Any], source: Grid, target: Grid) -> NDArray[Any]:
    channels = [resample_image(each, source, target) for each in np.moveaxis(values, 3, 0)]
    return np.stack(channels, axis=3) if channels[1:] else channels[0][..., None]


def _scale_of_case(case: StoredCase, channel: int) -> Scale:
    means, variances = (np.array([row[name][channel] for row in case.rows]) for name in ("mean", "variance"))
    depths = [row["depth"] for row in case.rows]
    mean = np.average(means, weights=depths)
    deviation = math.sqrt(np.average(variances + (means - mean) ** 2, weights=depths))
    return Scale(low=-math.inf, high=math.inf, mean=mean, deviation=deviation or 1)


def _scale_of_dataset(field: Volume, cases: Sequence[StoredCase], channel: int) -> Scale:
    """Computes a scale from the voxels inside the masks. Each case counts the same, whatever its size."""
    values, weights = [], []
    for case in cases:
        rows = [row for row in case.rows if row["quantiles"]]
        sizes = [row.get("mask_pixels") or row["depth"] for row in rows]
        for row, size in zip(rows, sizes, strict=True):
            own = np.reshape(row["quantiles"], (len(QUANTILES), -1))[:, channel]
            values.append((own[1:] + own[:-1]) / 2)
            weights.append(np.diff(QUANTILES) * size / sum(sizes))
    if not values:
        raise ScanshardError("Every training mask is empty, so there is nothing to learn. Check the masks.")
    pooled, shares = np.concatenate(values), np.concatenate(weights)
    low, high = np.quantile(pooled, _KEPT_SHARE, weights=shares, method="inverted_cdf")
    mean = np.average(pooled.clip(low, high), weights=shares)
    deviation = math.sqrt(np.average((pooled.clip(low, high) - mean) ** 2, weights=shares)) or 1
    # The margin keeps a structure of one density from merging with all that is darker or brighter.
    return Scale(
        low=low - deviation, high=high + deviation, mean=mean, deviation=deviation, is_ct=is_ct(field, cases, channel)
    )


def is_ct(field: Volume, cases: Sequence[StoredCase], channel: int) -> bool:
    """A NIfTI file does not name its modality, but only CT has air at about -1,000."""
    if modality := field.modalities[channel]:
        return modality.upper() == "CT"
    lowest = [min(row["lowest"][channel] for row in case.rows) for case in cases]
    return bool(np.mean([_AIR[0] <= each <= _AIR[1] for each in lowest]) > 0.8)


def fitted_patch(shape: Sequence[float], spacing: Sequence[float], voxels: int) -> tuple[int, int, int]:
    """Returns a patch of at most `voxels`, by shortening the side that is longest in millimetres.

    Each side is rounded so that the network can halve it several times.

    >>> fitted_patch([35, 50, 35], [1, 1, 1], 2**17), fitted_patch([40, 512, 512], [5, 0.7, 0.7], 128**3)
    ((32, 48, 32), (32, 256, 256))
    """

    def rounded(side: float) -> int:
        unit = 32 if side >= 128 else 16 if side >= 64 else 8 if side >= 16 else 4
        return max(round(side / unit), 1) * unit

    sides = np.array(shape, float)
    while math.prod(map(rounded, sides)) > voxels:
        sides[(sides * spacing).argmax()] *= 0.98
    z, y, x = map(rounded, sides)
    return z, y, x


def choose_volume_preprocessing(
    dataset: Dataset, splits: Sequence[str], patch: str | None, normalize: str | None, accelerator: str
) -> VolumePreprocessing:
    field, is_whole = dataset.schema.input, dataset.schema.target.feature == "label"
    assert isinstance(field, Volume)
    cases = stored_cases(dataset, splits)
    # Every fold has the same patch, so that their models can be averaged.
    known = [name for name in dataset.manifest.splits if name != "test"] or splits
    grids = list(map(stored_grid, dataset.examples(["case_depth", "height", "width", "affine"], known).to_pylist()))
    spacing = np.array(field.spacing or np.median([grid.spacing for grid in grids], axis=0))
    voxels = _VOXELS.get(accelerator, _VOXELS_ON_AN_ACCELERATOR)
    extent = np.max([grid.spacing * grid.shape for grid in grids], axis=0)
    if patch:
        sides = _given_patch(patch)
    elif is_whole:
        sides = fitted_patch((extent / spacing).tolist(), spacing.tolist(), voxels)
    else:
        sides = fitted_patch(np.median([grid.shape for grid in grids], axis=0).tolist(), spacing.tolist(), voxels)
    by_dataset = [normalize == "dataset" if normalize else is_ct(field, cases, at) for at in range(len(field.channels))]
    return VolumePreprocessing(
        patch=sides,
        spacing=tuple((extent / sides if is_whole else spacing).round(6).tolist()),
        keeps_spacing=field.spacing is None and not is_whole,
        is_whole=is_whole,
        scales=[_scale_of_dataset(field, cases, at) if own else None for at, own in enumerate(by_dataset)],
    )


def _given_patch(text: str) -> tuple[int, int, int]:
    z, y, x = sides = sides_in(text, "patch")
    if any(side % 1 or not 2 <= side <= _LARGEST_SIDE for side in sides):
        raise ScanshardError(f"--patch cannot be '{text}'. Give whole numbers of voxels, from 2 to {_LARGEST_SIDE}.")
    return int(z), int(y), int(x)
