"""95% confidence intervals. They resample whole groups, since one patient's records are not independent."""

from collections.abc import Iterable, Iterator
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Interval: TypeAlias = tuple[float, float]

_RESAMPLES = 200
_LEAST_GROUPS = 5
_Z = 1.959964


def resampled_weights(groups: NDArray[Any]) -> Iterator[NDArray[np.int64]]:
    """Yields how often each record is drawn, for each resample. Yields nothing if there are too few groups."""
    names, members = np.unique(groups, return_inverse=True)
    random = np.random.default_rng(0)
    for _ in range(_RESAMPLES if len(names) >= _LEAST_GROUPS else 0):
        yield np.bincount(random.integers(0, len(names), len(names)), minlength=len(names))[members]


def middle(values: Iterable[float]) -> Interval | None:
    """Returns the range of the middle 95% of the finite values, or None if there are none."""
    finite = [value for value in values if np.isfinite(value)]
    return (float(np.percentile(finite, 2.5)), float(np.percentile(finite, 97.5))) if finite else None


def widened(interval: Interval, share: float, groups: NDArray[Any]) -> Interval:
    """Widens a proportion's interval to at least Wilson's. `groups` has the group of each record in its denominator.

    Resampling alone is too sure near 0 and 1: three hits out of three would give 1.0 to 1.0.
    """
    count = len(set(groups)) if share in (0, 1) else len(groups)
    centre = share + _Z**2 / (2 * count)
    reach = _Z * (share * (1 - share) / count + _Z**2 / (4 * count**2)) ** 0.5
    low, high = ((centre + sign * reach) / (1 + _Z**2 / count) for sign in (-1, 1))
    return max(min(interval[0], low), 0.0), min(max(interval[1], high), 1.0)
