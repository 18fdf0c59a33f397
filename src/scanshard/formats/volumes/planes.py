"""Reads the slices that a DICOM file holds: where each lies, and what tells it from others in the same place."""

import math
import warnings
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydicom.datadict import tag_for_keyword
from pydicom.dataset import Dataset

from scanshard.formats.dicom_header import frame_attributes, frame_count, has, numbers, text
from scanshard.formats.dicom_values import rescale_of
from scanshard.support.errors import RejectedInput, SkippedInput

# A functional group of an enhanced image, an attribute in it, and the attribute that a plain image has instead.
_CONTRASTS = (
    ("MREchoSequence", "EffectiveEchoTime", "EchoTime"),
    ("MRModifierSequence", "InversionTimes", "InversionTime"),
    ("MRDiffusionSequence", "DiffusionBValue", "DiffusionBValue"),
    ("FrameContentSequence", "TemporalPositionIndex", "TemporalPositionIdentifier"),
    ("FrameContentSequence", "StackID", "StackID"),
    ("MRImageFrameTypeSequence", "FrameType", "ImageType"),
    ("CTImageFrameTypeSequence", "FrameType", "EchoNumbers"),
)
_ALSO_READ = ("FrameOfReferenceUID", "AcquisitionNumber", "TriggerTime", *(plain for *_, plain in _CONTRASTS))
PLANE_TAGS = frozenset(filter(None, map(tag_for_keyword, _ALSO_READ)))


class Plane(NamedTuple):
    """One slice. It travels as a JSON list."""

    frame: int
    tile: int  # its place in a mosaic, or -1
    position: list[float]
    orientation: list[float]
    size: list[float]  # rows and columns, and the millimetres between each
    contrast: str  # its echo, phase or kind of image
    acquisition: str
    trigger: str
    number: float  # counts the slices in the order of their making


def is_mosaic(dataset: Dataset) -> bool:
    return "MOSAIC" in text(dataset, "ImageType").upper()


def planes_of(dataset: Dataset) -> list[Plane]:
    if text(dataset, "PhotometricInterpretation") not in ("MONOCHROME1", "MONOCHROME2"):
        raise SkippedInput("a colour picture, not a slice of a volume")
    if "LOCALIZER" in text(dataset, "ImageType").upper():
        raise SkippedInput("a localiser")
    count = frame_count(dataset)
    if count > 1 and not has(dataset, "PerFrameFunctionalGroupsSequence"):
        raise SkippedInput("its frames have no positions of their own, as in a film clip; `convert dicom` reads those")
    planes = [plane_of(dataset, frame) for frame in range(count)]
    return _mosaic(dataset, planes[0]) if is_mosaic(dataset) else planes


def plane_of(dataset: Dataset, frame: int) -> Plane:
    position = numbers(frame_attributes(dataset, frame, "PlanePositionSequence"), "ImagePositionPatient")
    orientation = numbers(frame_attributes(dataset, frame, "PlaneOrientationSequence"), "ImageOrientationPatient")
    spacing = numbers(frame_attributes(dataset, frame, "PixelMeasuresSequence"), "PixelSpacing")
    if (len(position), len(orientation), len(spacing)) != (3, 6, 2) or min(spacing) <= 0:
        raise SkippedInput("it has no position, orientation or pixel spacing; `convert dicom` reads such images")
    if abs(math.hypot(*orientation) - math.sqrt(2)) > 0.01:
        raise RejectedInput("its Image Orientation is not two directions; export the file again")
    if has(dataset, "PerFrameFunctionalGroupsSequence"):
        contrast = [text(frame_attributes(dataset, frame, group), keyword) for group, keyword, _ in _CONTRASTS]
        phase = frame_attributes(dataset, frame, "CardiacSynchronizationSequence")
        trigger = text(phase, "NominalCardiacTriggerDelayTime")
    else:
        contrast, trigger = [text(dataset, keyword) for *_, keyword in _CONTRASTS], text(dataset, "TriggerTime")
    return Plane(
        frame,
        -1,
        position,
        orientation,
        [dataset.Rows, dataset.Columns, *spacing],
        "|".join(contrast),
        text(dataset, "AcquisitionNumber"),
        trigger,
        max(numbers(dataset, "InstanceNumber"), default=0),
    )


def steps_in(plane: Plane) -> NDArray[np.float64]:
    """The step from one row to the next, and from one column to the next (PS3.3 C.7.6.2.1.1)."""
    return np.reshape(plane.orientation, (2, 3))[::-1] * np.array(plane.size[2:])[:, None]


def has_whole_values(dataset: Dataset) -> bool:
    groups = (frame_attributes(dataset, at, "PixelValueTransformationSequence") for at in range(frame_count(dataset)))
    return dataset.BitsAllocated <= 16 and not any(number % 1 for group in groups for number in rescale_of(group))


def _mosaic(dataset: Dataset, whole: Plane) -> list[Plane]:
    """Splits a Siemens mosaic, which has a volume's slices side by side in one picture.

    Their count and direction are stated only in a private header.
    """
    with warnings.catch_warnings(action="ignore"):  # nibabel calls all its DICOM code experimental
        from nibabel.nicom import csareader

    private = csareader.get_csa_header(dataset)
    count, normal = (csareader.get_n_mosaic(private), csareader.get_slice_normal(private)) if private else (0, None)
    between = numbers(dataset, "SpacingBetweenSlices")
    if not count or normal is None or not between:
        raise RejectedInput("it is a mosaic that has lost its Siemens header; convert the original files")
    size = np.floor_divide(whole.size[:2], math.ceil(math.sqrt(count)))
    first = whole.position + (whole.size[:2] - size) / 2 @ steps_in(whole)  # the header places the whole mosaic
    return [
        whole._replace(
            tile=tile, position=(first + tile * between[0] * normal).tolist(), size=[*size.tolist(), *whole.size[2:]]
        )
        for tile in range(count)
    ]


def tile_of(pixels: NDArray[Any], tile: int, height: int, width: int) -> NDArray[Any]:
    if tile < 0:
        return pixels
    row, column = divmod(tile, pixels.shape[1] // width)
    return pixels[row * height : (row + 1) * height, column * width : (column + 1) * width]
