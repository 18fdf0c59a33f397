"""Finds the series on which each RTSTRUCT and SEG was drawn."""

import posixpath
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from pydicom import uid

from scanshard.formats.volumes.grid import Grid
from scanshard.formats.volumes.rtstruct import OFF_THE_SLICE
from scanshard.sources.base import Reject
from scanshard.sources.volumes.scans import DicomContents, Scan
from scanshard.support import storage
from scanshard.support.errors import some_of
from scanshard.support.storage import FileInfo
from scanshard.support.threads import map_ahead

UNUSED = "it is the mask of an image that is not converted"
_FOLDERS_TRIED = 300
_LABEL_MAP_STORAGE = "1.2.840.10008.5.1.4.1.1.66.7"
_DRAWINGS = (uid.RTStructureSetStorage, uid.SegmentationStorage, _LABEL_MAP_STORAGE)


def has_drawings(root: str, files: Sequence[FileInfo]) -> bool:
    """Whether the folder seems to hold an RTSTRUCT or a SEG.

    Such a file has a folder of its own, or differs from the slices in name or size. So only the first, last, smallest
    and largest files of each folder are opened.
    """
    folders = defaultdict(list)
    for file in (file for file in files if file.size > 0):
        folders[posixpath.dirname(file.path)].append(file)
    tried = {
        pick(own, key=key).path
        for own in list(folders.values())[:_FOLDERS_TRIED]
        for pick in (min, max)
        for key in (lambda file: file.path, lambda file: file.size)
    }
    heads = map_ahead(
        lambda path: storage.read_bytes(storage.join(root, path), 0, 1024), tried, storage.requests_ahead(root)
    )
    return any(each.encode() in head for head in heads for each in _DRAWINGS)


def pair_drawings(dicom: DicomContents) -> tuple[dict[str, list[str]], list[str], list[Reject]]:
    """Gives each to the stack that it refers to, or else to the one on whose slices it lies.

    Returns the drawings of each stack, those that belong to none, and the rejects.
    """
    of_series, of_frame, drawn_on, orphans, rejects = defaultdict(list), defaultdict(list), defaultdict(list), [], []
    for scan in dicom.scans:
        of_series[scan.header["series"]].append(scan)
        of_frame[scan.header["frame"]].append(scan)
    for path, drawn in dicom.drawings.items():
        fitting = [scan for series in drawn["of_series"] for scan in of_series.get(series, ())]
        if not fitting and dicom.unused_series.intersection(drawn["of_series"]):
            rejects.append(Reject(path, "skipped", UNUSED))
            continue
        if not drawn["structures"]:
            rejects.append(Reject(path, "skipped", "it has no closed contour or segment"))
            continue
        is_referred = bool(fitting)
        fitting = fitting or [scan for frame in drawn["frames"] for scan in of_frame.get(frame, ())]
        # Anonymisers sometimes give every patient the same UIDs.
        fitting = [scan for scan in fitting if is_referred or scan.header["patient"] == drawn.get("patient")]
        instances = np.array(drawn["instances"], "S")
        named = [scan for scan in fitting if np.isin(instances, scan.instances).any()]
        fitting = named or [scan for scan in fitting if is_referred or _lies_on(scan.grid, drawn)]
        if fitting[1:]:
            fitting = _nearest([scan for scan in fitting if _lies_on(scan.grid, drawn)] or fitting, path)
        if len(fitting) > 1:
            ids = some_of([scan.id for scan in fitting], 3)
            rejects.append(Reject(path, "rejected", f"it fits several stacks ({ids}); choose one with --where"))
        elif fitting:
            drawn_on[fitting[0].id].append(path)
        else:
            orphans.append(path)
    return drawn_on, orphans, rejects


def _lies_on(grid: Grid, drawn: Mapping[str, Any]) -> bool:
    depths = grid.indices(drawn["points"])[:, 0]
    inside = depths[(depths > -0.5) & (depths < grid.shape[0] - 0.5)]
    return bool(len(inside)) and bool(np.abs(inside - np.rint(inside)).max() < OFF_THE_SLICE)


def _nearest(scans: Sequence[Scan], path: str) -> list[Scan]:
    """Chooses among copies of one series the one whose path shares most folders with the drawing's."""
    if len({scan.origin for scan in scans}) > 1:
        return list(scans)
    shared = [sum(a == b for a, b in zip(scan.id.split("/"), path.split("/"), strict=False)) for scan in scans]
    return [scans[shared.index(max(shared))]]
