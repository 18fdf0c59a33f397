"""Reads where the slices of DICOM files lie, and sorts those of a series into evenly spaced stacks."""

import math
import posixpath
import warnings
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydicom.datadict import tag_for_keyword
from pydicom.dataset import Dataset

from scanshard.formats.dicom_frames import rescale_of
from scanshard.formats.dicom_header import frame_attributes, frame_count, has, numbers, text
from scanshard.formats.stacks import direction_numbers, grouped, layers
from scanshard.formats.volumes.grid import Grid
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
_SAME_DIRECTION = 2e-3  # between direction cosines
_SAME_DEPTH = 0.01  # millimetres
_MOST_OFFSET = 0.2  # of a voxel, between a slice's own position and its place in the stack
_LEAST_IN_A_PASS = 4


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
    size, number = [dataset.Rows, dataset.Columns, *spacing], max(numbers(dataset, "InstanceNumber"), default=0)
    acquisition = text(dataset, "AcquisitionNumber")
    return Plane(frame, -1, position, orientation, size, "|".join(contrast), acquisition, trigger, number)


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
    one = whole._replace(size=[*size.tolist(), *whole.size[2:]])
    return [one._replace(tile=tile, position=(first + tile * between[0] * normal).tolist()) for tile in range(count)]


def tile_of(pixels: NDArray[Any], tile: int, height: int, width: int) -> NDArray[Any]:
    if tile < 0:
        return pixels
    row, column = divmod(tile, pixels.shape[1] // width)
    return pixels[row * height : (row + 1) * height, column * width : (column + 1) * width]


class Slice(NamedTuple):
    """A plane, with the file that holds it."""

    path: str
    plane: Plane
    instance: str = ""


@dataclass(frozen=True)
class Stack:
    """Slices in the order of their positions. It has either a grid or a problem."""

    slices: Sequence[Slice]
    grid: Grid | None = None
    problem: str = ""


def stacks_of(slices: Sequence[Slice]) -> list[Stack]:
    """Divides the slices into stacks, in the order in which they were scanned. Every slice is in exactly one."""
    direction = direction_numbers(_SAME_DIRECTION)

    def form(own: Slice) -> Hashable:
        return direction(own.plane.orientation), own.plane.contrast, *(f"{side:.3f}" for side in own.plane.size)

    ordered = sorted(slices, key=lambda own: (own.plane.number, own.path, own.plane.frame, own.plane.tile))
    return [stack for group in grouped(ordered, form) for stack in _passes(group)]


def _places(slices: Sequence[Slice]) -> list[int]:
    """Numbers the different depths in their order, and returns that of each slice."""
    normal = np.cross(slices[0].plane.orientation[:3], slices[0].plane.orientation[3:])
    depths = np.array([own.plane.position for own in slices]) @ normal
    ordered = np.sort(depths)
    return np.searchsorted(ordered[1:][np.diff(ordered) > _SAME_DEPTH], depths, side="right").tolist()


def _passes(slices: Sequence[Slice]) -> Iterator[Stack]:
    """Divides slices into the scanner's passes.

    It may pass over one place several times, with nothing in the headers to name each pass.
    """
    places = _places(slices)
    repeats = Counter(places)
    if len(repeats) == len(slices) and (whole := _stack(slices)).grid:
        yield whole
        return
    for key in (
        lambda own: posixpath.dirname(own.path),
        lambda own: own.plane.acquisition,
        lambda own: own.plane.trigger,
    ):
        groups = grouped(slices, key)
        is_thick = min(map(len, groups)) >= min(_LEAST_IN_A_PASS, max(len(repeats), 2))
        is_few = len(repeats) < len(slices) or len(groups) <= 3  # many short runs with gaps are one scan
        if groups[1:] and is_thick and is_few:
            yield from (stack for group in groups for stack in _passes(group))
            return
    if len(repeats) == len(slices):
        yield whole
        return
    is_numbered = len({(own.plane.number, own.plane.frame, own.plane.tile) for own in slices}) == len(slices)
    if len(repeats) > 1 and not (is_numbered and len(set(repeats.values())) == 1):
        yield Stack(slices, None, "some of its slices lie in one place, and nothing tells their passes apart")
        return
    yield from map(_stack, layers(slices, places))


def _stack(slices: Sequence[Slice]) -> Stack:
    slices = [own for _, own in sorted(zip(_places(slices), slices, strict=True), key=lambda pair: pair[0])]
    if len(slices) < 2:
        return Stack(slices, None, "a single slice, not a volume")
    first, positions = slices[0].plane, np.array([own.plane.position for own in slices])
    steps = np.vstack([(positions[-1] - positions[0]) / (len(slices) - 1), steps_in(first)])
    grid = Grid.from_steps([len(slices), *map(int, first.size[:2])], steps, positions[0])
    offsets = np.abs(grid.indices(positions) - np.outer(range(len(slices)), [1, 0, 0])).max(axis=0)
    if offsets.max() <= _MOST_OFFSET:
        return Stack(slices, grid)
    if offsets[0] <= _MOST_OFFSET:
        return Stack(slices, None, "its slices do not lie along one line")
    gaps = np.linalg.norm(np.diff(positions, axis=0), axis=1)
    usual, odd = np.median(gaps), int(np.abs(gaps - np.median(gaps)).argmax())
    is_missing = gaps[odd] > 1.5 * gaps.min() and np.allclose(gaps / gaps.min(), np.rint(gaps / gaps.min()), atol=0.05)
    cause = "slices are missing or unevenly spaced" if is_missing else "its slices are unevenly spaced"
    return Stack(slices, None, f"{cause} ({gaps[odd]:.3g} mm after {slices[odd].path}, and mostly {usual:.3g} mm)")
