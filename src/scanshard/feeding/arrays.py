"""Preprocesses images in NumPy alone. It follows `decoding` step by step, and gives the same numbers."""

from collections.abc import Sequence
from functools import reduce
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from scanshard.feeding.stored import Stored
from scanshard.fields.base import Parsed
from scanshard.fields.image import Image
from scanshard.formats.windows import AIR

if TYPE_CHECKING:
    from scanshard.feeding.images import ImagePreprocessing

LUMINANCE = [[0.299], [0.587], [0.114]]

_IMAGE = Image()
Floats = NDArray[np.float32]


def image_arrays(record: Parsed, form: "ImagePreprocessing", stored: Stored) -> dict[str, NDArray[Any]]:
    """The record's `pixels` at the model's size, and the `window` of each channel that the network sees."""
    dtype = record["dtype"][0].decode()
    pixels = _IMAGE.decode(record)
    if dtype != "int16":  # which is a CT's, and is far quicker to shrink before it is widened
        pixels = pixels.astype(stored.device_dtype, copy=False)
    if dtype.startswith("float") and not (finite := np.isfinite(pixels)).all():
        pixels = np.where(finite, pixels, pixels[finite].min() if finite.any() else np.float32(0))
    is_hounsfield, is_inverted = (record.get(name) == [1] for name in ("hounsfield", "inverted"))
    is_ct, is_whole = is_hounsfield and bool(form.windows), not dtype.startswith("float")
    is_sized = pixels.shape == (form.height, form.width, form.planes)
    pixels = _without_padding(pixels, record.get("padding"), is_hounsfield, is_inverted)
    hides_air = is_ct and is_sized and form.ct_window.min() >= AIR
    if is_hounsfield and pixels.dtype in (np.int16, np.float32) and not hides_air:
        pixels = np.maximum(pixels, AIR)

    window = form.ct_window if is_ct else _own_window(pixels, record)
    if record.get("window_curve"):
        pixels = _along_curve(pixels, window, np.array(record["window_curve"], np.float32))
        window, is_whole = np.array([0, 1], np.float32), False
    if not is_sized:
        values = _with_planes(
            resized_by_area(pixels, form.shape[:2], is_whole and np.dtype(dtype).itemsize <= 2), form.planes
        )
        pixels = np.rint(values) if is_whole else values

    window = np.broadcast_to(window, (form.channels, 2))[:, :: -1 if is_inverted else 1]
    return {"pixels": pixels.astype(stored.device_dtype, copy=False), "window": window}


def windowed(pixels: NDArray[Any], window: Floats) -> Floats:
    """The image as a network sees it, in 0..1."""
    shown = []
    for channel, (low, high) in enumerate(window):  # NumPy is slow to broadcast along a short last axis
        plane = pixels[..., channel * pixels.shape[2] // len(window)].astype(np.float32)
        plane -= low
        plane /= high - low
        shown.append(np.clip(plane, 0, 1, out=plane))
    return np.stack(shown, axis=2) if shown[1:] else shown[0][..., None]


def present(inputs: dict[str, Any], ops: Any) -> Any:
    """As `windowed`, for a batch of any input. `ops` is `keras.ops` on a device, and `tf` inside `tf.data`."""
    for name in inputs.keys() & {"tokens", "seen"}:  # the host has done all that these need
        return inputs[name]
    values, window = ops.cast(inputs["pixels"], "float32"), inputs["window"]
    if (copies := window.shape[-2] // values.shape[-1]) > 1:
        values = ops.repeat(values, copies, axis=-1)
    low, high = window[..., None, None, :, 0], window[..., None, None, :, 1]
    return ops.minimum(ops.maximum((values - low) / (high - low), 0.0), 1.0)


def presented(inputs: dict[str, Any]) -> Any:
    """As `present`, in NumPy."""
    if "pixels" not in inputs:
        return present(inputs, None)
    return np.stack(list(map(windowed, inputs["pixels"], inputs["window"])))


def _without_padding(pixels: NDArray[Any], padding: list[float] | None, is_ct: bool, is_inverted: bool) -> NDArray[Any]:
    if padding and not (is_ct and padding[1] <= AIR):
        outside = (pixels >= padding[0]) & (pixels <= padding[1])
        inside = pixels[~outside] if not is_ct else pixels[:0]
        black = (inside.max() if is_inverted else inside.min()) if inside.size else padding[0]
        air = 0 if pixels.dtype.kind == "u" else AIR
        pixels = np.where(outside, np.float32(air if is_ct else black), pixels).astype(pixels.dtype)
    return pixels


def _own_window(pixels: NDArray[Any], record: Parsed) -> Floats:
    ends = record.get("window") or ([0, 255] if record["dtype"] == [b"uint8"] else [pixels.min(), pixels.max()])
    low, high = np.array(ends, np.float32)
    return np.array([low, high if high > low else low + max(abs(low), np.float32(1))], np.float32)


def _along_curve(pixels: Floats, window: Floats, curve: Floats) -> Floats:
    last = len(curve) - 1
    position = np.clip((pixels - window[0]) / (window[1] - window[0]), 0, 1) * np.float32(last)
    below = position.astype(np.int32)
    low, high = curve[below], curve[np.minimum(below + 1, last)]
    return low + (high - low) * (position - np.floor(position))


def _with_planes(values: Floats, planes: int) -> Floats:
    if planes == 1:
        return values @ np.array(LUMINANCE, np.float32) if values.shape[2] == 3 else values
    return np.tile(values, planes // values.shape[2])


def resized_by_area(pixels: NDArray[Any], size: Sequence[int], are_short: bool = False) -> Floats:
    """Resizes as TensorFlow does. It adds in float32 and in its order, or a mean near a half would round otherwise.

    `are_short` says that the values are whole numbers of at most 16 bits.
    """
    down, across = (np.float32(old) / np.float32(new) for old, new in zip(pixels.shape, size, strict=False))
    if are_short and not (down % 1 or across % 1) and down * across <= 256:
        # These sums are exact in float32, so any order gives them, and whole rows are several times quicker.
        rows = pixels[:: int(down)].astype(np.float32)
        for at in range(1, int(down)):
            rows += pixels[at :: int(down)]
        total = reduce(np.add, (rows[:, at :: int(across)] for at in range(int(across))))
        return total * (np.float32(1) / (down * across))
    sums = _area_sums(pixels.astype(np.float32, copy=False).swapaxes(0, 1), size[1], across)
    return _area_sums(sums.swapaxes(0, 1), size[0], down) * (np.float32(1) / (down * across))


def _area_sums(values: Floats, size: int, scale: np.float32) -> Floats:
    """Along the first axis, the sum of what each new pixel covers."""
    edges = np.arange(size + 1, dtype=np.float32) * scale
    starts, ends = edges[:-1], edges[1:]
    firsts, values = np.floor(starts), np.ascontiguousarray(values)
    sums = np.zeros((size, *values.shape[1:]), np.float32)
    for step in range(int((np.ceil(ends) - firsts).max())):
        old = firsts + step
        overhangs = old + 1 > ends
        of_first = np.where(overhangs, scale, old + 1 - starts)
        shares = np.where(old < starts, of_first, np.where(overhangs, ends - old, 1))
        sums += values[np.minimum(old.astype(int), len(values) - 1)] * np.maximum(shares, 0)[:, None, None]
    return sums
