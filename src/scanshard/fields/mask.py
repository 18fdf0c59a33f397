"""A mask in which each pixel is on or off, as the kind `hubmap` writes it."""

from typing import Any, ClassVar, Literal

import numpy as np
from numpy.typing import NDArray

from scanshard.fields.base import Features, Parsed
from scanshard.fields.classes import BINARY_CLASSES, Indexed

SLIDES = "slides.json"  # the attachment that holds each slide's size and its full-resolution mask


class Mask(Indexed):
    """A mask of the image's size, in which 0 is background. The record's label says whether any pixel is on."""

    task: Literal["mask"] = "mask"
    names: list[str] = BINARY_CLASSES

    feature: ClassVar[str] = "mask"

    @staticmethod
    def encode(mask: NDArray[Any] | None) -> tuple[Features, dict[str, Any]]:
        """Returns the record's features and its columns in the index. A test tile has no mask."""
        if mask is None:
            return {}, {"mask_pixels": None}
        return {"mask": mask.astype(np.uint8, copy=False).tobytes()}, {"mask_pixels": int(np.count_nonzero(mask))}

    def decode(self, record: Parsed) -> NDArray[np.uint8]:
        return stored_mask(record)

    def describe(self) -> str:
        return "a mask"


def stored_mask(record: Parsed) -> NDArray[np.uint8]:
    """Returns a record's mask, with one channel. A record that has no mask gives zeros."""
    shape = [*(record[name][0] for name in ("depth", "height", "width") if name in record), 1]
    return np.frombuffer(record["mask"][0], np.uint8).reshape(shape) if "mask" in record else np.zeros(shape, "u1")
