"""A 2-D image."""

from typing import Any, Literal, TypeAlias

import imagecodecs
import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict

from scanshard.fields.base import Features, InputField, Parsed
from scanshard.formats.packing import Rescaled, pack, unpack
from scanshard.support.errors import RejectedInput, ScanshardError

# A patient's left and right differ, a photo may be mirrored, and tissue on a slide has no up or left at all.
Flips: TypeAlias = Literal["none", "mirror", "any"]
# The JPEG that pixels were decoded from, the integers behind fractions, or the exact pixels behind a new JPEG.
Original: TypeAlias = bytes | Rescaled | NDArray[Any]

_FLIPPED_AXES: dict[Flips, list[tuple[int, ...]]] = {"none": [], "mirror": [(2,)], "any": [(2,), (1,), (1, 2)]}
_SAME_VIEW = 0.05
_LEAST_COLOUR = 12  # of 255
_LARGEST_VALUE = 1e15  # far above any measurement, and its square still fits a float32
_LONGEST_JPEG_SIDE = 65_500
_FULL_COLOUR_QUALITY = 95  # from here up, halving the resolution of colour would be most of the loss


def require_measured(values: NDArray[Any]) -> None:
    """Rejects values that no scanner gives."""
    if values.dtype.kind != "f":
        return
    if not (finite := np.isfinite(values)).any():
        raise RejectedInput("all its values are NaN or infinite; export it again")
    ends = float(values.min(where=finite, initial=0)), float(values.max(where=finite, initial=0))
    if abs(farthest := max(ends, key=abs)) > _LARGEST_VALUE:
        raise RejectedInput(f"it holds the value {farthest:.3g}, which is no measurement; export it again")


class SlideForm(BaseModel):
    """How tiles were cut from slides. A model keeps this, so that it cuts new slides in the same way."""

    model_config = ConfigDict(frozen=True)

    tile: int
    mpp: float | None = None  # microns a pixel of a tile; None if no slide gave its scale
    scanned_mpp: float | None = None  # the slides' median scale, kept for the record
    downscale: int = 1  # used only if there is no `mpp`
    channels: int = 3
    channel_names: tuple[str, ...] = ()
    is_dark: bool = False  # whether the background is dark, as in fluorescence
    top: float | None = None  # of slides with more than 8 bits: the value that a model sees as 1

    def require_like(self, given: "SlideForm", model: str, source: str) -> None:
        """A tile is resized to the model's input, so it must show as much of the slide as the model's tiles did."""
        remedy = "Predict on the slides themselves"
        is_reordered = given.channel_names != self.channel_names and set(given.channel_names) == set(self.channel_names)
        if given.channels != self.channels or is_reordered:
            raise ScanshardError(f"{model} takes other channels than {source} has, or in another order. {remedy}.")
        by_microns = bool(self.mpp and given.mpp)
        sides = [form.tile * (form.mpp if form.mpp and by_microns else form.downscale) for form in (self, given)]
        if abs(sides[0] / sides[1] - 1) > _SAME_VIEW:
            scale = f"--mpp {self.mpp:g}" if by_microns else f"--downscale {self.downscale}"
            raise ScanshardError(
                f"{model} knows tiles that show {sides[0]:.4g} {'microns' if by_microns else 'pixels'} of a slide, and "
                f"those of {source} show {sides[1]:.4g}. {remedy}, or convert them with {scale} --tile {self.tile}."
            )


class Image(InputField):
    """Height x width x channels. Each record states its own size, type and encoding."""

    type: Literal["image"] = "image"
    flips: Flips = "none"  # those that keep the label true
    neighbors: int = 0  # slices on each side of the labelled one, which are stored as channels
    window: str | None = None  # the CT windows that suit the data, if not the general ones
    tiled: bool = False  # whether the records are tiles that can be put together into slides
    slide: SlideForm | None = None  # of the kind `slides`

    @property
    def needs_scipy(self) -> bool:
        return bool(self.slide)

    @property
    def layout(self) -> str:
        return "slide" if self.slide else self.type

    @property
    def flipped_axes(self) -> list[tuple[int, ...]]:
        return _FLIPPED_AXES[self.flips]

    def require_like(self, given: InputField, model: str, source: str) -> None:
        super().require_like(given, model, source)
        assert isinstance(given, Image)
        if self.slide and given.slide:
            self.slide.require_like(given.slide, model, source)
        if given.neighbors != self.neighbors:
            raise ScanshardError(
                f"{model} and {source} differ in the slices beside each slice. "
                f"Convert it as rsna with --neighbors {self.neighbors}."
            )

    @staticmethod
    def encode(pixels: NDArray[Any], jpeg: bytes | None = None) -> tuple[Features, dict[str, Any]]:
        """Returns the record's features and its columns in the index."""
        require_measured(pixels := np.atleast_3d(pixels))
        layout: Features = {"encoding": "jpeg" if jpeg else "raw", "dtype": pixels.dtype.name}
        layout |= dict(zip(("height", "width", "channels"), pixels.shape, strict=True))
        image = jpeg or Image.raw_bytes(pixels)
        # The middle row is tried first, because it nearly always shows that the image is not blank.
        is_blank = all((part == pixels[0, 0]).all() for part in (pixels[len(pixels) // 2], pixels))
        return {"image": image, **layout}, {**layout, "blank": is_blank, **_colour_of(pixels)}

    @staticmethod
    def raw_bytes(pixels: NDArray[Any]) -> bytes:
        return pixels.astype(pixels.dtype.newbyteorder("<"), copy=False).tobytes()

    @classmethod
    def in_encoding(cls, features: Features, encoding: str, quality: int, original: Original | None) -> Features:
        """Returns the features that change when a record's image is stored in another encoding.

        JPEG holds only 8-bit pictures, so other pixels are packed instead. Floats with no integers behind them are raw.
        """
        if features["encoding"] == encoding and not isinstance(original, np.ndarray):
            return {}
        pixels = original if isinstance(original, np.ndarray) else cls.pixels_in(features)
        if encoding == "jpeg" and _suits_jpeg(pixels, features):
            own = original if isinstance(original, bytes) else None
            return {"image": own or _as_jpeg(pixels, quality), "encoding": "jpeg"}
        if encoding != "raw" and pixels.dtype.kind in "iu":
            return {"image": pack(pixels), "encoding": "packed"}
        if encoding != "raw" and isinstance(original, Rescaled) and pixels.dtype.kind == "f":
            whole = original.values.astype(np.int16).reshape(pixels.shape)
            if original.values.dtype == np.int16 or np.array_equal(whole.ravel(), original.values.ravel()):
                return {"image": pack(whole), "encoding": "packed", "rescale": np.array(original[1:], "<f8").tobytes()}
        return {"image": cls.raw_bytes(pixels), "encoding": "raw"}

    @classmethod
    def pixels_in(cls, features: Features) -> NDArray[Any]:
        """The stored values of a record that has not been serialised yet."""
        return _pixels({name: value for name, value in features.items() if name in _LAYOUT})

    def decode(self, record: Parsed) -> NDArray[Any]:
        """Returns the stored values, before any window."""
        layout = {name: record[name][0] for name in _LAYOUT if name in record}
        return _pixels(layout | {name: layout[name].decode() for name in ("encoding", "dtype")})


def _colour_of(pixels: NDArray[Any]) -> dict[str, bool | None]:
    """Whether most of an RGB picture is coloured. It is None if only some is, as with marks on a film."""
    if pixels.shape[2] != 3 or pixels.dtype != np.uint8:
        return {}
    red, green, blue = pixels[:: len(pixels) // 16 + 1, :: pixels.shape[1] // 16 + 1].reshape(-1, 3).T.astype(np.int16)
    coloured = np.count_nonzero(np.abs(red - green) + np.abs(green - blue) > _LEAST_COLOUR) / len(red)
    return {"colour": True if coloured > 0.4 else False if coloured < 0.02 else None}


_LAYOUT = ("image", "encoding", "dtype", "depth", "height", "width", "channels", "rescale")


def _pixels(layout: dict[str, Any]) -> NDArray[Any]:
    content = layout["image"]
    shape = tuple(layout[name] for name in ("depth", "height", "width", "channels") if name in layout)
    if layout["encoding"] == "jpeg":
        return np.atleast_3d(imagecodecs.jpeg8_decode(content))
    dtype = np.dtype(layout["dtype"])
    if layout["encoding"] == "raw":
        return np.frombuffer(content, dtype.newbyteorder("<")).reshape(shape)
    if dtype.kind != "f":
        return unpack(content, dtype, shape)
    slope, intercept = np.frombuffer(layout["rescale"], "<f8")
    return (unpack(content, np.dtype(np.int16), shape) * slope + intercept).astype(dtype, copy=False)


def _as_jpeg(pixels: NDArray[Any], quality: int) -> bytes:
    keeps_colour = quality >= _FULL_COLOUR_QUALITY and pixels.shape[2] == 3
    return bytes(
        imagecodecs.jpeg8_encode(np.ascontiguousarray(pixels), quality, subsampling="444" if keeps_colour else None)
    )


def _suits_jpeg(pixels: NDArray[Any], features: Features) -> bool:
    has_exact_values = "padding" in features or features.get("hounsfield")
    is_picture = pixels.dtype == np.uint8 and pixels.shape[2] in (1, 3) and max(pixels.shape) <= _LONGEST_JPEG_SIDE
    return is_picture and not has_exact_values
