"""Writes a DICOM SEG for a case that came from DICOM. A dataset holds no real ids, so it reads the source again."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from scanshard.formats.dicom_header import open_header, text
from scanshard.formats.volumes.planes import planes_of
from scanshard.formats.volumes.seg import as_seg
from scanshard.shards.volumes import source_grid
from scanshard.sources.volumes.scans import origin_of_stack
from scanshard.support import storage
from scanshard.support.errors import RejectedInput, SkippedInput, StorageError, one_line
from scanshard.support.hashing import pseudonym
from scanshard.support.threads import map_ahead

_REMEDY = "predict on the DICOM folder itself"


def write_seg(path: str, labels: NDArray[np.uint8], names: Sequence[str], row: dict[str, Any], root: str) -> str:
    """Writes the SEG and returns an empty string, or returns the reason why it cannot be written."""
    files, grid = [storage.join(root, name) for name in row["source_files"]], source_grid(row)
    try:
        headers = list(map_ahead(lambda file: open_header(file, whole=True), files, storage.requests_ahead(root)))
        places = [grid.indices([plane.position for plane in planes_of(header)]) for header in headers]
    except (StorageError, RejectedInput, SkippedInput):
        return f"its files can no longer be read in {root}; {_REMEDY}"
    are_in_order = len(places) < len(labels) or np.allclose([own[0, 0] for own in places], range(len(labels)), atol=0.5)
    series = {text(each, "SeriesInstanceUID") for each in headers}
    origins = (
        origin_of_stack(min(series), pseudonym("instance", text(each, "SOPInstanceUID")), plane.frame)
        for each in headers
        for plane in planes_of(each)
    )
    if not are_in_order or len(series) > 1 or row["origin"] not in origins:
        return f"its files in {root} have changed, or have no Series Instance UID; {_REMEDY}"
    try:
        content = as_seg(labels, grid, names, headers, row["source_frames"])
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        return f"its headers lack what a SEG must copy ({one_line(error)}); use the NIfTI file"
    storage.write_bytes(path, content)
    return ""
