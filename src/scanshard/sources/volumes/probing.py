"""What planning reads of each file."""

import io
from collections import Counter
from typing import Any

import numpy as np
from pydicom.dataset import Dataset

from scanshard.formats.dicom_header import open_any_header, parse_dicom, require_image, text
from scanshard.formats.volumes import rtstruct, seg
from scanshard.formats.volumes.files import open_volume
from scanshard.formats.volumes.grid import filled_box
from scanshard.formats.volumes.planes import PLANE_TAGS, has_whole_values, is_mosaic, planes_of
from scanshard.formats.volumes.suv import suv_factor
from scanshard.sources.dicom_headers import identifiers_in, series_facts
from scanshard.support import storage
from scanshard.support.errors import RejectedInput, rejecting
from scanshard.support.hashing import content_digest, pseudonym

_DRAWINGS = ("RTSTRUCT", "SEG")
_MOST_VALUES = 2**16
_REFERENCES_KEPT = 64


def probe_volume(path: str) -> dict[str, Any]:
    file, info = open_volume(path), storage.stat(path)
    size = info.size if info else 0
    # A compressed file ends with its checksum. Only the whole of another tells a copy from a scan with equal borders.
    samples = [storage.read_bytes(path, start, 2**16) for start in (size // 2, max(size - 2**16, 0))]
    if not path.lower().endswith(".gz"):
        samples.append(str(storage.checksum(path)).encode())
    is_whole = file.dtype.kind != "f" and not any(number % 1 for number in file.rescale)
    return {
        "grid": file.grid.as_plain(),
        "channels": file.channels,
        "placed": file.is_placed,
        "whole": is_whole,
        "qform_conflicts": file.qform_conflicts,
        "content": content_digest(b"".join([str(size).encode(), *samples])),
    }


def probe_label_image(path: str) -> dict[str, Any]:
    """Counts the voxels of each value in each layer, and finds the middle of all that is drawn."""
    file, counts, middles = open_volume(path), Counter[tuple[int, int]](), []
    for channels, first, block in file.blocks(file.grid.whole[0]):
        for layer, values in enumerate(file.rescaled(block), start=channels.start):
            if box := filled_box(values):
                middles.append([(own.start + own.stop - 1) / 2 for own in box] + np.array([first, 0, 0]))
                counts.update({(layer, value): count for value, count in _counted(values[box]).items()})
    return {
        "grid": file.grid.as_plain(),
        "layers": file.channels,
        "placed": file.is_placed,
        "values": [[*key, count, file.names.get(key, "")] for key, count in sorted(counts.items())],
        "middle": file.grid.places(np.mean(middles, axis=0)).tolist() if middles else None,
    }


def _counted(values: Any) -> dict[int, int]:
    drawn = values[values != 0]
    whole = np.rint(drawn) if drawn.dtype.kind == "f" else drawn
    if not (whole.min() >= 0 and whole.max() < _MOST_VALUES and np.abs(whole - drawn).max() < 1e-2):
        raise RejectedInput("its values are not whole numbers from 0 up, as a mask's are; threshold or round it")
    counts = np.bincount(whole.astype(np.intp))
    return {int(value): int(counts[value]) for value in np.flatnonzero(counts) if value}


def read_object(path: str) -> Dataset:
    """Any DICOM file, whole."""
    return parse_dicom(io.BytesIO(storage.read_bytes(path)), path, pixels=True)


def probe_dicom(path: str, where: str | None = None) -> dict[str, Any]:
    def is_plain_slice(kept: Dataset) -> bool:
        return text(kept, "Modality") not in ("PT", *_DRAWINGS) and not is_mosaic(kept)

    dataset = open_any_header(path, None if where else is_plain_slice, PLANE_TAGS)
    modality = text(dataset, "Modality")
    found = {"frame": text(dataset, "FrameOfReferenceUID")}
    with rejecting("its header cannot be read"):
        if modality in _DRAWINGS:
            drawn = _structure_set(dataset) if modality == "RTSTRUCT" else _segmentation(read_object(path))
            return found | identifiers_in(dataset) | drawn
        return found | {
            **series_facts(require_image(dataset), where),
            "planes": planes_of(dataset),
            "whole": has_whole_values(dataset),
            "suv": suv_factor(dataset) if modality == "PT" else 1.0,
        }


def _references(items: Any, keyword: str) -> list[str]:
    found = sorted({str(each.value) for item in items for each in item.iterall() if each.keyword == keyword})
    return found[:: len(found) // _REFERENCES_KEPT + 1]


def _instances(items: Any) -> list[str]:
    return [pseudonym("instance", uid) for uid in _references(items, "ReferencedSOPInstanceUID")]


def _structure_set(dataset: Dataset) -> dict[str, Any]:
    regions, frames = rtstruct.regions_of(dataset), dataset.get("ReferencedFrameOfReferenceSequence", ())
    drawn_on = [
        image
        for item in dataset.get("ROIContourSequence", ())
        for contour in item.get("ContourSequence", ())[:4]
        for image in contour.get("ContourImageSequence", ())
    ]
    return {
        "drawing": "RTSTRUCT",
        "structures": [[each.number, each.name, each.area] for each in regions],
        "instances": _instances(drawn_on),
        "of_series": _references(frames, "SeriesInstanceUID"),
        "frames": _references(dataset.get("StructureSetROISequence", ()), "ReferencedFrameOfReferenceUID"),
        "points": [
            points[at].tolist() for each in regions[:8] for points in each.contours[:4] for at in (0, len(points) // 2)
        ],
    }


def _segmentation(dataset: Dataset) -> dict[str, Any]:
    positions, areas = seg.frame_positions(dataset), seg.segment_areas(dataset)
    series = dataset.get("ReferencedSeriesSequence", ())
    return {
        "drawing": "SEG",
        "structures": [[number, name, areas[number]] for number, name in seg.segment_names(dataset).items()],
        "instances": _instances(series),
        "of_series": _references(series, "SeriesInstanceUID"),
        "frames": [text(dataset, "FrameOfReferenceUID")],
        "points": positions[:: len(positions) // _REFERENCES_KEPT + 1].tolist(),
    }
