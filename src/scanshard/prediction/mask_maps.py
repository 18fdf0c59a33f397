"""Packs a predicted mask with its truth and a picture, to be stored until the results are written."""

import io
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from isal import isal_zlib
from numpy.typing import NDArray

from scanshard.prediction.ensemble import Member


@dataclass(frozen=True)
class MaskMap:
    """A prediction, its truth and its picture. A case's masks are on the source's grid, in the model's classes.

    For a slide's tile, `predicted` is a plane of probabilities for each class, in 256 steps, or the tile's outputs.
    """

    predicted: NDArray[Any]
    truth: NDArray[np.uint8] | None
    picture: bytes  # for the report

    def packed(self) -> bytes:
        content = io.BytesIO()
        for array in (np.frombuffer(self.picture, np.uint8), self.predicted, self.truth):
            if array is not None:
                np.save(content, array)
        return isal_zlib.compress(content.getbuffer(), 1)

    @classmethod
    def unpacked(cls, packed: bytes) -> Self:
        content = io.BytesIO(whole := isal_zlib.decompress(packed))
        picture, predicted = np.load(content), np.load(content)
        return cls(predicted, np.load(content) if content.tell() < len(whole) else None, picture.tobytes())


def as_output(values: NDArray[Any], member: Member) -> NDArray[Any] | bytes:
    """Outputs with embeddings for pooling are packed, so that they can be read one unit at a time."""
    return MaskMap(values, None, b"").packed() if member.pooling else values
