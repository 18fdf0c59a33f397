import json
import shutil

import numpy as np
import pydicom
import pytest

import scanshard
from scanshard import ScanshardError
from tests.planted import write_planted
from tests.studies import trained
from tests.support import ROOT, convert, dicom, noise, read_csv, save, weights, write_csv, write_photos

STILL = {"epochs": 1, "learning_rate": 1e-12}


def answers(model, data, out, table="predictions.csv"):
    scanshard.predict(model, data, out, split="all")
    return {row["id"]: row for row in read_csv(out / table)}


def test_nobody_whom_an_earlier_model_saw_is_scored(packaged, tmp_path, monkeypatch, said):
    study, _ = packaged
    old = scanshard.read(study.dataset, "train").column("id")
    source, rows = shutil.copytree(study.source, tmp_path / "source"), [("image", "label", "split")]

    returning = pydicom.dcmread(source / old[0]).PatientID
    save(dicom(noise((24, 24), 99), PatientID=returning), source / "again.dcm")
    rows += [("again.dcm", 0, "validation"), (old[-1], 1, "validation")]
    for number in range(8):
        save(dicom(noise((24, 24), 100 + number), PatientID=f"N{number}"), source / f"new{number}.dcm")
        rows.append((f"new{number}.dcm", number % 2, "train" if number < 5 else "validation"))
    convert("dicom", source, tmp_path / "dataset", cases=write_csv(tmp_path / "cases.csv", rows))

    monkeypatch.chdir(shutil.copytree(study.model, tmp_path / "first").parent)
    second = scanshard.train("dataset", "second", weights="first", **STILL)
    assert "as that model was trained on their patients: 2 examples" in said()
    assert (second.cohort["validation"], second.started_from[:4]) == ((3, 3), "cnn-")
    np.testing.assert_allclose(weights(tmp_path / "second"), weights(study.model), atol=1e-6)
    shutil.rmtree("first")
    scanshard.train("dataset", "third", weights="second", epochs=1, freeze=True)
    assert np.mean(weights(tmp_path / "third") != weights(tmp_path / "second")) < 0.01
    metrics = scanshard.predict("third", "dataset", "out")
    assert (metrics["records"], metrics["not_scored"]) == (3, 2)
    assert scanshard.predict("third", study.dataset, "old", split="train") == {}


def test_a_new_head_keeps_each_class_that_it_shares(tmp_path):
    write_photos(source := tmp_path / "photos")
    convert("images", source, tmp_path / "three")
    scanshard.train(tmp_path / "three", tmp_path / "old", epochs=5)
    before = answers(tmp_path / "old", tmp_path / "three", tmp_path / "a", "probabilities.csv")
    shutil.rmtree(source / "green")
    convert("images", source, tmp_path / "two")
    scanshard.train(tmp_path / "two", tmp_path / "new", weights=tmp_path / "old", **STILL)
    for id, row in answers(tmp_path / "new", tmp_path / "two", tmp_path / "b", "probabilities.csv").items():
        red, blue = (float(before[id][name]) for name in ("red", "blue"))
        assert float(row["red"]) == pytest.approx(red / (red + blue), abs=1e-4)
    assert (
        scanshard.train(tmp_path / "three", tmp_path / "back", weights=tmp_path / "new", **STILL).classes[1] == "green"
    )


def test_what_does_not_fit_is_refused(packaged, tmp_path):
    (study, _), out = packaged, tmp_path / "out"
    write_photos(tmp_path / "photos")
    convert("images", tmp_path / "photos", tmp_path / "colour")
    shutil.copytree(study.model, tmp_path / "folds/fold0")
    for message, dataset, options in [
        ("another size or window", study.dataset, {"size": 64}),
        ("Leave out --model", study.dataset, {"model": "resnet50"}),
        ("has no colour", tmp_path / "colour", {}),
        ("holds folds", study.dataset, {"weights": tmp_path / "folds"}),
        ("itself", study.dataset, {"weights": out}),
        ("has finished", study.dataset, {"weights": tmp_path / "absent"}),
        ("of the first release", study.dataset, {"weights": ROOT / "tests/stored/version-1/dicom/model"}),
    ]:
        with pytest.raises(ScanshardError, match=message):
            scanshard.train(dataset, out, **{"weights": study.model} | options)


@pytest.mark.slow
def test_numbers_keep_their_units_under_other_statistics(tmp_path):
    study = trained("numbers", tmp_path)
    table = write_planted(tmp_path / "more", 9, findings=False, number=True, seed=1)
    convert("images", tmp_path / "more", data := tmp_path / "new-data", labels=table, task="regression")
    scanshard.train(data, tmp_path / "new", weights=study.model, **STILL)
    before, after = (answers(own, data, tmp_path / f"{own.name}-out") for own in (study.model, tmp_path / "new"))
    assert [float(after[id]["radius_um"]) for id in before] == pytest.approx(
        [float(row["radius_um"]) for row in before.values()], rel=1e-4
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "transformer",
        "frozen transformer",
        "own model",
        "findings",
        "text",
        "text transformer",
        "masks",
        "volume",
        "volume classes",
        "pooled slides",
        "hubmap",
    ],
)
def test_every_family_starts_where_its_earlier_model_ended(tmp_path, name):

    study = trained(name, tmp_path)
    for folder in ("vit", "roberta"):
        shutil.rmtree(tmp_path / folder, ignore_errors=True)
    card = scanshard.train(study.dataset, tmp_path / "new", weights=study.model, **STILL)
    assert card.transformer == json.loads((study.model / "model.json").read_text())["transformer"]
    assert card.options["by"] == ("slide" if name == "pooled slides" else None)
    before, after = (
        answers(own, study.dataset, tmp_path / f"{own.name}-out") for own in (study.model, tmp_path / "new")
    )
    for id, row in before.items():
        for column in row.keys() - {"id", "model", "split", "truth", "mask"}:
            assert float(after[id][column]) == pytest.approx(float(row[column]), abs=2e-3)
    for mask in (tmp_path / "model-out").glob("masks/**/*.*"):
        assert mask.read_bytes() == (tmp_path / "new-out" / mask.relative_to(tmp_path / "model-out")).read_bytes()
