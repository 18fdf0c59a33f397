"""Writes a mask as a DICOM Segmentation of the series that it was predicted on."""

import io
import warnings
from collections.abc import Sequence
from importlib import metadata
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydicom.dataset import Dataset

from scanshard.imaging.volumes.grid import Grid, filled_box
from scanshard.imaging.volumes.planes import is_mosaic

# These must be present, though they may be empty, and anonymisers remove them.
_MAY_BE_EMPTY = (
    *("PatientID", "PatientName", "PatientBirthDate", "PatientSex", "StudyID", "StudyDate", "StudyTime"),
    *("AccessionNumber", "ReferringPhysicianName", "PositionReferenceIndicator"),
)
_SERIES_NUMBER = 900  # after the scanner's own
_LONGEST_LABEL = 64


def as_seg(labels: NDArray[np.uint8], grid: Grid, names: Sequence[str], sources: Sequence[Dataset]) -> bytes:
    """`names` begin with the background's. `sources` are the headers of the files, in the order of the slices.

    It is a binary segmentation, which more viewers open than a label map.
    """
    import highdicom as hd
    from pydicom.sr.codedict import codes

    for source in sources:
        for keyword in _MAY_BE_EMPTY:
            source.setdefault(keyword, "")
        if not source.get("SliceThickness"):
            source.SliceThickness = f"{grid.spacing[0]:.6g}"
    version = metadata.version("scanshard")
    algorithm = hd.AlgorithmIdentificationSequence("Scanshard", codes.DCM.ArtificialIntelligence, version)
    segments = [
        hd.seg.SegmentDescription(
            number, name[:_LONGEST_LABEL].replace("\\", "/"), codes.SCT.Tissue, codes.SCT.Tissue, "AUTOMATIC", algorithm
        )
        for number, name in enumerate(names[1:], start=1)
    ]
    pixels: Any = hd.Volume(labels, grid.affine, "PATIENT") if is_mosaic(sources[0]) else labels
    if len(sources) == len(labels) and not filled_box(labels):  # an empty mask would be written with every frame
        sources, pixels = sources[:1], labels[:1]
    elif len(sources) < len(labels) and not is_mosaic(sources[0]):
        pixels = hd.Volume(labels, grid.affine, "PATIENT")  # highdicom finds each slice among the file's frames
    content = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):  # about the forms of names that are copied from the source
        segmentation = hd.seg.Segmentation(
            sources,
            pixels,
            "BINARY",
            segments,
            series_instance_uid=hd.UID(),
            series_number=_SERIES_NUMBER,
            sop_instance_uid=hd.UID(),
            instance_number=1,
            manufacturer="Scanshard",
            manufacturer_model_name="Scanshard",
            software_versions=version,
            device_serial_number="0",
            content_label="PREDICTION",
            series_description="Scanshard prediction, for research only",
            specific_character_set="ISO_IR 192",
        )
        segmentation.save_as(content)
    return content.getvalue()
