"""A case table that the user has typed or corrected is obeyed, or refused with the number of the row."""

import openpyxl
import pytest

import scanshard
from scanshard import ScanshardError
from tests.cases.studies import ENDINGS, options_for, save_rows, splits_by_case, write_cases, write_image, write_mask
from tests.support import cli, convert, dicom, index, labels_of, manifest, noise, read_csv, rejects, save, write_csv

KINDS = ["dicom", "images", "volumes", "slides"]


class Study:
    """Six patients with two images each, and the table that is guessed for them."""

    def __init__(self, folder, kind, *, masks=False):
        self.kind, self.source, self.table, self.dataset = kind, folder / "in", folder / "cases.csv", folder / "d"
        for at in range(12):
            stem = self.source / ("" if masks else "ab"[at // 2 % 2]) / f"patient{at // 2}_scan{at % 2}"
            write_image(kind, f"{stem}{ENDINGS[kind]}")
            if masks:
                write_mask(kind, f"{stem}_mask")
        self.rows = write_cases(kind, self.source, self.table, task="mask" if masks else "class", **options_for(kind))

    def convert(self, rows=None, **options):
        save_rows(self.table, rows or self.rows)
        convert(self.kind, self.source, self.dataset, cases=self.table, **options, **options_for(self.kind))
        return splits_by_case(self.dataset)


@pytest.mark.parametrize("kind", KINDS)
def test_edits_are_obeyed(tmp_path, kind):
    study = Study(tmp_path, kind)
    rows = [row for row in study.rows if row["patient"] != "patient2"]
    for row in rows:
        row["split"] = "test" if row["patient"] == "patient4" else row["split"]
    rows[0] |= {"label": "c", "id": "=first"}
    assert study.convert(rows[::-1]) == {row["id"]: row["split"] for row in rows}
    classes = manifest(study.dataset)["classes"]
    assert {row.get("slide") or row["id"]: classes[row["label"]] for row in index(study.dataset)} == {
        row["id"]: row["label"] for row in rows
    }
    assert sorted(rejects(study.dataset)) == [row["image"] for row in study.rows if row["patient"] == "patient2"]


@pytest.mark.parametrize("kind", list(ENDINGS))
def test_two_oddly_named_files_are_paired(tmp_path, kind):
    study = Study(tmp_path, kind, masks=True)
    write_image(kind, study.source / f"late/-x (1){ENDINGS[kind]}")
    drawn = write_mask(kind, study.source / "from Ann/v2 final", 5).relative_to(study.source)
    split_of = study.convert([*study.rows, {"image": f"late/-x (1){ENDINGS[kind]}", "mask": drawn, "id": "odd"}])
    assert split_of["odd"] in ("train", "validation")
    (own,) = (row for row in index(study.dataset) if row["id"].startswith("odd"))
    assert own["mask_pixels"] == (5 if kind == "volumes" else 25)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"image": "a/gone.png"}, "line 4: there is no 'a/gone.png'"),
        ({"mask": "gone.png"}, "line 4: there is no file 'gone.png'"),
        ({"image": ""}, "line 4: it needs a file"),
        ({"id": "patient0_scan0.png"}, "line 4: the id 'patient0_scan0.png' is also that of line 2"),
        ({"image": "patient0_scan1.png", "id": "new"}, "line 4: the image 'patient0_scan1.png' is also that of line 3"),
        ({"split": "test"}, r"line 5: its patient 'patient1' is in \w+ here, and in test on line 4"),
        ({"split": "holdout"}, "line 4: 'holdout' in column 'split' is not train"),
        ({"mask": "1 5000"}, "line 4: its RLE reaches pixel 5,000"),
    ],
)
def test_a_wrong_row_is_refused_with_its_number(tmp_path, change, message):
    study = Study(tmp_path, "images", masks=True)
    study.rows[2] |= change
    with pytest.raises(ScanshardError, match=f"cases.csv, {message}"):
        study.convert()
    assert not list(study.dataset.glob("*.gz"))


def test_blank_splits_are_drawn_and_follow_their_patient(tmp_path):
    study = Study(tmp_path, "images")
    rows = [row | {"split": ""} for row in study.rows]
    rows[0]["split"] = "test"
    split_of = study.convert(rows)
    assert {id for id, split in split_of.items() if split == "test"} == {row["id"] for row in rows[:2]}
    assert set(split_of.values()) == {"train", "validation", "test"}


def test_a_written_patient_overrules_the_path_and_a_missing_one_is_found(tmp_path):
    study = Study(tmp_path, "images")
    study.convert([{"image": row["image"], "label": row["label"]} for row in study.rows])
    assert len({row["group"] for row in index(study.dataset)}) == 6
    study.convert([row | {"patient": f"own{at}", "split": ""} for at, row in enumerate(study.rows)], overwrite=True)
    assert len({row["group"] for row in index(study.dataset)}) == 12


def test_a_patient_on_first_rows_only_is_refused(tmp_path):
    for at in range(6):
        write_image("images", tmp_path / f"in/{at}.png")
    rows = [(f"{at}.png", at // 2 % 2, "" if at % 2 else f"P{at}") for at in range(6)]
    for option in ("cases", "labels"):
        table = write_csv(tmp_path / "t.csv", [("image", "label", "patient"), *rows])
        with pytest.raises(ScanshardError, match=r"line 3, 5.*: the patient is blank in 3 rows"):
            convert("images", tmp_path / "in", tmp_path / "d", **{option: table})


def test_options_that_the_table_leaves_no_room_for_are_refused(tmp_path):
    study = Study(tmp_path, "images")
    for option in ({"folds": 2}, {"test": 0.3}):
        with pytest.raises(ScanshardError, match=f"--{next(iter(option))} cannot apply"):
            study.convert(**option)


@pytest.mark.parametrize("form", ["semicolons", "workbook", "windows"])
def test_it_is_read_as_people_save_it(tmp_path, form):
    names = ["M\xfcller/a.png", "b.png", "c.png"]
    for name in names:
        write_image("images", tmp_path / "in" / name)
    rows = [
        [" Image ", "Label", "Patient ID", "notes"],
        [".\\mu\u0308ller\\A.PNG", "1.0", "7", "x"],
        [],
        [f"{tmp_path}/in/b.png", "0", "007", ""],
        ["c.png ", "TRUE", "8", ""],
    ]
    if form == "workbook":
        workbook = openpyxl.Workbook()
        for row in [["My study"], *rows]:
            workbook.active.append(row)
        workbook.save(table := tmp_path / "t.xlsx")
    else:
        text = "\r\n".join(";".join(row) for row in rows).replace("u\u0308", "\xfc")
        (table := tmp_path / "t.csv").write_bytes(text.encode("utf-8-sig" if form == "semicolons" else "cp1252"))
    convert(
        "images", tmp_path / "in", tmp_path / "d", cases=table, table_encoding="cp1252" if form == "windows" else None
    )
    assert labels_of(tmp_path / "d") == dict(zip(names, "101", strict=True))
    assert len({row["group"] for row in index(tmp_path / "d")}) == 2


def test_a_series_is_its_folder_with_its_uid_where_that_holds_several(tmp_path):
    for folder, series in (("p1", "1.1"), ("p2", "1.2"), ("p2", "1.3")):
        for at in range(3):
            place = {
                "ImagePositionPatient": [0, 0, at],
                "ImageOrientationPatient": [1, 0, 0, 0, 1, 0],
                "PixelSpacing": [1, 1],
            }
            scan = dicom(noise(seed=[at, int(series[-1])]), PatientID=folder, SeriesInstanceUID=series, **place)
            save(scan, tmp_path / "in" / folder / f"{series}-{at}")
    rows = write_cases("volumes", tmp_path / "in", tmp_path / "cases.csv")
    assert [(row["image"], row["id"], row["patient"]) for row in rows] == [
        ("p1", "p1", "p1"),
        ("p2#1.2", "p2#0", "p2"),
        ("p2#1.3", "p2#1", "p2"),
    ]
    table = write_csv(tmp_path / "t.csv", [("image", "label"), ("p1/", "a"), ("p2#1.3", "b")])
    convert("volumes", tmp_path / "in", tmp_path / "v", cases=table)
    assert labels_of(tmp_path / "v") == {"p1": "a", "p2#1": "b"}
    convert("dicom", tmp_path / "in", tmp_path / "s", cases=table)
    assert labels_of(tmp_path / "s") == {
        f"{name}-{at}": label for name, label in (("p1/1.1", "a"), ("p2/1.3", "b")) for at in range(3)
    }
    for cell, message in (("p2", "holds several series. Name one: p2#1.2, p2#1.3"), ("p2#9", "is no image or series")):
        with pytest.raises(ScanshardError, match=f"line 2: '{cell}' {message}"):
            convert(
                "volumes", tmp_path / "in", tmp_path / "e", cases=write_csv(table, [("image", "label"), (cell, "a")])
            )


def test_a_table_of_labels_with_images_and_masks_gives_those_pairs(tmp_path):
    for at in range(4):
        write_image("images", tmp_path / f"in/fundus/{at}.png")
        write_mask("images", tmp_path / f"in/manual1/m{3 - at}", 3 + at)
    table = write_csv(
        tmp_path / "in/pairs.csv", [("image", "mask"), *((f"{at}.png", f"m{3 - at}.png") for at in range(4))]
    )
    convert("images", tmp_path / "in", tmp_path / "d", labels=table)
    assert {row["id"]: row["mask_pixels"] for row in index(tmp_path / "d")} == {
        f"fundus/{at}.png": (3 + at) ** 2 for at in range(4)
    }
    scanshard.init(tmp_path / "in", tmp_path / "c.yaml")
    assert 'cases: "in/pairs.csv"' in (tmp_path / "c.yaml").read_text()


def test_masks_outside_the_source_are_named_by_their_whole_paths(tmp_path):
    for at in range(4):
        write_image("images", tmp_path / f"in/{at}.png")
        write_mask("images", tmp_path / f"drawn/{at}")
    write_cases("images", tmp_path / "in", tmp_path / "cases.csv", masks=tmp_path / "drawn")
    guessed = convert("images", tmp_path / "in", tmp_path / "a", masks=tmp_path / "drawn")
    assert (
        convert("images", tmp_path / "in", tmp_path / "b", cases=tmp_path / "cases.csv").fingerprint
        == guessed.fingerprint
    )
    write_mask("images", tmp_path / "drawn/0", 3)
    with pytest.raises(ScanshardError, match="made from other inputs"):
        convert("images", tmp_path / "in", tmp_path / "b", cases=tmp_path / "cases.csv")


def test_the_competitions_table_gives_the_same_dataset(rsna_folder, tmp_path):
    write_cases("rsna", rsna_folder, tmp_path / "cases.csv")
    guessed = convert("rsna", rsna_folder, tmp_path / "a", neighbors=1)
    assert (
        convert("rsna", rsna_folder, tmp_path / "b", cases=tmp_path / "cases.csv", neighbors=1).fingerprint
        == guessed.fingerprint
    )


def test_the_command_never_replaces_a_corrected_table(tmp_path):
    study = Study(tmp_path, "images")
    assert f"--cases {study.table}" in cli("cases", "images", study.source, study.table).stderr
    save_rows(study.table, study.rows[1:])
    assert "may hold your corrections" in cli("cases", "images", study.source, study.table, check=False).stderr
    assert len(read_csv(study.table)) == 11


def test_the_table_that_a_pipeline_used_is_kept_and_its_edits_are_not_lost(tmp_path):
    study, used = Study(tmp_path, "images"), tmp_path / "out/cases.csv"
    for _ in range(2):  # the second time the dataset is up to date
        convert("images", study.source, study.dataset, case_table=used, refresh=True)
        assert read_csv(used) == study.rows
        used.unlink()
    convert("images", study.source, study.dataset, case_table=used, refresh=True)
    save_rows(used, study.rows[2:])
    with pytest.raises(ScanshardError, match="To use it, add `cases: "):
        convert("images", study.source, study.dataset, case_table=used, refresh=True)
    assert (
        convert("images", study.source, study.dataset, cases=used, case_table=used, refresh=True).inputs.written == 10
    )
    assert read_csv(used) == study.rows[2:]


def test_predict_reads_exactly_the_rows(tmp_path):
    study = Study(tmp_path, "images")
    study.convert()
    scanshard.train(study.dataset, tmp_path / "m", model="tests.custom_model:tiny", epochs=1)
    table = save_rows(tmp_path / "few.csv", [row | {"id": f"new{at}"} for at, row in enumerate(study.rows[:3])])
    scanshard.predict(tmp_path / "m", study.source, tmp_path / "p", cases=table)
    assert sorted(row["id"] for row in read_csv(tmp_path / "p/predictions.csv")) == ["new0", "new1", "new2"]


def without(row, *names):
    return {name: cell for name, cell in row.items() if name not in names}


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda at, row: without(row, "patient") | {"Patienten-Nr": at // 2}, "'Patienten-Nr' would be ignored"),
        (lambda at, row: row | {"patient": "1,23450E+11"} if at == 3 else row, "line 5: a spreadsheet has rounded"),
        (
            lambda at, row: row | {"label": "", "split": "train"} if at == 3 else row,
            "line 5: it is in train, and",
        ),
        (lambda at, row: without(row, "label") | {"label:a": 11 if at == 3 else at % 2}, "line 5: '11' .*not 0, 1"),
    ],
)
def test_a_slip_in_a_spreadsheet_is_refused(tmp_path, edit, message):
    study = Study(tmp_path, "images")
    with pytest.raises(ScanshardError, match=message):
        study.convert([edit(at, row) for at, row in enumerate(study.rows)])


def test_a_mask_that_is_copied_down_to_another_patient_is_refused(tmp_path):
    study = Study(tmp_path, "volumes", masks=True)
    study.rows[1]["mask"] = study.rows[0]["mask"]
    assert len(study.convert()) == 12
    study.rows[2]["mask"] = study.rows[0]["mask"]
    with pytest.raises(ScanshardError, match=r"line 4: the mask .* another patient, on line 2"):
        study.convert(overwrite=True)


def typed_study(folder):
    for at in range(20):
        write_image("images", folder / f"in/{at}.png")
    return [{"image": f"{at}.png", "id": at, "label": at // 2 % 2, "patient": f"x{at // 2}"} for at in range(20)]


def convert_typed(folder, rows, **options):
    save_rows(folder / "t.csv", rows)
    return convert("images", folder / "in", folder / "d", cases=folder / "t.csv", refresh=True, **options)


def test_one_blank_among_typed_patients_is_refused(tmp_path):
    rows = typed_study(tmp_path)
    rows[5]["patient"] = ""
    with pytest.raises(ScanshardError, match="line 7: the patient is blank"):
        convert_typed(tmp_path, rows)


def test_rows_that_had_no_mask_are_learnt_once_they_are_given_one(tmp_path):
    for at in range(6):
        write_image("volumes", tmp_path / f"in/{at}.nii.gz")
    rows = write_cases("volumes", tmp_path / "in", tmp_path / "t.csv")
    assert {(row["mask"], row["split"]) for row in rows} == {("", "")}
    masks = [write_mask("volumes", tmp_path / f"in/drawn {'abcdef'[at]}").name for at in range(6)]
    save_rows(tmp_path / "t.csv", [row | {"mask": mask} for row, mask in zip(rows, masks, strict=True)])
    assert list(convert("volumes", tmp_path / "in", tmp_path / "d", cases=tmp_path / "t.csv").splits) == [
        "train",
        "validation",
    ]


def test_cases_keep_their_splits_when_their_ids_and_patients_are_renamed(tmp_path):
    rows = typed_study(tmp_path)
    convert_typed(tmp_path, rows, test=0.25)
    before = splits_by_case(tmp_path / "d")
    convert_typed(tmp_path, [row | {"id": f"n{row['id']}", "patient": f"y{row['patient']}"} for row in rows], test=0.25)
    assert splits_by_case(tmp_path / "d") == {f"n{id}": split for id, split in before.items()}


def test_a_record_that_changes_split_is_named(tmp_path, capsys):
    rows = [row | {"split": "test" if row["id"] < 2 else "train"} for row in typed_study(tmp_path)]
    convert_typed(tmp_path, rows)
    rows[0] |= {"patient": "x5", "split": ""}
    convert_typed(tmp_path, rows)
    assert "1 record changed split, such as 0 (test to train)" in capsys.readouterr().err


def test_a_label_in_the_test_split_does_not_change_what_training_reads(tmp_path):
    rows = [row | {"split": "test" if row["id"] < 2 else ""} for row in typed_study(tmp_path)]
    before = convert_typed(tmp_path, rows)
    after = convert_typed(tmp_path, [rows[0] | {"label": 1}, *rows[1:]])
    assert after.training_fingerprint == before.training_fingerprint
    assert after.fingerprint != before.fingerprint


def test_two_patients_studies_of_one_name_are_two_studies(tmp_path):
    convert_typed(tmp_path, [row | {"study": "baseline"} for row in typed_study(tmp_path)])
    assert len({row["study"] for row in index(tmp_path / "d")}) == 10
