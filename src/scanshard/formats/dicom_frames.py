"""The frames of a DICOM image, as modality values or RGB, and how the file asks for them to be shown (PS3.3 C.11).

Lookup tables serve for modality values, for display and for palettes (C.7.6.3.1.5, C.7.9.2).
"""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray
from pydicom import uid
from pydicom.dataset import Dataset

from scanshard.formats.dicom_header import frame_attributes, frame_count, has, is_hounsfield, numbers, text
from scanshard.formats.dicom_samples import stored_frames
from scanshard.formats.packing import Rescaled
from scanshard.formats.resize import resize_area
from scanshard.formats.windows import AIR
from scanshard.support.errors import RejectedInput, rejecting

_SIGMOID_WIDTHS = 3  # three widths from its centre the curve is within 1e-5 of its ends
_DISCRETE, _LINEAR, _INDIRECT = range(3)
_MOST_ENTRIES = 2**16
_SYNTAX_OF_ENCODING = {
    (True, True): uid.ImplicitVRLittleEndian,
    (False, True): uid.ExplicitVRLittleEndian,
    (False, False): uid.ExplicitVRBigEndian,
}


@dataclass(frozen=True)
class Display:
    """Values from `low` to `high` run from dark to bright: evenly, or along `curve`."""

    low: float
    high: float
    curve: NDArray[np.float32] | None = None


@dataclass(frozen=True)
class Frame:
    """One image of a DICOM file, with how it is to be shown."""

    pixels: NDArray[Any]  # height x width x channels
    hounsfield: bool = False
    inverted: bool = False
    display: Display | None = None
    padding: tuple[float, float] | None = None  # the modality values that lie outside the scan
    rescaled: Rescaled | None = None  # the integers behind fractional pixels


def read_frames(dataset: Dataset) -> Iterator[Frame]:
    if not any(has(dataset, keyword) for keyword in ("PixelData", "FloatPixelData", "DoubleFloatPixelData")):
        raise RejectedInput("its pixel data is missing or cut short; export or download the file again")
    with rejecting("its pixels cannot be decoded"):
        syntax = dataset.file_meta.get("TransferSyntaxUID")
        if not syntax:
            syntax = dataset.file_meta.TransferSyntaxUID = _SYNTAX_OF_ENCODING[dataset.original_encoding]  # type: ignore[index]
        count = 0
        for stored, properties in stored_frames(dataset, syntax):
            yield _frame(dataset, count, stored, properties)
            count += 1
        if count != frame_count(dataset):
            raise ValueError(f"it declares {frame_count(dataset)} frames and holds {count}")


def _frame(dataset: Dataset, number: int, stored: NDArray[Any], properties: dict[str, Any]) -> Frame:
    colours = properties["photometric_interpretation"]
    if colours == "PALETTE COLOR":
        pixels, white = _palette_colours(dataset, stored)
        return Frame(pixels, display=Display(0, white))
    if colours == "RGB" and stored.ndim == 3:
        return Frame(stored, display=Display(0, 2 ** properties["bits_stored"] - 1))
    if colours not in ("MONOCHROME1", "MONOCHROME2") or stored.ndim != 2:
        raise RejectedInput(f"its colour model, {colours}, is not supported; convert it to RGB or MONOCHROME2")

    transform = frame_attributes(dataset, number, "PixelValueTransformationSequence")
    # An 8-bit picture with no rescale is a screenshot from the scanner, whatever its modality.
    hounsfield = is_hounsfield(dataset, number) and (stored.itemsize > 1 or "RescaleIntercept" in transform)
    may_be_mislabelled = hounsfield and not any(numbers(transform, "RescaleIntercept"))
    stored = _with_true_sign(stored, dataset, may_be_mislabelled)
    # In angiography a logarithmic table is only for measuring, and the window is on the stored values (PS3.4 N.2.1.1).
    is_logarithmic = text(dataset, "PixelIntensityRelationship") == "LOG"
    if is_logarithmic and text(dataset, "Modality") in ("XA", "RF") and "ModalityLUTSequence" in transform:
        transform = Dataset()
    values = modality_values(stored, transform, prefer_int16=hounsfield)
    padding = _stored_padding(dataset, stored.dtype)
    if padding is not None:
        padding = modality_values(padding, transform, prefer_int16=False)
    display = _display_of(
        frame_attributes(dataset, number, "FrameVOILUTSequence"),
        signed=_may_be_negative(stored.dtype, transform),
        whole=values.dtype.kind != "f" and not hounsfield,
    )
    if display is None and values.dtype == np.uint8 and dataset.BitsStored < 8:  # or white would be taken as 255
        display = Display(0, 2**dataset.BitsStored - 1)
    return Frame(
        values[..., np.newaxis],
        hounsfield=hounsfield,
        inverted=colours == "MONOCHROME1" or text(dataset, "PresentationLUTShape") == "INVERSE",  # once, if it has both
        display=display,
        padding=None if padding is None else (float(padding.min()), float(padding.max())),
        rescaled=Rescaled(stored, *rescale_of(transform)) if stored.dtype.kind != "f" == values.dtype.kind else None,
    )


def _with_true_sign(stored: NDArray[Any], dataset: Dataset, may_be_mislabelled: bool) -> NDArray[Any]:
    """Extends the sign of values that have fewer bits than their type, where the decoder could not know to."""
    if stored.dtype.kind not in "iu" or (spare := stored.itemsize * 8 - int(dataset.BitsStored)) <= 0:
        return stored
    if stored.dtype.kind == "u":
        # Some CT is signed under an unsigned header. Air around the patient then reads as denser than bone.
        if not (may_be_mislabelled and spare == 4 and stored.itemsize == 2):
            return stored
        if np.mean(np.concatenate([stored[0], stored[-1], stored[:, 0], stored[:, -1]]) >= 2048) < 0.75:
            return stored
    elif (
        not dataset.file_meta.TransferSyntaxUID.is_compressed or stored.min() < 0 or stored.max() >> dataset.BitsStored
    ):
        return stored  # only a stream that has no sign leaves the spare bits empty
    return (stored.view(f"i{stored.itemsize}") << spare) >> spare


def resized(frame: Frame, size: int) -> Frame:
    """Resize, first setting padding to air or black so that it does not bleed into the tissue beside it."""
    pixels = frame.pixels
    if frame.padding:
        outside = (pixels >= frame.padding[0]) & (pixels <= frame.padding[1])
        if frame.hounsfield:
            pixels = np.where(outside, np.int16(AIR), pixels)
        elif not outside.all():
            inside = pixels[~outside]
            pixels = np.where(outside, np.nanmax(inside) if frame.inverted else np.nanmin(inside), pixels)
    if frame.hounsfield:
        pixels = np.maximum(pixels, np.int16(AIR))
    return dataclasses.replace(frame, pixels=resize_area(pixels, size, size), padding=None, rescaled=None)


def modality_values(stored: NDArray[Any], attributes: Dataset, *, prefer_int16: bool) -> NDArray[Any]:
    """Apply the Modality LUT or the rescale (C.11.1), in a type that holds every result exactly."""
    if _has_table(attributes, "ModalityLUTSequence"):
        first, table = _lookup_table(attributes.ModalityLUTSequence[0], signed=stored.dtype.kind == "i")
        return _looked_up(stored, first, table.astype(np.uint16))

    slope, intercept = rescale_of(attributes)
    if (slope, intercept) == (1, 0) and (stored.dtype.kind == "f" or not prefer_int16):
        return stored
    if stored.dtype.kind != "f" and slope.is_integer() and intercept.is_integer():
        return _rescale_integers(stored, int(slope), int(intercept))
    exact = stored.astype(np.float64) * slope + intercept
    narrow = exact.astype(np.float32)
    return narrow if np.array_equal(narrow, exact, equal_nan=stored.dtype.kind == "f") else exact


def _has_table(attributes: Dataset, keyword: str) -> bool:
    return has(attributes, keyword) and bool(attributes.get(keyword))


def rescale_of(attributes: Dataset) -> tuple[float, float]:
    """The slope and the intercept. A malformed rescale raises, since guessing one would misread every pixel."""
    slope, intercept = _one_number(attributes, "RescaleSlope", 1.0), _one_number(attributes, "RescaleIntercept", 0.0)
    if slope == 0 or not math.isfinite(slope + intercept):
        raise ValueError(f"a rescale slope of {slope} and intercept of {intercept} make no sense")
    return slope, intercept


def _one_number(attributes: Dataset, keyword: str, default: float) -> float:
    found = numbers(attributes, keyword)
    value = found[0] if len(found) == 1 else attributes.get(keyword)  # pydicom is slower, and says what is wrong
    return default if value in (None, "") else float(value)


def _rescale_integers(stored: NDArray[Any], slope: int, intercept: int) -> NDArray[Any]:
    ends = [int(stored.min()) * slope + intercept, int(stored.max()) * slope + intercept]
    for dtype in (np.int16, np.int32):
        bounds = np.iinfo(dtype)
        if all(bounds.min <= number <= bounds.max for number in (*ends, slope, intercept)):
            # These may wrap, but wrap back since the results fit.
            own = stored.view(dtype) if stored.itemsize * 8 == bounds.bits else stored.astype(dtype)
            return cast(NDArray[Any], (own if slope == 1 else own * slope) + intercept)
    return stored.astype(np.float64) * slope + intercept


def _stored_padding(dataset: Dataset, dtype: np.dtype[Any]) -> NDArray[Any] | None:
    """The two ends of the stored values that are padding (C.7.5.1.1.2)."""
    if dtype.kind == "f":
        prefix = "Float" if dtype.itemsize == 4 else "DoubleFloat"
        ends = numbers(dataset, f"{prefix}PixelPaddingValue") + numbers(dataset, f"{prefix}PixelPaddingRangeLimit")
        return np.array([ends[0], ends[-1]], dtype) if ends else None
    ends = numbers(dataset, "PixelPaddingValue")
    if not ends:
        return None
    ends += numbers(dataset, "PixelPaddingRangeLimit")
    # Scanners often write -2000 as the unsigned 63536: the bits are right, so cast rather than compare.
    return np.array([int(ends[0]), int(ends[-1])]).astype(dtype)


def _may_be_negative(dtype: np.dtype[Any], attributes: Dataset) -> bool:
    """Whether modality values can be below zero, which decides the sign of a VOI LUT's start (C.11.2.1.1)."""
    if _has_table(attributes, "ModalityLUTSequence") or dtype.kind == "f":
        return dtype.kind == "f"
    slope, intercept = rescale_of(attributes)
    return min(np.iinfo(dtype).min * slope, np.iinfo(dtype).max * slope) + intercept < 0


def _display_of(attributes: Dataset, *, signed: bool, whole: bool) -> Display | None:
    """The file's first VOI LUT, else its first window (C.11.2)."""
    if _has_table(attributes, "VOILUTSequence"):
        item = attributes.VOILUTSequence[0]
        try:
            first, table = _lookup_table(item, signed)
        except (LookupError, TypeError, ValueError):
            pass  # only a hint for display: fall back to the window
        else:
            declared, used = int(item.LUTDescriptor[2]), int(table.max()).bit_length()
            is_misstated = used <= declared - 2 or table.max() == 2**used - 1  # many declare 16 bits and use 12
            bits = used if is_misstated else declared
            brightest = max(2**bits - 1, int(table.max()), 1)
            return Display(first, first + max(len(table) - 1, 1), (table / brightest).astype(np.float32))

    centres, widths = numbers(attributes, "WindowCenter"), numbers(attributes, "WindowWidth")
    if not centres or not widths or widths[0] <= 0:
        return None
    centre, width, function = centres[0], widths[0], text(attributes, "VOILUTFunction")
    if function == "SIGMOID":
        reach = np.linspace(-_SIGMOID_WIDTHS, _SIGMOID_WIDTHS, 513)
        curve = (1 / (1 + np.exp(-4 * reach))).astype(np.float32)
        return Display(centre - _SIGMOID_WIDTHS * width, centre + _SIGMOID_WIDTHS * width, curve)
    if function != "LINEAR_EXACT" and width == 1 and whole and centre.is_integer():  # a threshold
        return Display(centre - 1, centre)
    if function != "LINEAR_EXACT" and width > 1:
        centre, width = centre - 0.5, width - 1
    return Display(centre - width / 2, centre + width / 2)


def _lookup_table(item: Dataset, signed: bool, name: str = "LUT") -> tuple[int, NDArray[Any]]:
    """The first value mapped, and the entries: uint8 if they are packed two to a word, else uint16."""
    count, first, bits = (int(number) for number in item[f"{name}Descriptor"].value)
    count = count % _MOST_ENTRIES or _MOST_ENTRIES
    if signed or item.original_encoding[0]:  # with implicit VR, the sign that pydicom gave it is only a guess
        first = int(np.array(first).astype(np.int16 if signed else np.uint16))
    if f"{name}Data" in item:
        is_packed = isinstance(data := item[f"{name}Data"].value, bytes) and len(data) < 2 * count
        table = _entries(item, f"{name}Data", is_packed)
    else:
        keyword = f"Segmented{name}Data"
        # Segments of 8-bit entries come as bytes or as words. As bytes, the first has a length in its second byte.
        segments = _entries(item, keyword, bits == 8 and _entries(item, keyword, True)[1] > 0)
        table = np.array(_expanded(segments.tolist(), segments.itemsize), segments.dtype)
    if len(table) < count:
        raise ValueError(f"a lookup table declares {count} entries and holds {len(table)}")
    return first, table[:count]


def _looked_up(stored: NDArray[Any], first: int, table: NDArray[Any]) -> NDArray[Any]:
    return table.take(stored.astype(np.int64) - first, mode="clip")


def _palette_colours(dataset: Dataset, stored: NDArray[Any]) -> tuple[NDArray[Any], int]:
    """Returns the pixels as RGB, and the value of white.

    White is judged from the entries themselves, since their depth is often misstated.
    """
    names = (f"{colour}PaletteColorLookupTable" for colour in ("Red", "Green", "Blue"))
    tables = [_lookup_table(dataset, stored.dtype.kind == "i", name) for name in names]
    white = 255 if max(table.max() for _, table in tables) < 256 else 65535
    return np.stack([_looked_up(stored, *table) for table in tables], axis=-1), white


def _entries(item: Dataset, keyword: str, is_packed: bool) -> NDArray[Any]:
    element = item[keyword]
    if not isinstance(element.value, bytes):
        return np.atleast_1d(np.asarray(element.value)).astype(np.uint16)
    if is_packed and (element.VR == "OB" or item.original_encoding[1] is not False):
        return np.frombuffer(element.value, np.uint8)
    words = np.frombuffer(element.value, ">u2" if item.original_encoding[1] is False else "<u2").astype("<u2")
    return words.view(np.uint8) if is_packed else words


def _expanded(data: Sequence[int], size: int) -> list[int]:
    """A segmented table's entries, from its numbers of `size` bytes each."""
    table: list[int] = []

    def add(position: int, may_refer: bool) -> int:
        opcode, length = data[position : position + 2]
        start = position + 2
        if opcode == _DISCRETE and length:
            table.extend(data[start : start + length])
            return start + length
        if opcode == _LINEAR and length and table:
            step = (data[start] - table[-1]) / length
            table.extend(np.rint(np.linspace(table[-1] + step, data[start], length)).astype(int).tolist())
            return start + 1
        if opcode == _INDIRECT and may_refer:
            parts = data[start : start + 4 // size]
            copied = sum(part << 8 * size * number for number, part in enumerate(parts)) // size  # it counts bytes
            for _ in range(length):
                copied = add(copied, may_refer=False) if len(table) < _MOST_ENTRIES else copied
            return start + len(parts)
        raise ValueError("a segmented palette is malformed")

    position = 0
    while position + 2 < len(data) and len(table) < _MOST_ENTRIES:
        position = add(position, may_refer=True) if any(data[position : position + 2]) else position + 2
    return table
