"""The user's own splits, and labels from folders."""

from collections import Counter

import numpy as np
import pytest

import scanshard
from scanshard import ScanshardError
from tests.support import (
    convert,
    dicom,
    index,
    labels_of,
    manifest,
    noise,
    rejects,
    save,
    splits_of,
    stand_ins,
    write_csv,
)


def converted(folder, kind, splits, patients=None, **options):
    ids = [f"n{number}" + {"dicom": ".dcm", "images": ".png", "text": ""}[kind] for number in range(len(splits))]
    rows = zip(ids, ids, patients or ids, splits, [0, 1] * len(ids), strict=False)
    table = write_csv(folder / "t.csv", [("id", "text", "patient_id", "part", "label"), *rows])
    if kind == "text":
        convert(kind, table, folder / "d", tokenizer="fit", **options)
    else:
        convert(kind, stand_ins(folder / "in", ids), folder / "d", labels=table, **options)
    return [splits_of(folder / "d").get(id) for id in ids]


@pytest.mark.parametrize("kind", ["dicom", "images", "text"])
@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (
            ["Train", "train", "val", "VALID", "test", "test"],
            ["train", "train", "validation", "validation", "test", "test"],
        ),
        (["1", "1.0", "2", "fold 3", "test", "3"], ["fold1", "fold1", "fold2", "fold3", "test", "fold3"]),
    ],
)
def test_a_split_column_is_kept_with_its_test_labels(tmp_path, kind, cells, expected):
    assert converted(tmp_path, kind, cells, split_column="part") == expected
    assert None not in labels_of(tmp_path / "d").values()


@pytest.mark.parametrize("kind", ["dicom", "text"])
def test_a_split_column_that_was_not_named_is_kept_unless_it_is_declined(tmp_path, kind):
    assert converted(tmp_path, kind, ["train", "test"] * 3)[1::2] == ["test"] * 3
    assert "test" not in converted(tmp_path, kind, ["train", "test"] * 3, split_column="none", overwrite=True)


def test_validation_is_drawn_from_the_given_training_split(tmp_path):
    found = converted(tmp_path, "images", ["train"] * 10 + ["test"] * 2, split_column="part")
    assert (Counter(found[:10]), found[10:]) == ({"train": 8, "validation": 2}, ["test"] * 2)


@pytest.mark.parametrize("kind", ["dicom", "images", "text"])
def test_a_patient_on_both_sides_is_reported_and_never_trained_on(tmp_path, said, kind):
    splits = ["train", "test", "train", "val", *["train"] * 4]
    found = converted(tmp_path, kind, splits, list("aabbcdef"), split_column="part")
    assert found == [None, "test", "validation", "validation", *["train"] * 4]
    assert "2 patients or groups on both sides" in said()
    assert "would leak" in next(iter(rejects(tmp_path / "d").values()))["reason"]
    scanshard.verify(tmp_path / "d")


@pytest.mark.parametrize(
    ("cells", "patients", "message"),
    [
        (["train", "", "test"], None, "line 3: '' in column 'part' is not train, val, test or a fold"),
        (["0", "1", "train"], None, "'train' .* stands among fold numbers"),
        (["0", "1", "-1"], None, "'-1'"),
        (["train", "test"] * 2, list("aabb"), "2 patients or groups on both sides.*Too little is left"),
    ],
)
def test_splits_that_cannot_be_kept(tmp_path, cells, patients, message):
    with pytest.raises(ScanshardError, match=message):
        converted(tmp_path, "images", cells, patients, split_column="part")


@pytest.mark.parametrize("ending", [".dcm", ".png"])
def test_split_folders_with_class_folders(tmp_path, ending):
    folders = {"train": ("healthy", "Sick"), "val": ("healthy", "sick"), "test": ("healthy", "Sick")}
    names = [
        f"export/{split}/{name}/{number}{ending}" for split in folders for name in folders[split] for number in (1, 2)
    ]
    convert("dicom" if ending == ".dcm" else "images", stand_ins(tmp_path / "in", names), tmp_path / "d")
    assert labels_of(tmp_path / "d") == {name: "healthy" if "healthy" in name else "Sick" for name in names}
    assert splits_of(tmp_path / "d") == {name: name.split("/")[1].replace("val", "validation") for name in names}


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["train/a/1", "train/b/1", "test/unknown/1"], ["a", "b", None]),
        (["valid/1", "valid/2", "invalid/1"], ["valid", "valid", "invalid"]),
    ],
)
def test_names_that_only_look_like_a_class_or_a_split(tmp_path, names, expected):
    convert("images", stand_ins(tmp_path / "in", [f"{name}.png" for name in names]), tmp_path / "d", validation=0)
    assert [labels_of(tmp_path / "d")[f"{name}.png"] for name in names] == expected


def test_dicom_folders_are_classes_only_on_good_evidence(tmp_path, said):
    def classes(folders, patient, **options):
        source = tmp_path / folders[0]
        for number in range(8):
            folder = folders[number % 2]
            save(dicom(noise(seed=number), PatientID=patient(folder, number)), source / folder / f"{number}.dcm")
        return convert("dicom", source, tmp_path / "d", overwrite=True, **options).classes

    assert classes(["cyst", "normal"], lambda _, number: f"P{number}") == ["cyst", "normal"]
    assert classes(["cyst", "normal"], lambda _, number: f"P{number}", task="none") == []
    assert classes(["anna", "bert"], lambda folder, _: folder) == []
    assert "--task class" not in said()
    assert classes(["site1", "site2"], lambda _, number: f"P{number}") == []
    assert "add --task class" in said()
    assert classes(["site1", "site2"], lambda _, number: f"P{number}", task="class") == ["site1", "site2"]


def test_split_folders_of_anonymised_scans_with_a_table(tmp_path):
    names = [f"{split}/{split}{number}.dcm" for split in ("train", "val", "test") for number in range(2)]
    for number, name in enumerate(names):
        save(dicom(noise(seed=number), PatientID="ANON", StudyInstanceUID=f"1.{number}"), tmp_path / "in" / name)
    labels = write_csv(tmp_path / "t.csv", [("file", "label"), *zip(names, [0, 1] * 3, strict=True)])
    with pytest.raises(ScanshardError, match="The PatientID 'ANON' is on 6 of the 6 studies"):
        convert("dicom", tmp_path / "in", tmp_path / "d", labels=labels)
    write_csv(labels, [("file", "label", "patient_id"), *zip(names, [0, 1] * 3, "abcdef", strict=True)])
    convert("dicom", tmp_path / "in", tmp_path / "d", labels=labels)
    assert [splits_of(tmp_path / "d")[name] for name in names[::2]] == ["train", "validation", "test"]


@pytest.mark.parametrize("seed", range(3))
def test_splits_are_stratified_over_all_labels_and_numbers(tmp_path, seed):
    random = np.random.default_rng(seed)
    values = np.hstack([random.random((600, 4)) < [0.5, 0.1, 0.04, 0.02], random.lognormal(size=(600, 1))])
    rows = [("id", "text", *"abcdx"), *((number, f"t{number}", *row) for number, row in enumerate(values))]
    table = write_csv(tmp_path / "t.csv", rows)
    convert("text", table, tmp_path / "d", label_column="a,b,c,d", folds=4, tokenizer="fit", seed=seed)
    folds = manifest(tmp_path / "d")["splits"].values()
    assert (np.ptp([fold["class_counts"] for fold in folds], axis=0) <= [8, 3, 2, 1]).all()
    assert np.ptp([fold["records"] for fold in folds]) <= 12

    convert("text", table, tmp_path / "e", label_column="x", task="regression", folds=4, tokenizer="fit", seed=seed)
    highest = Counter(row["split"] for row in index(tmp_path / "e") if row["label"][0] > np.quantile(values[:, 4], 0.8))
    assert set(highest.values()) == {30}


@pytest.mark.parametrize("pattern", ["seg_{split}/{name}", "{name}/{split}"])
def test_split_folders_with_longer_names_or_below_the_classes(tmp_path, pattern):
    files = {
        pattern.format(split=split, name=name) + "/1.png": (name, split) for split in ("train", "test") for name in "ab"
    }
    convert("images", stand_ins(tmp_path / "in", files), tmp_path / "d", validation=0)
    assert {id: (label, splits_of(tmp_path / "d")[id]) for id, label in labels_of(tmp_path / "d").items()} == files


def test_a_patients_folder_on_both_sides_is_reported(tmp_path, said):
    names = ["train/a/patient1/1.png", "train/b/patient2/1.png", "test/a/patient1/2.png"]
    convert("images", stand_ins(tmp_path / "in", names), tmp_path / "d")
    assert "1 patient or group on both sides" in said()
    assert splits_of(tmp_path / "d") == {names[1]: "train", names[2]: "test"}


def test_hidden_twins_are_skipped(tmp_path):
    names = [
        "a/1.png",
        "b/1.png",
        ".ipynb_checkpoints/1.png",
        "a/.ipynb_checkpoints/1-checkpoint.png",
        "__MACOSX/a/1.png",
    ]
    found = convert("images", stand_ins(tmp_path / "in", names), tmp_path / "d")
    assert (found.classes, found.inputs.written, found.inputs.skipped) == (["a", "b"], 2, 3)


def test_a_word_in_a_tables_name_drops_no_label(tmp_path):
    for name in ("blood_test_notes", "ward_notes"):
        write_csv(
            tmp_path / f"in/{name}.csv",
            [("id", "text", "label"), *((f"{name}{n}", f"{name} {n}", n % 2) for n in range(5))],
        )
    (tmp_path / "in/._ward_notes.csv").write_bytes(b"\0\5\26\7")
    found = convert("text", tmp_path / "in", tmp_path / "d", tokenizer="fit")
    assert {name: sum(split.class_counts) for name, split in found.splits.items()} == {"train": 8, "validation": 2}
