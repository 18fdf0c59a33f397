"""The segments of a DICOM Segmentation (PS3.3 C.8.20): binary, fractional, or a map of labels."""

from collections import Counter
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray
from pydicom.dataset import Dataset

from scanshard.formats.dicom_header import frame_attributes, frame_count, numbers, text
from scanshard.formats.dicom_samples import stored_frames
from scanshard.formats.volumes.grid import Grid
from scanshard.formats.volumes.planes import plane_of, steps_in
from scanshard.support.errors import RejectedInput, SkippedInput

_OFF_THE_SLICE = 0.2  # of a voxel


def segment_names(dataset: Dataset) -> dict[int, str]:
    """Returns each segment's name by its number. A segment that describes the background is left out."""
    names = {int(item.SegmentNumber): text(item, "SegmentLabel") for item in dataset.SegmentSequence}
    unused = {0, *numbers(dataset, "PixelPaddingValue")} if text(dataset, "SegmentationType") == "LABELMAP" else set()
    return {
        number: name or str(number)
        for number, name in names.items()
        if number not in unused and name.casefold() != "background"
    }


def labelled_frames(dataset: Dataset) -> Iterator[NDArray[np.uint16]]:
    """Yields each frame with the number of its segment in each pixel. A fraction counts from a half."""
    form = text(dataset, "SegmentationType")
    least = max(numbers(dataset, "MaximumFractionalValue"), default=255) / 2 if form == "FRACTIONAL" else 1
    for frame, (stored, _) in enumerate(stored_frames(dataset, dataset.file_meta.TransferSyntaxUID)):
        if form == "LABELMAP":
            yield stored.astype(np.uint16)
        else:
            number = frame_attributes(dataset, frame, "SegmentIdentificationSequence").ReferencedSegmentNumber
            yield (stored >= least) * np.uint16(number)


def segment_areas(dataset: Dataset) -> dict[int, float]:
    """The area of each segment in all its frames, in square millimetres."""
    pixels: Counter[int] = Counter()
    for labels in labelled_frames(dataset):
        values, counts = np.unique(labels[labels > 0], return_counts=True)
        pixels.update(dict(zip(values.tolist(), counts.tolist(), strict=True)))
    down, across = plane_of(dataset, 0).size[2:]
    return {number: pixels[number] * down * across for number in segment_names(dataset)}


def frame_positions(dataset: Dataset) -> NDArray[np.float64]:
    try:
        return np.array([plane_of(dataset, frame).position for frame in range(frame_count(dataset))])
    except SkippedInput as error:
        raise RejectedInput("its frames have no position in the patient; export it as a label image") from error


def grid_of(dataset: Dataset, image: Grid) -> tuple[Grid, list[int]]:
    """Returns a grid that holds all frames, and the slice of each frame in it.

    A file leaves out its empty frames, so their positions do not give the step between slices. The image's step is used
    if it fits, and otherwise the one that the file states.
    """
    first, positions = plane_of(dataset, 0), frame_positions(dataset)
    normal = np.cross(first.orientation[:3], first.orientation[3:])
    measures, gaps = frame_attributes(dataset, 0, "PixelMeasuresSequence"), np.diff(np.sort(positions @ normal))
    stated = numbers(measures, "SpacingBetweenSlices")
    lengths = [*stated, *sorted(gaps[gaps > 0.01])[:1], *numbers(measures, "SliceThickness")]
    steps = [normal * length for length in lengths if length]
    is_parallel = np.abs(image.steps[1:] @ normal).max() < 1e-2
    is_coarser = stated and abs(stated[0]) > 1.5 * image.spacing[0] and not _has_source_frames(dataset)
    for step in [image.steps[0], *steps] if is_parallel and not is_coarser else steps:
        grid = Grid.from_steps([1, dataset.Rows, dataset.Columns], np.vstack([step, steps_in(first)]), positions[0])
        at = grid.indices(positions)
        slices = np.rint(at[:, 0]).astype(int)
        if np.abs(at - np.outer(slices, [1, 0, 0])).max() < _OFF_THE_SLICE:
            return grid.crop((slice(slices.min(), slices.max() + 1), *grid.whole[1:])), (slices - slices.min()).tolist()
    raise RejectedInput("the frames of its segmentation are unevenly spaced; export that as a label image")


def _has_source_frames(dataset: Dataset) -> bool:
    return bool(frame_attributes(dataset, 0, "DerivationImageSequence").get("SourceImageSequence"))
