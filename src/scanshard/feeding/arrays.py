"""Preprocessing in NumPy alone. It follows `decoding` and `presentation` step by step, and gives the same numbers."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from scanshard.feeding.preprocessing import LUMINANCE, ImagePreprocessing, Stored
from scanshard.fields.base import Parsed
from scanshard.fields.image import Image
from scanshard.fields.mask import stored_mask
from scanshard.formats.hounsfield import AIR
from scanshard.formats.resize import resize_labels

Floats = NDArray[np.float32]

_IMAGE = Image()


def presented_image(record: Parsed, target: ImagePreprocessing, stored: Stored) -> Floats:
    """The record's image as a network sees it, in 0..1."""
    dtype = record["dtype"][0].decode()
    pixels = _IMAGE.decode(record)
    if dtype != "int16" or stored.curves:  # int16 gives the same numbers as float32 would, sooner
        pixels = pixels.astype(stored.device_dtype, copy=False)
    if dtype.startswith("float") and not (finite := np.isfinite(pixels)).all():
        pixels = np.where(finite, pixels, pixels[finite].min() if finite.any() else np.float32(0))
    is_hounsfield, is_inverted = (record.get(name) == [1] for name in ("hounsfield", "inverted"))
    is_ct, is_whole = is_hounsfield and bool(target.windows), not dtype.startswith("float")
    is_sized = pixels.shape == (target.height, target.width, target.planes)
    pixels = _without_padding(pixels, record.get("padding"), is_hounsfield, is_inverted)
    hides_air = is_ct and is_sized and target.ct_window.min() >= AIR
    if is_hounsfield and pixels.dtype in (np.int16, np.float32) and not hides_air:
        pixels = np.maximum(pixels, AIR)

    window = target.ct_window if is_ct else _own_window(pixels, record)
    if record.get("window_curve"):
        pixels = _along_curve(pixels, window, np.array(record["window_curve"], np.float32))
        window, is_whole = np.array([0, 1], np.float32), False
    if not is_sized:
        values = _with_planes(_resized(pixels, target), target.planes)
        pixels = np.rint(values) if is_whole else values

    low, high = np.broadcast_to(window, (target.channels, 2)).T[:: -1 if is_inverted else 1]
    shown = []
    for channel in range(target.channels):  # NumPy is slow to broadcast along a short last axis
        plane = pixels[..., channel * target.planes // target.channels].astype(np.float32)
        plane -= low[channel]
        plane /= high[channel] - low[channel]
        shown.append(np.clip(plane, 0, 1, out=plane))
    return np.stack(shown, axis=2) if shown[1:] else shown[0][..., None]


def presented_mask(record: Parsed, target: ImagePreprocessing, stored: Stored) -> NDArray[np.uint8]:
    mask = stored_mask(record)
    if stored.label_maps:
        return resize_labels(mask, target.height, target.width).copy()
    is_sized = mask.shape[:2] == (target.height, target.width)
    return mask.copy() if is_sized else (_resized(mask, target) >= 0.5).astype(np.uint8)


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


def _resized(pixels: NDArray[Any], target: ImagePreprocessing) -> Floats:
    """Resizes by area. It adds in float32 and in TensorFlow's order, or a mean near a half would round differently."""
    down, across = (np.float32(old) / np.float32(new) for old, new in zip(pixels.shape, target.shape[:2], strict=False))
    sums = _area_sums(pixels.astype(np.float32, copy=False).swapaxes(0, 1), target.width, across)
    return _area_sums(sums.swapaxes(0, 1), target.height, down) * (np.float32(1) / (down * across))


def _area_sums(values: Floats, size: int, scale: np.float32) -> Floats:
    """Along the first axis, the sum of what each new pixel covers."""
    edges = np.arange(size + 1, dtype=np.float32) * scale
    starts, ends = edges[:-1], edges[1:]
    firsts, values = np.floor(starts), np.ascontiguousarray(values)
    sums = np.zeros((size, *values.shape[1:]), np.float32)
    for step in range(int((np.ceil(ends) - firsts).max())):
        old = firsts + step
        overhangs = old + 1 > ends
        shares = np.where(
            old < starts, np.where(overhangs, scale, old + 1 - starts), np.where(overhangs, ends - old, 1)
        )
        sums += values[np.minimum(old.astype(int), len(values) - 1)] * np.maximum(shares, 0)[:, None, None]
    return sums


def _with_planes(values: Floats, planes: int) -> Floats:
    if planes == 1:
        return values @ np.array(LUMINANCE, np.float32) if values.shape[2] == 3 else values
    return np.tile(values, planes // values.shape[2])
