import gzip
import io
import os
import shutil

import pyarrow.parquet as pq
import pytest

from scanshard import ScanshardError
from tests.support import convert, dicom, index, manifest, noise, records, rejects, save, write_csv, write_scans


@pytest.fixture
def scans(tmp_path):
    write_scans(tmp_path / "scans")
    return tmp_path / "scans"


def labels_after(scans, rows, **options):
    out = scans.parent / "out"
    convert("dicom", scans, out, labels=write_csv(scans.parent / "table.csv", rows), overwrite=True, **options)
    return {row["id"]: row["label"] for row in index(out)}


EXPECTED = {f"p{patient}/scan{patient}-{number}.dcm": patient % 2 for patient in range(10) for number in range(2)}


def test_dicom_is_found_by_content(tmp_path):
    source = tmp_path / "in"
    save(dicom(noise(), SeriesInstanceUID="1.1"), source / "a/b/c/one.dcm")
    save(dicom(noise(), SeriesInstanceUID="1.2"), source / "a/IM0001")
    save(dicom(noise()), source / "ß [x]/扫描 1.jpg")
    (source / "no-preamble").write_bytes((source / "a/IM0001").read_bytes()[132:])
    bare, content = dicom(noise()), io.BytesIO()
    del bare.file_meta
    bare.save_as(content, implicit_vr=True)
    (source / "no-meta").write_bytes(content.getvalue())
    (source / "notes.xml").write_text("<notes/>")
    (source / "._one.dcm").write_bytes(b"\0\5\26\7")
    (source / "empty.dcm").touch()
    (source / "dangling").symlink_to("nowhere")
    (source / "a/loop").symlink_to(source)
    os.mkfifo(source / "pipe")
    shutil.copy(source / "a/IM0001", os.fsencode(source) + b"/caf\xe9")

    convert("dicom", source, tmp_path / "out", max_rejected=0.5)
    assert records(tmp_path / "out").keys() == {
        "a/b/c/one.dcm",
        "a/IM0001",
        "ß [x]/扫描 1.jpg",
        "no-preamble",
        "no-meta",
    }
    statuses = {path: each["status"] for path, each in rejects(tmp_path / "out").items()}
    assert statuses == dict.fromkeys(["notes.xml", "._one.dcm"], "skipped") | dict.fromkeys(
        ["empty.dcm", "dangling", "pipe", "caf\udce9"], "rejected"
    )
    assert manifest(tmp_path / "out")["inputs"] == {"found": 11, "written": 5, "skipped": 2, "rejected": 4}


def test_no_patient_identifier_enters_the_dataset(tmp_path):
    secrets = {"PatientName": "Secret^Name", "PatientID": "SECRETID42", "PatientBirthDate": "19470311"}
    save(dicom(noise(), **secrets), tmp_path / "in/a.dcm")
    labels = write_csv(tmp_path / "l.csv", [("file", "label", "patient_id"), ("a.dcm", 1, "SECRETID42")])
    convert("dicom", tmp_path / "in", tmp_path / "out", labels=labels)
    for path in filter(lambda path: path.is_file(), (tmp_path / "out").rglob("*")):
        content = path.read_bytes()
        if path.suffix == ".gz":
            content = gzip.decompress(content)
        elif path.suffix == ".parquet":
            content = repr(pq.read_table(path).to_pylist()).encode()
        assert not any(secret.encode() in content for secret in secrets.values()), path


@pytest.mark.parametrize(
    "spell",
    [
        lambda path: path,
        lambda path: path.split("/")[1],
        lambda path: path.split("/")[1].removesuffix(".dcm"),
        lambda path: path.removesuffix(".dcm"),
        lambda path: "./" + path,
        lambda path: "C:\\data\\scans\\" + path.replace("/", "\\"),
        lambda path: f" scans/{path} ",
    ],
)
def test_labels_join_by_path_name_or_stem(scans, spell):
    rows = [("which", "sick"), *((spell(path), label) for path, label in reversed(EXPECTED.items()))]
    assert labels_after(scans, rows) == EXPECTED


@pytest.mark.parametrize("keyword", ["SOPInstanceUID", "SeriesInstanceUID", "StudyInstanceUID", "PatientID"])
def test_labels_join_by_uid(tmp_path, keyword):
    for number in range(4):
        save(dicom(noise(seed=number), **{keyword: f"1.2.{number}"}), tmp_path / f"in/{'abcd'[number]}")
    rows = [("key", "label"), *((f"1.2.{number}", number % 2) for number in range(4))]
    assert labels_after(tmp_path / "in", rows) == {"a": 0, "b": 1, "c": 0, "d": 1}


def test_numbered_files_are_not_joined_to_a_column_of_other_numbers(tmp_path):
    for number in range(4):
        save(dicom(noise(seed=number)), tmp_path / f"in/{number}.dcm")
    rows = [(0, 3, 1), (1, 2, 1), (2, 1, 0), (3, 0, 0)]
    assert labels_after(tmp_path / "in", [("rank", "id", "label"), *rows]) == {
        "0.dcm": 0,
        "1.dcm": 0,
        "2.dcm": 1,
        "3.dcm": 1,
    }
    with pytest.raises(ScanshardError, match="--id-column"):
        labels_after(tmp_path / "in", [("rank", "scan", "label"), *rows])


def test_unmatched_rows_and_files_are_counted_and_shown(scans, said):
    rows = [("file", "label"), *list(EXPECTED.items())[3:], ("ghost.dcm", 8)]
    found = labels_after(scans, rows)
    out = scans.parent / "out"
    assert {row["id"] for row in index(out) if row["split"] == "test"} == {"p0/scan0-0.dcm", "p0/scan0-1.dcm"}
    assert "label" not in records(out)["p0/scan0-0.dcm"]
    # Its patient's other scan is labelled, so it can be in neither split.
    assert "p1/scan1-0.dcm" not in found
    assert "would leak" in rejects(out)["p1/scan1-0.dcm"]["reason"]
    assert manifest(out)["facts"].items() >= {"unmatched_rows": 1, "unlabelled_files": 3}.items()
    assert manifest(out)["classes"] == ["0", "1"]
    assert "'ghost.dcm' (line 19)" in said()
    assert "3 files had no label" in said()


def test_a_labelled_file_that_is_not_dicom_is_rejected(scans):
    (scans / "odd").write_text("not an image")
    labels_after(scans, [("file", "label"), *EXPECTED.items(), ("odd", 1)])
    assert rejects(scans.parent / "out")["odd"]["status"] == "rejected"


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        ([("file", "label"), ("scan0-0", 0), ("p0/scan0-0.dcm", 1)], {}, "lines 2 and 3 disagree about p0/scan0-0.dcm"),
        ([("file", "a", "b"), ("scan0-0", 0, 1)], {}, "--label-column: file, a, b"),
        ([("file", "contrast"), ("scan0-0", 0)], {"label_column": "contrst"}, "Did you mean 'contrast'"),
        ([("file", "label"), ("other", 0)], {}, "No row of .*table.csv names a file"),
        ([("file", "label"), ("scan0-0", 0.37)], {}, "line 2: '0.37' .* is a measurement"),
        ([("file", "label"), ("scan0-0", "Cyst"), ("scan0-1", "cyst")], {}, "only in case"),
        ([("file", "label"), ("scan0-0", 0), ("scan0-1", 1), ("scan1-0", "O")], {}, "line 4: 'O' .* among 0s and 1s"),
        ([("file", "label"), ("scan0-0", 0.5), ("scan0-1", "#DIV/0!")], {}, "line 3: .* a spreadsheet's error"),
        ([("scan0-0", 0), ("scan0-1", 1)], {}, "has no header"),
        ([("file", "label"), ("scan0-0", "")], {}, "no label for any file"),
    ],
)
def test_doubtful_labels_are_refused(scans, rows, options, message):
    with pytest.raises(ScanshardError, match=message):
        labels_after(scans, rows, **options)


def test_a_name_that_several_files_have_is_refused(tmp_path):
    for path in ("IM1", "a/IM1"):
        save(dicom(noise(seed=list(path.encode()))), tmp_path / "in" / path)
    with pytest.raises(ScanshardError, match="'IM1' could be any of IM1, a/IM1"):
        labels_after(tmp_path / "in", [("file", "label"), ("IM1", 0), ("a/IM1", 1)])
    assert labels_after(tmp_path / "in", [("file", "label"), ("./IM1", 0), ("a/IM1", 1)]) == {"IM1": 0, "a/IM1": 1}


@pytest.mark.parametrize(
    ("cells", "classes", "labels"),
    [
        (["1.0", "FALSE", "yes", "NA"], ["0", "1"], [1, 0, 1, None]),
        (["1", "1", "1", "1"], ["0", "1"], [1, 1, 1, 1]),
        (["10", "2", "2.0", "-1"], ["-1", "2", "10"], [2, 1, 1, 0]),
        (["N", "F", "T", "N"], ["F", "N", "T"], [1, 0, 2, 1]),
        (["mild", "nan", "severe", "#N/A"], ["mild", "severe"], [0, None, 1, None]),
        (["mild", "None", "severe", ""], ["None", "mild", "severe"], [1, 0, 2, None]),
    ],
)
def test_classes(tmp_path, cells, classes, labels):
    for name in "abcd":
        save(dicom(noise(seed=list(name.encode()))), tmp_path / "in" / name)
    assert labels_after(tmp_path / "in", [("file", "label"), *zip("abcd", cells, strict=True)]) == dict(
        zip("abcd", labels, strict=True)
    )
    assert manifest(tmp_path / "out")["classes"] == classes


@pytest.mark.parametrize("seed", range(4))
def test_files_that_share_a_uid_are_all_kept_in_one_split(tmp_path, said, seed):
    rows = [("file", "label")]
    for number in range(8):
        instance = "1.2.3" if number < 3 else f"1.2.4.{number}"
        save(dicom(noise(seed=number), PatientID=f"P{number}", SOPInstanceUID=instance), tmp_path / f"in/f{number}")
        rows.append((f"f{number}", number % 2))
    assert len(labels_after(tmp_path / "in", rows, validation=0.5, seed=seed)) == 8
    assert len({row["split"] for row in index(tmp_path / "out") if row["id"] in ("f0", "f1", "f2")}) == 1
    assert "3 files share a SOPInstanceUID" in said()


def test_a_group_column_replaces_an_anonymisers_one_patient(tmp_path):
    for number in range(8):
        save(dicom(noise(seed=number), PatientID="ANON"), tmp_path / f"in/f{number}")
    rows = [("file", "label", "site"), *((f"f{number}", number % 2, number // 2) for number in range(8))]
    with pytest.raises(ScanshardError, match="The PatientID 'ANON' is on 8 of the 8 studies"):
        labels_after(tmp_path / "in", rows)
    labels_after(tmp_path / "in", rows, group_column="site", folds=4)
    folds = {row["id"]: row["split"] for row in index(tmp_path / "out")}
    assert all(folds[f"f{number}"] == folds[f"f{number + 1}"] for number in range(0, 8, 2))
    assert set(folds.values()) == {"fold0", "fold1", "fold2", "fold3"}


def test_scans_without_a_patient_id_are_not_said_to_be_grouped_by_patient(tmp_path):
    for number in range(8):
        save(dicom(noise(seed=number), PatientID="", StudyInstanceUID=f"1.{number}"), tmp_path / f"in/f{number}")
    rows = [("file", "label"), *((f"f{number}", number % 2) for number in range(8))]
    with pytest.raises(ScanshardError, match="There is no PatientID in 8 studies"):
        labels_after(tmp_path / "in", rows)
    labels_after(tmp_path / "in", rows, validation=0)
    assert manifest(tmp_path / "out")["reading"]["Groups"] == "studies"


def test_a_damaged_slice_without_an_extension_is_rejected(tmp_path):
    for number in range(3):
        save(dicom(noise(seed=number)), tmp_path / f"in/series/IM{number}")
    for name in ("series/IM10", "series/VERSION", "series/notes2", "IM11"):
        (tmp_path / "in" / name).write_bytes(bytes(200))
    convert("dicom", tmp_path / "in", tmp_path / "out", max_rejected=1)
    assert [path for path, own in rejects(tmp_path / "out").items() if own["status"] == "rejected"] == ["series/IM10"]
