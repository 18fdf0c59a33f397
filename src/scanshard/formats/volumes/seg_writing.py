"""Writes a mask as a DICOM Segmentation of the series that it was predicted on."""

import io
import warnings
from collections.abc import Sequence
from importlib import metadata
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydicom.dataset import Dataset

from scanshard.formats.volumes.grid import Grid
from scanshard.formats.volumes.planes import is_mosaic

# These must be present, though they may be empty, and anonymisers remove them.
_MAY_BE_EMPTY = (
    *("PatientID", "PatientName", "PatientBirthDate", "PatientSex", "StudyID", "StudyDate", "StudyTime"),
    *("AccessionNumber", "ReferringPhysicianName", "PositionReferenceIndicator"),
)
_SERIES_NUMBER = 900  # after the scanner's own
_LONGEST_LABEL = 64


def as_seg(
    labels: NDArray[np.uint8], grid: Grid, names: Sequence[str], sources: Sequence[Dataset], frames: Sequence[int]
) -> bytes:
    """Returns the content of a binary Segmentation, which more viewers open than a label map.

    The first of `names` is the background. `sources` are the headers of the files in the order of the slices, and they
    are changed in place. `frames` says which frame of its file each slice is.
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
    is_enhanced = "PerFrameFunctionalGroupsSequence" in sources[0]
    pixels: Any = labels
    if is_mosaic(sources[0]):  # no slice is a frame of the source
        pixels = hd.Volume(labels, grid.affine, "PATIENT")
    elif is_enhanced:
        _keep_frames(sources[0], frames)
    elif not labels.any():  # an empty mask would be written with every frame
        sources, pixels = sources[:1], labels[:1]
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
        for group in segmentation.PerFrameFunctionalGroupsSequence if is_enhanced else ():
            for image in (each for item in group.DerivationImageSequence for each in item.SourceImageSequence):
                image.ReferencedFrameNumber = frames[image.get("ReferencedFrameNumber", 1) - 1] + 1
        segmentation.save_as(content)
    return content.getvalue()


def _keep_frames(source: Dataset, frames: Sequence[int]) -> None:
    """Cuts an enhanced header down to one stack, whose frames share their measures and orientation.

    highdicom accepts only such a header.
    """
    groups = [source.PerFrameFunctionalGroupsSequence[frame] for frame in frames]
    source.PerFrameFunctionalGroupsSequence, source.NumberOfFrames = groups, len(groups)
    source.SharedFunctionalGroupsSequence = source.get("SharedFunctionalGroupsSequence") or [Dataset()]
    for keyword in ("PixelMeasuresSequence", "PlaneOrientationSequence"):
        if keyword in groups[0]:
            source.SharedFunctionalGroupsSequence[0].add(groups[0][keyword])
