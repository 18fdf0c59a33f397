"""Random changes to a patch that leave its label true.

Nothing is mirrored. A body is not symmetric, and classes that are called 1 and 2 may be the left and the right kidney.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

_WARPED_SHARE = 0.3
_MOST_DEGREES = 15
_MOST_ZOOM = 1.15
_THICK = 2.5  # slices that are so many times thicker than their pixels are only turned within their plane
_VARIED_SHARE = 0.15  # of the patches get each change of intensity


def random_warp(random: Generator, spacing: Sequence[float], may_zoom: bool) -> NDArray[np.float64] | None:
    """A matrix from a patch's voxels to the case's, which turns and zooms in millimetres. Often there is none."""
    from scipy.spatial.transform import Rotation

    if random.random() >= _WARPED_SHARE:
        return None
    sides = np.array(spacing)
    is_thick = sides > _THICK * sides.min()
    angles = (
        random.uniform(-_MOST_DEGREES, _MOST_DEGREES, 3) * (is_thick if is_thick.any() else 1) * (is_thick.sum() < 2)
    )
    zoom = np.where(is_thick, 1, _MOST_ZOOM ** random.uniform(-1, 1) if may_zoom else 1)
    return Rotation.from_rotvec(angles, degrees=True).as_matrix() * zoom * sides / sides[:, None]


def warped(values: NDArray[Any], warp: NDArray[Any], shape: Sequence[int], order: int) -> NDArray[Any]:
    """A patch of this shape from the middle of `values`, whose channels are last. Masks take order 0."""
    from scipy.ndimage import affine_transform

    offset = (np.array(values.shape[:3]) - 1) / 2 - warp @ (np.array(shape) - 1) / 2
    channels = np.moveaxis(values, 3, 0)
    return np.stack([affine_transform(own, warp, offset, shape, order=order, mode="nearest") for own in channels], 3)


def vary_intensities(values: NDArray[np.float32], random: Generator) -> None:
    """Changes normalised values in place, as another scanner might: noise, blur, contrast, brightness and gamma."""
    from scipy.ndimage import gaussian_filter

    for own in np.moveaxis(values, 3, 0):
        noisy, blurred, scaled, shifted, bent = random.random(5) < _VARIED_SHARE
        if blurred:
            own[:] = gaussian_filter(own, random.uniform(0.4, 0.9))
        if noisy:
            own += random.standard_normal(own.shape, np.float32) * random.uniform(0, 0.15)
        if scaled:
            own *= random.uniform(0.75, 1.25)
        if shifted:
            own += random.uniform(-0.2, 0.2)
        if bent and (reach := np.ptp(own)):
            mean, deviation = own.mean(), own.std()
            curved = ((own - own.min()) / reach) ** np.float32(1.4 ** random.uniform(-1, 1))
            own[:] = (curved - curved.mean()) / curved.std() * deviation + mean
