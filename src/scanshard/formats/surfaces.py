"""Distances between the surfaces of two masks, in two dimensions or three."""

from typing import Any

import numpy as np
from numpy.typing import NDArray


def surface_distances(first: NDArray[np.bool_], second: NDArray[np.bool_], steps: NDArray[Any]) -> tuple[float, float]:
    """The mean distance from a voxel on either surface to the other surface, and the 95th percentile of those.

    `steps` has a row for each axis. Neither mask may be empty.

    >>> surface_distances(np.array([[1, 0, 0]], bool), np.array([[0, 0, 1]], bool), np.diag([1, 2.5]))
    (5.0, 5.0)
    """
    from scipy.ndimage import binary_erosion
    from scipy.spatial import KDTree

    own, other = (np.argwhere(mask & ~binary_erosion(mask)) @ steps for mask in (first, second))
    distances = np.concatenate([KDTree(other).query(own)[0], KDTree(own).query(other)[0]])
    return float(distances.mean()), float(np.percentile(distances, 95))
