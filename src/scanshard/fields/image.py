"""A 2-D image."""

from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from scanshard.fields.base import Features, Field, Parsed

# A patient's left and right differ, a photo may be mirrored, and tissue on a slide has no up or left at all.
Flips: TypeAlias = Literal["none", "mirror", "any"]


class Image(Field):
    """Height x width x channels. Each record states its own size, type and encoding."""

    type: Literal["image"] = "image"
    flips: Flips = "none"  # those that keep the label true
    neighbors: int = 0  # slices on each side of the labelled one, which are stored as channels
    window: str | None = None  # the CT windows that suit the data, if not the general ones
    tiled: bool = False  # whether the records are tiles that can be put together into slides

    @staticmethod
    def encode(pixels: NDArray[Any], jpeg: bytes | None = None) -> tuple[Features, dict[str, Any]]:
        """Returns the record's features and its columns in the index."""
        pixels = np.atleast_3d(pixels)
        layout: Features = {"encoding": "jpeg" if jpeg else "raw", "dtype": pixels.dtype.name}
        layout |= dict(zip(("height", "width", "channels"), pixels.shape, strict=True))
        image = jpeg or Image.raw_bytes(pixels)
        # The middle row is tried first, because it nearly always shows that the image is not blank.
        is_blank = all((part == pixels[0, 0]).all() for part in (pixels[len(pixels) // 2], pixels))
        return {"image": image, **layout}, {**layout, "blank": is_blank}

    @staticmethod
    def raw_bytes(pixels: NDArray[Any]) -> bytes:
        return pixels.astype(pixels.dtype.newbyteorder("<"), copy=False).tobytes()

    def decode(self, record: Parsed) -> NDArray[Any]:
        """Returns the stored values, before any window."""
        if record["encoding"] == [b"jpeg"]:
            import imagecodecs

            return np.atleast_3d(imagecodecs.jpeg8_decode(record["image"][0]))
        dtype = np.dtype(record["dtype"][0].decode()).newbyteorder("<")
        return np.frombuffer(record["image"][0], dtype).reshape(record["height"][0], record["width"][0], -1)
