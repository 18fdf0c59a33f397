"""DICOM files as records, for every kind of data that is made of them."""

import io
from collections.abc import Iterator
from typing import Any

from pydicom.dataset import Dataset

from scanshard.fields.image import Image
from scanshard.formats.dicom_frames import Frame, read_frames, resized
from scanshard.formats.dicom_header import frame_attributes, frame_count, numbers, read_dicom, read_quickly, text
from scanshard.formats.faults import rejecting
from scanshard.sources.base import Record, image_record
from scanshard.support import storage
from scanshard.support.errors import MissingFileError, RejectedInput
from scanshard.support.hashing import content_digest
from scanshard.support.storage.local import explained

HEADER_BYTES = 2**15  # holds nearly every header, and lies within the first request to a bucket


def open_dicom(path: str) -> Dataset:
    """Reads a DICOM image with its pixels. The result may have only the attributes that `dicom_sifting` keeps."""
    try:
        content = storage.read_bytes(path)
    except MissingFileError as error:
        raise RejectedInput("the file is missing; download it again") from error
    return read_quickly(content, pixels=True) or read_dicom(io.BytesIO(content), path, pixels=True)


def open_header(path: str, *, whole: bool = False) -> Dataset:
    """Reads a DICOM image's header. Without `whole`, it may have only the attributes that `dicom_sifting` keeps."""
    with explained("read", path), storage.open_read(path) as file:
        if not whole and (dataset := read_quickly(file.read(HEADER_BYTES), pixels=False)):
            return dataset
        file.seek(0)
        return read_dicom(file, path, pixels=False)


def dicom_records(dataset: Dataset, id: str, size: int | None) -> Iterator[Record]:
    """Yields a record for each frame. Only listed attributes are copied from the header, so no name or date is."""
    for number, frame in enumerate(read_frames(dataset)):
        record = frame_record(f"{id}#{number}" if frame_count(dataset) > 1 else id, frame, size)
        describe(record, dataset, number)
        yield record


def frame_record(id: str, frame: Frame, size: int | None) -> Record:
    original, frame = frame, resized(frame, size) if size else frame
    record = image_record(id, frame.pixels)
    record.original = frame.rescaled
    if size:  # an anonymiser changes every UID, and then only the pixels tell that a model has seen the image
        record.columns["plain_digest"] = content_digest(Image.raw_bytes(original.pixels))
    record.features |= {"inverted": int(frame.inverted), "hounsfield": int(frame.hounsfield)}
    if frame.padding:
        record.features["padding"] = frame.padding
    has_curve = False
    if frame.display:
        record.features["window"] = (float(frame.display.low), float(frame.display.high))
        if frame.display.curve is not None and not frame.hounsfield:
            record.features["window_curve"] = frame.display.curve
            has_curve = True
    record.columns |= {"hounsfield": frame.hounsfield, "window_curve": has_curve}
    return record


@rejecting("its header cannot be read")
def describe(record: Record, dataset: Dataset, number: int) -> None:
    geometry = place_of(dataset, number)
    record.features |= geometry
    measures = frame_attributes(dataset, number, "PixelMeasuresSequence")
    thickness = numbers(measures, "SliceThickness")
    record.columns |= {
        **geometry,
        "modality": text(dataset, "Modality"),
        "manufacturer": text(dataset, "Manufacturer"),
        "slice_thickness": thickness[0] if thickness else None,
        "pixel_spacing": _stored_spacing(record, dataset, measures),
        "burned_in_annotation": text(dataset, "BurnedInAnnotation").upper() == "YES",
    }


def _stored_spacing(record: Record, dataset: Dataset, measures: Dataset) -> list[float] | None:
    """Millimetres between the rows and between the columns of the image as it is stored, after any resizing."""
    spacing = numbers(measures, "PixelSpacing") or numbers(dataset, "ImagerPixelSpacing")
    if len(spacing) != 2:
        return None
    return [
        spacing[0] * dataset.Rows / record.columns["height"],
        spacing[1] * dataset.Columns / record.columns["width"],
    ]


def place_of(dataset: Dataset, number: int = 0) -> dict[str, Any]:
    """A frame's position and orientation in the patient, as far as the file gives them."""
    position = numbers(frame_attributes(dataset, number, "PlanePositionSequence"), "ImagePositionPatient")
    orientation = numbers(frame_attributes(dataset, number, "PlaneOrientationSequence"), "ImageOrientationPatient")
    instance = [int(each) for each in numbers(dataset, "InstanceNumber") if abs(each) < 2**31]
    return {
        **({"position": position} if len(position) == 3 else {}),
        **({"orientation": orientation} if len(orientation) == 6 else {}),
        **({"instance_number": instance[0]} if instance else {}),
    }
