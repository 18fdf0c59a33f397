"""Builders of 3-D test input, and readers that use nibabel alone. All places are in DICOM's millimetres."""

from pathlib import Path

import nibabel
import numpy as np
from pydicom import uid
from pydicom.dataset import Dataset, FileMetaDataset

import scanshard
from tests.support import dicom, read_csv, save

RAS = np.diag([-1.0, -1, 1, 1])


def affine_of(steps=((1, 0, 0), (0, 1, 0), (0, 0, 2)), origin=(0, 0, 0)):
    """From a column, a row and a slice to a place."""
    affine = np.eye(4)
    affine[:3, :3], affine[:3, 3] = np.transpose(steps), origin
    return affine


AXIAL = affine_of()


def places_of(shape, affine):
    return nibabel.affines.apply_affine(affine, np.moveaxis(np.indices(shape[:3]), 0, 3))


def ball(shape, affine, centre, radius):
    return np.linalg.norm(places_of(shape, affine) - centre, axis=3) < radius


def write_nifti(path, values, affine=AXIAL):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    nibabel.Nifti1Image(values, RAS @ affine, dtype=values.dtype).to_filename(path)


def read_nifti(path):
    image = nibabel.load(path)
    return np.asanyarray(image.dataobj), RAS @ image.affine


def scan(seed=0, shape=(12, 10, 8)):
    return np.random.default_rng(seed).integers(0, 1000, shape).astype(np.int16)


def block(value=1, shape=(12, 10, 8), at=(slice(2, 6), slice(3, 7), slice(1, 4))):
    mask = np.zeros(shape, np.uint8)
    mask[at] = value
    return mask


def series(values, affine=AXIAL, patient="P1", **attributes):
    """A CT slice for each index of the last axis."""
    spacing = np.linalg.norm(affine[:3, :3], axis=0)
    shared = {
        keyword: uid.generate_uid() for keyword in ("StudyInstanceUID", "SeriesInstanceUID", "FrameOfReferenceUID")
    }
    shared |= {
        "PatientID": patient,
        "PatientName": "Synthetic^Phantom",
        "PixelSpacing": decimals(spacing[[1, 0]]),
        "SliceThickness": decimals(spacing[2:]),
        "ImageOrientationPatient": decimals((affine[:3, :2] / spacing[:2]).T.ravel()),
        "RescaleSlope": 1,
        "RescaleIntercept": 0,
    }
    return [
        dicom(
            np.ascontiguousarray(values[..., at].T),
            **shared
            | {"InstanceNumber": at + 1, "ImagePositionPatient": decimals((affine @ [0, 0, at, 1])[:3])}
            | attributes,
        )
        for at in range(values.shape[2])
    ]


def decimals(numbers):
    return [f"{number:.6f}" for number in numbers]


def write_series(folder, slices, seed=0):
    """The files' names say nothing of their order."""
    for name, own in zip(np.random.default_rng(seed).permutation(len(slices)), slices, strict=True):
        save(own, Path(folder) / f"{seed}-{name:04d}.dcm")
    return slices


def item(**attributes):
    found = Dataset()
    found.update(attributes)
    return found


def rtstruct(slices, structures, refers=True):
    """`structures` gives each name's contours. One with a single point is a marker."""
    first = slices[0]
    dataset = item(
        SOPClassUID=uid.RTStructureSetStorage,
        SOPInstanceUID=uid.generate_uid(),
        Modality="RTSTRUCT",
        PatientID=first.PatientID,
    )
    dataset.file_meta = FileMetaDataset(item(TransferSyntaxUID=uid.ImplicitVRLittleEndian))
    frame = item(FrameOfReferenceUID=first.FrameOfReferenceUID)
    if refers:
        referred = item(SeriesInstanceUID=first.SeriesInstanceUID)
        frame.RTReferencedStudySequence = [item(RTReferencedSeriesSequence=[referred])]
    dataset.ReferencedFrameOfReferenceSequence = [frame]
    dataset.StructureSetROISequence = [
        item(ROINumber=number, ROIName=name, ReferencedFrameOfReferenceUID=first.FrameOfReferenceUID)
        for number, name in enumerate(structures, start=3)
    ]
    dataset.ROIContourSequence = [
        item(
            ReferencedROINumber=number,
            ContourSequence=[
                item(
                    ContourGeometricType="CLOSED_PLANAR" if points[1:] else "POINT",
                    ContourData=decimals(np.ravel(points)),
                )
                for points in contours
            ],
        )
        for number, contours in reversed(list(enumerate(structures.values(), start=3)))
    ]
    return dataset


def rectangle(left, top, right, bottom, z):
    """Around the centres of these columns and rows of `AXIAL`, with the ends left out."""
    return [[x - 0.5, y - 0.5, z] for x, y in ((left, top), (right, top), (right, bottom), (left, bottom))]


def exported(dataset):
    """Each case's image, its mask or None, and their affine, by id."""
    out = Path(f"{dataset}-exported")
    scanshard.export(dataset, out)
    found = {}
    for row in read_csv(out / "cases.csv"):
        image, affine = read_nifti(out / row["image"])
        found[row["id"]] = image, read_nifti(out / row["mask"])[0] if row["mask"] else None, affine
    return found


def sampled(values, affine, shape, other):
    """The nearest value at each voxel of another grid, which must lie inside this one."""
    at = np.rint(nibabel.affines.apply_affine(np.linalg.inv(affine), places_of(shape, other))).astype(int)
    assert (at >= 0).all()
    return values[tuple(np.moveaxis(at, 3, 0))]


def dice(first, second):
    return 2 * np.count_nonzero(first & second) / (np.count_nonzero(first) + np.count_nonzero(second))
