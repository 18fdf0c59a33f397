"""Headers and annotations as they really come give the right values."""

import json

import highdicom as hd
import nrrd
import numpy as np
import pydicom
import pytest
from PIL import Image
from pydicom import uid

from scanshard.formats.volumes.grid import Grid
from scanshard.formats.volumes.seg import as_seg
from tests.support import convert, dicom, index, manifest, noise, rejects, save
from tests.volume_support import block, exported, item, rectangle, rtstruct, scan, series, write_nifti, write_series


def pet(folder, **attributes):
    drug = item(RadionuclideTotalDose=3.5e8, RadionuclideHalfLife=3600, RadiopharmaceuticalStartTime="100000")
    header = {"Modality": "PT", "Units": "BQML", "DecayCorrection": "START", "PatientWeight": 70}
    write_series(
        folder / "in/pet", series(scan(), RadiopharmaceuticalInformationSequence=[drug], **header | attributes)
    )
    convert("volumes", folder / "in", folder / "d")
    return exported(folder / "d")["pet"][0]


def test_pet_whose_series_was_made_again_the_next_morning(tmp_path):
    times = {"AcquisitionDate": "20200301", "AcquisitionTime": "110000", "SeriesDate": "20200302", "SeriesTime": "0800"}
    np.testing.assert_allclose(pet(tmp_path, **times), scan() * (70_000 / 1.75e8), rtol=1e-5)


@pytest.mark.parametrize(("sort", "is_suv"), [("BW", True), ("LBM", False), ("BSA", False)])
def test_only_an_suv_by_body_weight_counts_as_one(tmp_path, said, sort, is_suv):
    pet(tmp_path, Units="GML", SUVType=sort)
    assert ("lack what SUV needs" not in said()) == is_suv


def test_a_contour_that_is_listed_twice_counts_once(tmp_path):
    slices, outer, hole = series(scan()), rectangle(1, 1, 9, 8, 4), rectangle(3, 3, 5, 5, 4)
    write_series(tmp_path / "in/ct", slices)
    save(rtstruct(slices, {"liver": [outer, hole, outer[::-1], hole[1:] + hole[:1]]}), tmp_path / "in/rs.dcm")
    convert("volumes", tmp_path / "in", tmp_path / "d")
    assert np.count_nonzero(exported(tmp_path / "d")["ct"][1]) == 8 * 7 - 2 * 2


@pytest.mark.parametrize("names", [("肝脏", "肿瘤"), ("печень 1", "опухоль 1")])
def test_slicers_segments_keep_their_names(tmp_path, names):
    header = {"space": "left-posterior-superior", "space directions": np.diag([1.0, 1, 2])}
    for case, own in enumerate((names, names[::-1])):
        (folder := tmp_path / f"in/case{case}").mkdir(parents=True)
        nrrd.write(str(folder / "ct.nrrd"), scan(case), header)
        segments = {
            f"Segment{at}_{key}": value for at in (0, 1) for key, value in (("Layer", 0), ("LabelValue", at + 1))
        }
        segments |= {f"Segment{at}_Name": f"NAME{at}" for at in (0, 1)}
        nrrd.write(str(path := folder / "ct.seg.nrrd"), block() + block(2, at=np.s_[8:, 8:, 6:]), header | segments)
        path.write_bytes(path.read_bytes().replace(b"NAME0", own[0].encode()).replace(b"NAME1", own[1].encode()))
    convert("volumes", tmp_path / "in", tmp_path / "d")
    classes = manifest(tmp_path / "d")["classes"][1:]
    sizes = {row["id"][:5]: dict(zip(classes, row["class_pixels"], strict=True)) for row in index(tmp_path / "d")}
    assert sizes == {"case0": {names[0]: 48, names[1]: 16}, "case1": {names[1]: 48, names[0]: 16}}


@pytest.mark.parametrize(
    ("start", "content", "cause"), [(70, b"\xe7\x03", "unknown type"), (123, b"\x05", "unknown unit")]
)
def test_a_bad_nifti_header_is_explained_in_words(tmp_path, start, content, cause):
    for name in "ab":
        write_nifti(tmp_path / f"in/{name}.nii", scan(ord(name)))
    with open(tmp_path / "in/b.nii", "r+b") as file:
        file.seek(start)
        file.write(content)
    convert("volumes", tmp_path / "in", tmp_path / "d", max_rejected=1)
    assert cause in rejects(tmp_path / "d")["b.nii"]["reason"]


def test_ct_is_known_by_its_meta_group_alone(tmp_path):
    stripped = dicom(noise(), Modality="CT", RescaleSlope=1, RescaleIntercept=-1024)
    stripped.file_meta.MediaStorageSOPClassUID = uid.CTImageStorage
    stripped.file_meta.MediaStorageSOPInstanceUID = "1.2.3"
    for keyword in {"Modality", "SOPClassUID"} & set(stripped.dir()):
        delattr(stripped, keyword)
    (tmp_path / "in").mkdir()
    stripped.preamble = bytes(128)
    stripped.save_as(tmp_path / "in/a.dcm")
    convert("dicom", tmp_path / "in", tmp_path / "d")
    assert [(row["modality"], row["hounsfield"]) for row in index(tmp_path / "d")] == [("CT", True)]


@pytest.mark.parametrize(
    "geometry", [None, {"type": "Polygon", "coordinates": [[]]}, {"type": "MultiPolygon", "coordinates": [[[]], []]}]
)
def test_a_feature_without_a_shape_is_passed_over(tmp_path, geometry):
    (tmp_path / "in").mkdir()
    Image.fromarray(noise((64, 64, 3), high=200, dtype=np.uint8)).save(tmp_path / "in/a.tif")
    square = {"type": "Polygon", "coordinates": [[[8, 8], [18, 8], [18, 18], [8, 18], [8, 8]]]}
    features = [{"geometry": own, "properties": {"classification": "Tumor"}} for own in (geometry, square)]
    (tmp_path / "in/a.geojson").write_text(json.dumps(features))
    convert("slides", tmp_path / "in", tmp_path / "d", tile=64)
    assert [row["mask_pixels"] for row in index(tmp_path / "d")] == [100]


@pytest.mark.parametrize(
    "header", [{"SpacingBetweenSlices": -5}, {"PatientSex": "U"}, {"PatientBirthDate": "00000000"}]
)
def test_a_seg_has_the_grids_spacing_and_a_colour_for_each_class(tmp_path, header):
    labels = (block() + block(2, at=np.s_[8:, 8:, 6:])).T
    grid = Grid.from_steps(labels.shape, np.array([[0, 0, 2.0], [0, 1, 0], [1, 0, 0]]), np.zeros(3))
    content = as_seg(labels, grid, ["background", "liver", "cyst"], series(scan(), **header), [0] * 8)
    (tmp_path / "seg.dcm").write_bytes(content)
    seg = hd.seg.segread(tmp_path / "seg.dcm")
    assert seg.SharedFunctionalGroupsSequence[0].PixelMeasuresSequence[0].SpacingBetweenSlices == 2
    assert len({tuple(own.RecommendedDisplayCIELabValue) for own in seg.SegmentSequence}) == 2
    assert np.count_nonzero(pydicom.dcmread(tmp_path / "seg.dcm").pixel_array) == np.count_nonzero(labels)
