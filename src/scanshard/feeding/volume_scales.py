"""How the intensities of a volume's channel are normalised: by the whole dataset, or by the case's own values."""

import math
from collections.abc import Sequence

import numpy as np
from pydantic import BaseModel

from scanshard.fields.volume import QUANTILES, Volume
from scanshard.shards.volumes import StoredCase
from scanshard.support.errors import ScanshardError

_KEPT_SHARE = 0.005, 0.995  # of the foreground's values, when the dataset sets the scale
_AIR = -4000, -800  # Hounsfield units, with the padding around a CT's field of view


class Scale(BaseModel):
    """How one channel is normalised: it is clipped to a range, and then standardised by a mean and a deviation."""

    low: float
    high: float
    mean: float
    deviation: float
    is_ct: bool = False


def scale_of_case(case: StoredCase, channel: int) -> Scale:
    means, variances = (np.array([row[name][channel] for row in case.rows]) for name in ("mean", "variance"))
    depths = [row["depth"] for row in case.rows]
    mean = np.average(means, weights=depths)
    deviation = math.sqrt(np.average(variances + (means - mean) ** 2, weights=depths))
    return Scale(low=-math.inf, high=math.inf, mean=mean, deviation=deviation or 1)


def scale_of_dataset(field: Volume, cases: Sequence[StoredCase], channel: int) -> Scale:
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
