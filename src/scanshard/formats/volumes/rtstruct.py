"""The contours of an RT Structure Set (PS3.3 C.8.8.6), as masks on a stack of slices."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from pydicom.dataset import Dataset

from scanshard.formats.dicom_header import text
from scanshard.formats.polygons import filled
from scanshard.formats.volumes.grid import Box, Floats, Grid
from scanshard.support.errors import RejectedInput

_CONTOUR_DATA = 0x30060050
OFF_THE_SLICE = 0.3  # of the step between slices


@dataclass(frozen=True)
class Region:
    """One structure, with the points of each of its closed contours."""

    number: int
    name: str
    contours: Sequence[Floats]

    @property
    def area(self) -> float:
        """Of all its contours together, in square millimetres."""
        spans = (np.cross(each - each[0], np.roll(each - each[0], -1, axis=0)).sum(axis=0) for each in self.contours)
        return float(sum(np.linalg.norm(span) for span in spans)) / 2


def regions_of(dataset: Dataset) -> list[Region]:
    """Returns the structures that have closed contours. Points and open lines enclose nothing, and are left out."""
    names = {int(item.ROINumber): text(item, "ROIName") for item in dataset.get("StructureSetROISequence", ())}
    found = []
    for item in dataset.get("ROIContourSequence", ()):
        closed = [each for each in item.get("ContourSequence", ()) if "CLOSED" in text(each, "ContourGeometricType")]
        # A contour that is listed twice would be its own hole, wherever it starts and whichever way it runs.
        distinct = {np.unique(own, axis=0).tobytes(): own for own in map(_points, closed) if len(own) > 2}
        if contours := list(distinct.values()):
            number = int(item.ReferencedROINumber)
            found.append(Region(number, names.get(number) or str(number), contours))
    return found


def _points(contour: Dataset) -> Floats:
    """Parses a contour's points directly.

    pydicom makes an object of each number, which takes most of a minute for a whole body's contours.
    """
    value = contour.get_item(_CONTOUR_DATA).value or b""
    values = value.strip(b" \0").split(b"\\") if isinstance(value, bytes) and value else [*value]
    return np.array(values, float).reshape(-1, 3)


def filled_slices(region: Region, grid: Grid, box: Box) -> Iterator[tuple[int, NDArray[np.bool_]]]:
    """Yields each slice of the box that has contours, with its pixels whose centres lie inside an odd number of them.

    So a contour inside another is a hole.
    """
    crop, rings = grid.crop(box), defaultdict(list)
    for points in map(crop.indices, region.contours):
        number = round(float(points[:, 0].mean()))
        if not 0 <= number < crop.shape[0]:
            continue
        if np.abs(points[:, 0] - number).max() > OFF_THE_SLICE:
            raise RejectedInput(
                f"the contours of '{region.name}' do not lie on its slices; convert the series that they were drawn on"
            )
        rings[number].append(points[:, :0:-1] + 0.5)
    for number, own in rings.items():
        yield number, filled(own, *crop.shape[1:]).mask(*crop.shape[1:]).astype(bool)
