"""No patient is on two sides, whatever the kind and the layout."""

import gzip

import imagecodecs
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import scanshard
from scanshard import ScanshardError
from scanshard.cases.groups import joined
from tests.cases.studies import ENDINGS, options_for, splits_by_case, write_cases, write_image, write_mask
from tests.support import convert, index, manifest, noise, rejects, splits_of, write_csv, write_tfrecords
from tests.volume_support import write_nifti

# How a patient's files are named. The last ones say nothing, so a column or a header has to.
NAMED = [
    "patient{patient:03d}_frame{file}",
    "cases2019/Patient {patient}/scan_{patient}_{file}",
    "sub-{patient:02d}/ses-{file}/sub-{patient:02d}_ses-{file}",
    "TCGA-2Z-A{patient:03d}-01Z-00-DX{file}",
    "14-225{patient:02d}/view{patient}{file}",
]
UNNAMED = "scan{serial}"
COLUMNS = ["patient_id", "participant_id", "lesion_id", "Case ID"]


@st.composite
def studies(draw):
    kind = draw(st.sampled_from(list(ENDINGS)))
    signs = [*NAMED, *(COLUMNS if kind != "hubmap" else ()), *(("PatientID", "PatientName") if kind == "dicom" else ())]
    targets = ["masks"] if kind == "hubmap" else ["masks", "folders", "classes", "findings", "numbers"]
    splitting = [{}, {"folds": 3}, {"test": 0.25}, {"test": 0.25, "folds": 2}, {"validation": 0.5, "seed": 7}]
    return (
        kind,
        *(draw(st.sampled_from(each)) for each in (signs, targets, splitting)),
        draw(st.permutations(range(16))),
    )


def write_study(folder, kind, sign, target, serials):
    """Eight patients with two files each. Returns the options, and the patient of each image."""
    patient_of, rows = {}, []
    for at, serial in enumerate(serials):
        patient, label = at // 2 + 1, ["benign", "malignant"][(at // 2 + (at == 3)) % 2]
        stem = (sign if sign in NAMED else UNNAMED).format(patient=patient, file=at % 2, serial=serial)
        stem = f"{label}/{stem}" if target == "folders" else stem
        header = {sign: f"P{patient}"} if sign in ("PatientID", "PatientName") else {}
        write_image(kind, folder / "in" / (path := stem + ENDINGS[kind]), serial, **header)
        if target == "masks":
            write_mask(kind, folder / "in" / f"{stem}_mask", 4 + at)
        cells = {
            "classes": [label],
            "findings": [at % 2, "" if at == 5 else patient % 2],
            "numbers": [at / 8, 100 + at],
        }
        rows.append([path, *([f"X{patient}"] if sign in COLUMNS else []), *cells.get(target, [])])
        patient_of[path] = patient
    names = {"classes": ["label"], "findings": ["cyst", "mass"], "numbers": ["ml", "age"]}.get(target, [])
    options = {"task": {"masks": "mask", "findings": "multilabel", "numbers": "regression"}.get(target, "class")}
    if target == "folders" and sign in COLUMNS:
        names, rows = ["label"], [[*row, row[0].partition("/")[0]] for row in rows]
    if names or sign in COLUMNS:
        options["labels"] = write_csv(
            folder / "labels.csv", [["file", *([sign] if sign in COLUMNS else []), *names], *rows]
        )
    return options | ({"label_column": names} if names else {}), patient_of


@settings(max_examples=70, suppress_health_check=list(HealthCheck))
@given(studies())
def test_no_patient_is_on_two_sides_and_the_unedited_table_gives_the_same_dataset(tmp_path_factory, study):
    (kind, sign, target, splitting, serials), folder = study, tmp_path_factory.mktemp("study")
    options, patient_of = write_study(folder, kind, sign, target, serials)
    options |= splitting | options_for(kind)
    rows = write_cases(kind, folder / "in", folder / "cases.csv", **options)
    guessed = convert(kind, folder / "in", folder / "guessed", **options)
    split_of = splits_by_case(folder / "guessed")
    assert {row["id"]: row["split"] for row in rows} == split_of
    assert len(rows) == 16
    assert len({(patient_of[row["image"]], split_of[row["id"]]) for row in rows}) == 8
    assert len(guessed.splits) == splitting.get("folds", 2) + ("test" in splitting)
    assert sum(split.groups for split in guessed.splits.values()) == 8
    for name, own in {"bare": options_for(kind), "same": options}.items():
        assert (
            convert(kind, folder / "in", folder / name, cases=folder / "cases.csv", **own).fingerprint
            == guessed.fingerprint
        )


@given(st.lists(st.lists(st.sampled_from(["", "a", "b", "c"]), min_size=6, max_size=6), max_size=4))
def test_joins_are_transitive(signs):
    near = np.eye(6) + sum(np.equal.outer(own, own) & (np.array(own) != "") for own in map(np.array, signs))
    assert joined(signs, 6) == (np.linalg.matrix_power(near, 6) > 0).argmax(axis=1).tolist()


def scans(folder, headers, names=None):
    """DICOM files, and a table that labels them."""
    names = names or [f"f{number:02d}.dcm" for number in range(len(headers))]
    for name, header in zip(names, headers, strict=True):
        write_image("dicom", folder / "in" / name, **header)
    return write_csv(folder / "labels.csv", [("file", "label"), *((name, at % 2) for at, name in enumerate(names))])


def groups_in(dataset):
    return len({row["group"] for row in index(dataset)})


def test_any_shared_sign_joins_two_cases(tmp_path):
    born = {"PatientName": "Doe^Jane", "PatientBirthDate": "19570312"}
    headers = [{"PatientID": "A", **born}, {"PatientID": "B", **born}, {"PatientID": "B"}, {"PatientID": "C"}]
    headers += [
        {"PatientID": "C", "StudyInstanceUID": "1.2"},
        {"StudyInstanceUID": "1.2"},
        *({"PatientID": own} for own in "DEFG"),
    ]
    convert("dicom", tmp_path / "in", tmp_path / "d", labels=scans(tmp_path, headers))
    group_of = {row["id"]: row["group"] for row in index(tmp_path / "d")}
    assert [len({group_of[f"f{at:02d}.dcm"] for at in own}) for own in (range(3), range(3, 6), range(10))] == [1, 1, 6]


def test_a_constant_name_or_id_is_passed_over_where_another_sign_tells_patients_apart(tmp_path):
    constant = {"PatientName": "Anonymous", "PatientBirthDate": "19000101", "StudyInstanceUID": "1.2"}
    convert(
        "dicom",
        tmp_path / "in",
        tmp_path / "d",
        labels=scans(tmp_path, [{"PatientID": own, **constant} for own in "AABBCCDD"]),
    )
    assert groups_in(tmp_path / "d") == 4
    names = [f"patient{at // 2}/{at}.dcm" for at in range(8)]
    convert(
        "dicom", tmp_path / "b/in", tmp_path / "e", labels=scans(tmp_path / "b", [{"PatientID": "ANON"}] * 8, names)
    )
    assert groups_in(tmp_path / "e") == 4


def test_an_id_on_most_of_a_cohort_stops_by_name_and_the_table_is_the_remedy(tmp_path):
    headers = [{"PatientID": "ANON" if at < 7 else f"P{at}", "StudyInstanceUID": f"1.{at}"} for at in range(10)]
    labels = scans(tmp_path, headers)
    with pytest.raises(ScanshardError, match="'ANON' is on 7 of the 10 studies"):
        convert("dicom", tmp_path / "in", tmp_path / "d", labels=labels)
    with pytest.raises(ScanshardError, match=r"'ANON'.*cases.csv is written"):
        write_cases("dicom", tmp_path / "in", tmp_path / "cases.csv", labels=labels)
    with pytest.raises(ScanshardError, match="'ANON'"):
        convert("dicom", tmp_path / "in", tmp_path / "d", cases=tmp_path / "cases.csv")
    table = write_csv(
        tmp_path / "t.csv", [("image", "label", "patient"), *((f"f{at:02d}.dcm", at % 2, at // 2) for at in range(10))]
    )
    convert("dicom", tmp_path / "in", tmp_path / "d", cases=table)
    assert groups_in(tmp_path / "d") == 5


def test_a_chain_of_joins_that_swallows_a_cohort_stops_by_name(tmp_path):
    names = [f"{at}/case{(at + 1) // 2}.dcm" for at in range(16)]
    labels = scans(tmp_path, [{"PatientID": f"P{at // 2}"} for at in range(16)], names)
    with pytest.raises(ScanshardError, match=r"patients named in the paths.*one group of 8 patients"):
        convert("dicom", tmp_path / "in", tmp_path / "d", labels=labels)


def test_one_patient_with_two_studies_has_no_validation_split(tmp_path):
    labels = scans(tmp_path, [{"PatientID": "A", "StudyInstanceUID": f"1.{at // 3}"} for at in range(6)])
    assert list(convert("dicom", tmp_path / "in", tmp_path / "d", labels=labels).splits) == ["train"]


@pytest.mark.parametrize(("tested", "is_apart"), [((1, 2), True), ((3, 7), False), ((1, 2, 3, 4, 5, 6), None)])
def test_split_folders_share_a_patient_unless_each_counts_from_the_start(tmp_path, tested, is_apart):
    names = [f"train/{at % 2}/patient{at:03d}.png" for at in range(1, 7)] + [
        f"test/{at % 2}/patient{at:03d}.png" for at in tested
    ]
    for name in names:
        write_image("images", tmp_path / "in" / name)
    if is_apart is None:
        with pytest.raises(ScanshardError, match="6 patients or groups on both sides"):
            convert("images", tmp_path / "in", tmp_path / "d")
    else:
        convert("images", tmp_path / "in", tmp_path / "d")
        assert list(rejects(tmp_path / "d")) == ([] if is_apart else ["train/1/patient003.png"])


def test_a_site_keeps_its_patients_in_one_split_and_is_never_taken_for_one(tmp_path):
    scans(tmp_path, [{"PatientID": f"P{at // 2}"} for at in range(12)])
    labels = write_csv(
        tmp_path / "t.csv", [("file", "label", "site"), *((f"f{at:02d}.dcm", at % 2, at // 4) for at in range(12))]
    )
    convert("dicom", tmp_path / "in", tmp_path / "d", labels=labels, group_column="site")
    assert (groups_in(tmp_path / "d"), len({row["patient"] for row in index(tmp_path / "d")})) == (3, 6)


@pytest.mark.parametrize("splitting", [{"validation": 0.5}, {"folds": 3}, {"test": 0.3}])
@pytest.mark.parametrize("kind", ["dicom", "images", "volumes", "slides"])
def test_the_same_pixels_are_never_in_two_splits(tmp_path, kind, splitting):
    names = [f"patient{at:02d}{ENDINGS[kind]}" for at in range(20)]
    for at, name in enumerate(names):
        write_image(kind, path := tmp_path / "in" / name, at // 2)
        if at % 2 and kind != "dicom":  # saved again, so that only its pixels are the same
            path.write_bytes(path.read_bytes() + (b"\0" if kind != "volumes" else gzip.compress(b"")))
    labels = write_csv(tmp_path / "t.csv", [("file", "label"), *((name, at // 2 % 2) for at, name in enumerate(names))])
    convert(kind, tmp_path / "in", tmp_path / "d", labels=labels, **splitting, **options_for(kind))
    rows, dropped = index(tmp_path / "d"), rejects(tmp_path / "d")
    assert len({(row["digest"], row["split"]) for row in rows}) == len({row["digest"] for row in rows}) == 10
    assert len(dropped) == 20 - len(rows) > 0
    assert all("its pixels are held out" in each["reason"] for each in dropped.values())
    scanshard.verify(tmp_path / "d")


def test_uncompressed_volumes_with_equal_borders_are_not_copies(tmp_path):
    for at in range(6):
        values = np.zeros((128, 128, 24), np.int16)
        values[:4, :4, 5] = noise((4, 4), at)
        write_nifti(tmp_path / f"in/{'ab'[at % 2]}/{at}.nii", values)
    convert("volumes", tmp_path / "in", tmp_path / "d", task="class")
    assert groups_in(tmp_path / "d") == 6


def test_scans_that_are_named_for_several_modalities_stop(tmp_path):
    for patient in range(3):
        for name in ("CT_image", "MR_T1_image", "PET_image"):
            write_image("volumes", tmp_path / f"in/STS_00{patient}/{name}.nii.gz")
    with pytest.raises(ScanshardError, match=r"several modalities.*image:NAME"):
        convert("volumes", tmp_path / "in", tmp_path / "d")
    with pytest.raises(ScanshardError, match="--where chooses by DICOM headers"):
        convert("volumes", tmp_path / "in", tmp_path / "d", where="Modality=PT")
    rows = [(f"STS_00{at}/CT_image.nii.gz", f"STS_00{at}/PET_image.nii.gz", at % 2) for at in range(3)]
    convert(
        "volumes",
        tmp_path / "in",
        tmp_path / "d",
        cases=write_csv(tmp_path / "t.csv", [("image:CT", "image:PET", "label"), *rows]),
    )
    assert manifest(tmp_path / "d")["schema"]["input"]["channels"] == ["CT", "PET"]


@pytest.mark.parametrize("option", [{"folds": 5}, {"test": 0.2}, {"validation": 0.5}])
def test_a_split_that_cannot_be_drawn_is_refused(tmp_path, option):
    write_tfrecords(tmp_path / "in/a.tfrec", [{"x": 1}])
    with pytest.raises(ScanshardError, match=f"--{next(iter(option))} cannot apply"):
        convert("tfrecords", tmp_path / "in", tmp_path / "d", **option)


def test_further_masks_of_one_image_are_joined(tmp_path):
    for name in "abc":
        write_image("images", tmp_path / f"in/{name}.png")
        write_mask("images", tmp_path / f"in/{name}_mask")
    second = np.zeros((32, 32), np.uint8)
    second[-2:] = 255
    (tmp_path / "in/a_mask_1.png").write_bytes(imagecodecs.png_encode(second))
    assert convert("images", tmp_path / "in", tmp_path / "d").classes == ["background", "1"]
    assert {row["id"]: row["mask_pixels"] for row in index(tmp_path / "d")} == {"a.png": 128, "b.png": 64, "c.png": 64}


def test_a_lone_case_and_names_in_another_unicode_form_are_paired(tmp_path):
    write_image("volumes", tmp_path / "lone/c7/ct.nii.gz")
    write_mask("volumes", tmp_path / "lone/c7/masks/liver")
    write_image("volumes", tmp_path / "forms/images/M\xfcller.nii.gz")
    write_mask("volumes", tmp_path / "forms/labels/mu\u0308ller")
    for name in ("lone", "forms"):
        convert("volumes", tmp_path / name, tmp_path / f"{name}-data")
        assert [row["mask_pixels"] for row in index(tmp_path / f"{name}-data")] == [8]


def test_a_patient_whose_row_is_deleted_leaves_a_segmentation_study(tmp_path):
    for at in range(5):
        write_image("volumes", tmp_path / f"in/patient{at}/ct.nii.gz")
        write_mask("volumes", tmp_path / f"in/patient{at}/seg")
    labels = write_csv(tmp_path / "t.csv", [("patient_id", "site"), *((f"patient{at}", at) for at in range(4))])
    convert("volumes", tmp_path / "in", tmp_path / "d", labels=labels, task="mask")
    assert sorted(splits_of(tmp_path / "d")) == [f"patient{at}/ct.nii.gz" for at in range(4)]
    assert rejects(tmp_path / "d")["patient4/ct.nii.gz"]["reason"] == "no row of --labels names it"
