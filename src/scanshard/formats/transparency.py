"""Lays a picture of any depth on white."""

from typing import Any

import numpy as np
from numpy.typing import NDArray


def on_white(colours: NDArray[Any], alpha: NDArray[Any], white: int, *, is_premultiplied: bool = False) -> NDArray[Any]:
    """
    >>> on_white(np.array([100, 100, 100]), np.array([0, 51, 255]), 255).tolist()
    [255, 224, 100]
    """
    opacity = alpha / white
    blended = (colours if is_premultiplied else colours * opacity) + white * (1 - opacity)
    rounded: NDArray[Any] = np.rint(np.minimum(blended, white))
    return rounded.astype(colours.dtype)
