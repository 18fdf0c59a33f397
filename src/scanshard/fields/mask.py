"""A mask in which each pixel is on or off, as the kind `hubmap` writes it."""

from collections.abc import Sequence
from typing import Any, ClassVar, Literal

import numpy as np
from numpy.typing import NDArray

from scanshard.fields.base import Features, InputField, Move, Parsed, Target
from scanshard.fields.classes import BINARY_CLASSES, Indexed
from scanshard.fields.image import Image
from scanshard.formats.drawing import TRUE, outlined
from scanshard.support.errors import ScanshardError

SLIDES = "slides.json"  # the attachment that holds each slide's size and its full-resolution mask


class PerPixel(Target):
    """A target that has a value for each pixel or voxel of its image."""

    feature: ClassVar[str] = "mask"

    @property
    def needs_scipy(self) -> bool:
        return True

    def array_for(self, input_shape: Sequence[int]) -> tuple[tuple[int, ...], str]:
        return (*input_shape[:-1], 1), "uint8"

    def moved(self, value: Any, move: Move) -> Any:
        return move.pixels(value)


class Mask(PerPixel, Indexed):
    """A mask of the image's size, in which 0 is background. The record's label says whether any pixel is on."""

    task: Literal["mask"] = "mask"
    names: list[str] = BINARY_CLASSES

    @staticmethod
    def encode(mask: NDArray[Any] | None) -> tuple[Features, dict[str, Any]]:
        """Returns the record's features and its columns in the index. A test tile has no mask."""
        if mask is None:
            return {}, {"mask_pixels": None}
        return {"mask": mask.astype(np.uint8, copy=False).tobytes()}, {"mask_pixels": int(np.count_nonzero(mask))}

    def describe(self) -> str:
        return "a mask"

    def require_tiles(self, own: InputField, given: InputField, model: str, source: str) -> None:
        if not isinstance(given, Image) or given.slide or not given.tiled:
            raise ScanshardError(f"{model} draws masks on HuBMAP's tiles, and {source} has none. Use `convert hubmap`.")

    @property
    def legend(self) -> str:
        return "Masks are outlined in blue."

    def drawn(self, picture: NDArray[np.uint8], value: Any, aspect: float) -> bytes:
        return super().drawn(picture if value is None else outlined(picture, value, TRUE), value, aspect)


def stored_mask(record: Parsed) -> NDArray[np.uint8]:
    """Returns a record's mask, with one channel. A record that has no mask gives zeros."""
    shape = [*(record[name][0] for name in ("depth", "height", "width") if name in record), 1]
    return np.frombuffer(record["mask"][0], np.uint8).reshape(shape) if "mask" in record else np.zeros(shape, "u1")
