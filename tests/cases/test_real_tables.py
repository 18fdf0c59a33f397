"""The tables of public data sets, with stand-in images for a sample of their rows."""

import pytest

import scanshard
from scanshard import ScanshardError
from scanshard.support.config.file import read_config
from scanshard.support.config.validation import given
from tests.support import convert, index, labels_of, manifest, read_csv, splits_of, stand_ins


@pytest.fixture
def table(real):
    def opened(name, count=120):
        rows = read_csv(real / "label-tables" / name, "utf-8-sig")
        return real / "label-tables" / name, rows[:: len(rows) // count or 1]

    return opened


def test_nih_findings(table, tmp_path):
    path, rows = table("nih-cxr14/sample_labels.csv", 600)
    source = stand_ins(tmp_path / "in", [row["Image Index"] for row in rows])
    with pytest.raises(ScanshardError, match="--label-column: Image Index, Finding Labels"):
        convert("images", source, tmp_path / "d", labels=path)
    names = convert("images", source, tmp_path / "d", labels=path, label_column="Finding Labels").classes
    assert names == sorted({name for row in rows for name in row["Finding Labels"].split("|")} - {"No Finding"})
    assert labels_of(tmp_path / "d") == {
        row["Image Index"]: [name in row["Finding Labels"].split("|") for name in names] for row in rows
    }
    assert len({row["group"] for row in index(tmp_path / "d")}) == len({row["Patient ID"] for row in rows})
    with pytest.raises(ScanshardError, match=r"Y' in column 'Patient Age' is not a number"):
        convert("images", source, tmp_path / "e", labels=path, label_column="Patient Age", task="regression")


def test_ct_ich_with_its_key_of_two_columns(table, tmp_path):
    path, rows = table("ct-ich/hemorrhage_diagnosis.csv", 300)
    files = {f"{int(row['PatientNumber']):03d}/brain/{row['SliceNumber']}.png": row for row in rows}
    source, names = stand_ins(tmp_path / "in", files), list(rows[0])[2:]
    with pytest.raises(ScanshardError, match="--id-column A,B"):
        convert("images", source, tmp_path / "d", labels=path, task="multilabel", label_column=names)
    convert("images", source, tmp_path / "d", labels=path, task="multilabel", id_column="PatientNumber,SliceNumber")
    assert labels_of(tmp_path / "d") == {file: [int(row[name]) for name in names] for file, row in files.items()}
    assert len({(id[:3], split) for id, split in splits_of(tmp_path / "d").items()}) == 82


def test_cq500_exams(table, tmp_path):
    path, rows = table("cq500/reads.csv", 40)
    files = {f"{row['name']}/thin/CT{number}.dcm": row for row in rows for number in range(2)}
    names = convert(
        "dicom", stand_ins(tmp_path / "in", files), tmp_path / "d", labels=path, label_column="R1:*"
    ).classes
    assert len(names) == 14
    assert labels_of(tmp_path / "d") == {file: [int(row[name]) for name in names] for file, row in files.items()}


def test_rsna_lumbar_grades_and_series(table, tmp_path):
    series_path, series = table("rsna-lumbar/train_series_descriptions.csv", 60)
    files = {f"{row['study_id']}/{row['series_id']}/{number}.dcm": row for row in series for number in (1, 2)}
    source, (path, rows) = stand_ins(tmp_path / "in", files), table("rsna-lumbar/train.csv", 9999)
    grades = {row["study_id"]: row["left_subarticular_stenosis_l4_l5"] or None for row in rows}
    convert("dicom", source, tmp_path / "d", labels=path, label_column="left_subarticular_stenosis_l4_l5")
    assert labels_of(tmp_path / "d") == {file: grades[row["study_id"]] for file, row in files.items()}
    with pytest.raises(ScanshardError, match=r"is not 0, 1 or empty.*name one column of classes"):
        convert("dicom", source, tmp_path / "e", labels=path, label_column="spinal_canal*")
    convert("dicom", source, tmp_path / "e", labels=series_path)
    assert labels_of(tmp_path / "e") == {file: row["series_description"] for file, row in files.items()}
    for name in ("sample_submission.csv", "test_series_descriptions.csv"):
        with pytest.raises(ScanshardError, match=r"No row of .* names a file"):
            convert("dicom", source, tmp_path / "f", labels=path.with_name(name))


def test_rsna_pneumonia_with_a_row_for_each_box(table, tmp_path):
    path, rows = table("rsna-pneumonia/stage_2_train_labels.csv")
    expected = {f"{row['patientId']}.dcm": row["Target"] for row in rows}
    convert("dicom", stand_ins(tmp_path / "in", expected), tmp_path / "d", labels=path)
    assert labels_of(tmp_path / "d") == expected


def test_rsna_bone_age(table, tmp_path):
    path, rows = table("rsna-bone-age/boneage-training-dataset.csv")
    source = stand_ins(tmp_path / "in", [f"{row['id']}.png" for row in rows])
    convert("images", source, tmp_path / "e", labels=path, label_column="boneage")
    assert labels_of(tmp_path / "e") == {f"{row['id']}.png": [int(row["boneage"])] for row in rows}
    with pytest.raises(ScanshardError, match=r"No row of .* names a file"):
        convert("images", source, tmp_path / "f", labels=path.with_name("boneage-test-dataset.csv"))


def test_siim_folds_whose_names_end_otherwise(table, tmp_path):
    path, rows = table("siim-folds/train_folds_5.csv")
    files = {row["fname"].replace(".png", ".dcm"): row for row in rows}
    convert("dicom", stand_ins(tmp_path / "in", files), tmp_path / "d", labels=path, split_column="fold")
    assert labels_of(tmp_path / "d") == {file: row["exist_labels"] for file, row in files.items()}
    assert splits_of(tmp_path / "d") == {file: f"fold{row['fold']}" for file, row in files.items()}


def test_panda_folds_from_one(table, tmp_path):
    path, rows = table("panda/train-5kfold.csv")
    source = stand_ins(tmp_path / "in", [f"{row['image_id']}.png" for row in rows])
    convert("images", source, tmp_path / "d", labels=path, label_column="isup_grade", split_column="kfold")
    assert manifest(tmp_path / "d")["classes"] == list("012345")
    assert splits_of(tmp_path / "d") == {f"{row['image_id']}.png": f"fold{row['kfold']}" for row in rows}


@pytest.mark.parametrize(
    ("name", "file", "expected"),
    [
        ("nih-cxr14/sample_labels.csv", "{Image Index}", {"label_column": "Finding Labels", "task": "multilabel"}),
        ("rsna-bone-age/boneage-training-dataset.csv", "{id}.png", {"label_column": "boneage", "task": "regression"}),
        ("rsna-pneumonia/stage_2_train_labels.csv", "{patientId}.dcm", {"label_column": "Target"}),
        ("siim-folds/train_folds_5.csv", "{fname}", {"label_column": "exist_labels", "split_column": "fold"}),
        ("panda/train-5kfold.csv", "{image_id}.png", {"label_column": "isup_grade", "split_column": "kfold"}),
        ("rsna-lumbar/train.csv", "{study_id}/1/1.dcm", None),
    ],
)
def test_init_guesses_the_likely_columns_or_none(table, tmp_path, name, file, expected):
    path, rows = table(name, 30)
    source = stand_ins(tmp_path / "in", [file.format_map(row) for row in rows])
    for each in path.parent.iterdir():
        (source / each.name).write_bytes(each.read_bytes())
    scanshard.init(source, tmp_path / "c.yaml")
    found = given(read_config(tmp_path / "c.yaml").convert)
    assert found.pop("encoding", None) in (None, "packed")
    assert found == {"labels": str(source / path.name), **(expected or {})}
