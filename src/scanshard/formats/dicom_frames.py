"""The frames of a DICOM image, as modality values or RGB."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydicom import uid
from pydicom.dataset import Dataset

from scanshard.formats.dicom_header import frame_attributes, frame_count, has, is_hounsfield, numbers, text
from scanshard.formats.dicom_samples import stored_frames
from scanshard.formats.dicom_values import (
    Display,
    display_of,
    may_be_negative,
    modality_values,
    palette_colours,
    rescale_of,
    stored_padding,
)
from scanshard.formats.packing import Rescaled
from scanshard.formats.resize import resize_area
from scanshard.formats.windows import AIR
from scanshard.support.errors import RejectedInput, rejecting

_SYNTAX_OF_ENCODING = {
    (True, True): uid.ImplicitVRLittleEndian,
    (False, True): uid.ExplicitVRLittleEndian,
    (False, False): uid.ExplicitVRBigEndian,
}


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
        pixels, white = palette_colours(dataset, stored)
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
    padding = stored_padding(dataset, stored.dtype)
    if padding is not None:
        padding = modality_values(padding, transform, prefer_int16=False)
    display = display_of(
        frame_attributes(dataset, number, "FrameVOILUTSequence"),
        signed=may_be_negative(stored.dtype, transform),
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
