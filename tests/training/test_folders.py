"""A finished model is never lost, and nobody else's file is replaced."""

import shutil
import sys

import pytest

import scanshard
from scanshard import ScanshardError
from tests.support import probabilities, stamps

TINY = {"model": "tests.custom_model:tiny", "epochs": 1}


def test_a_finished_model_stays_until_its_successor_is_whole(rsna_dataset, rsna_model, tmp_path, monkeypatch, said):
    model, first = shutil.copytree(rsna_model, tmp_path / "m"), (rsna_model / "model.keras").read_bytes()
    scanshard.predict(model, rsna_dataset, tmp_path / "p")
    before = probabilities(tmp_path / "p")

    def killed(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr("scanshard.training.fitting.save_network", killed)
        with pytest.raises(KeyboardInterrupt):
            scanshard.train(rsna_dataset, model, refresh=True, **TINY)
    for folder in (model, model / "previous"):
        scanshard.predict(folder, rsna_dataset, tmp_path / "q")
        assert probabilities(tmp_path / "q") == before

    assert scanshard.train(rsna_dataset, model, refresh=True, **TINY).model == TINY["model"]
    assert f"is kept in {model / 'previous'}" in said()
    assert (model / "previous/history.csv").read_bytes() == (rsna_model / "history.csv").read_bytes()
    second = (model / "model.keras").read_bytes()
    scanshard.train(rsna_dataset, model, refresh=True, **TINY)
    assert "is up to date" in said()
    assert ((model / "previous/model.keras").read_bytes(), (model / "model.keras").read_bytes()) == (first, second)


@pytest.mark.parametrize("name", ["history.csv", "report.html", "model.keras", "model.json", "previous/model.keras"])
def test_a_strangers_file_in_a_models_folder_is_refused(rsna_dataset, tmp_path, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("mine")
    with pytest.raises(ScanshardError, match=name):
        scanshard.train(rsna_dataset, tmp_path, overwrite=True, **TINY)
    assert [path.read_text() for path in tmp_path.rglob("*") if path.is_file()] == ["mine"]


def test_a_strangers_tensorboard_events_stay(rsna_dataset, tmp_path):
    (tmp_path / "logs").mkdir()
    (tmp_path / "logs/events.out.tfevents.1.mine").write_text("mine")
    for _ in range(2):
        scanshard.train(rsna_dataset, tmp_path, overwrite=True, **TINY)
    assert sorted(path.suffix for path in (tmp_path / "logs").iterdir()) == [".mine", ".scanshard"]


@pytest.mark.parametrize("name", ["submission.csv", "metrics.json", "report.html", "slides/mine.png"])
def test_a_strangers_file_among_predictions_is_refused(rsna_dataset, rsna_model, tmp_path, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("mine")
    with pytest.raises(ScanshardError, match=f"did not write: {name}"):
        scanshard.predict(rsna_model, rsna_dataset, tmp_path)
    assert [path.read_text() for path in tmp_path.rglob("*") if path.is_file()] == ["mine"]


@pytest.mark.parametrize("name", ["units.csv", "submission.csv"])
def test_a_file_that_the_user_added_or_edited_among_predictions_is_refused(rsna_dataset, rsna_model, tmp_path, name):
    scanshard.predict(rsna_model, rsna_dataset, tmp_path)
    (tmp_path / name).write_text("mine")
    with pytest.raises(ScanshardError, match=f"did not write: {name}"):
        scanshard.predict(rsna_model, rsna_dataset, tmp_path)
    assert (tmp_path / name).read_text() == "mine"


def test_no_stale_rejects_stay_beside_new_predictions(rsna_folder, rsna_dataset, rsna_model, tmp_path):
    scanshard.predict(rsna_model, rsna_folder, tmp_path)
    assert (tmp_path / "rejects.jsonl").exists()
    scanshard.predict(rsna_model, rsna_dataset, tmp_path)
    assert not (tmp_path / "rejects.jsonl").exists()


def test_a_users_model_is_trained_again_when_its_code_changes(rsna_dataset, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    code = "import keras\ndef net(spec):\n    layers = keras.layers\n"
    code += "    return keras.Sequential([keras.Input(spec.input_shape), layers.{}(), layers.Dense(1)])\n"

    def trained(text):
        (tmp_path / "edited_model.py").write_text(text)
        sys.modules.pop("edited_model", None)
        scanshard.train(rsna_dataset, tmp_path / "m", model="edited_model:net", epochs=1, refresh=True)
        return stamps(tmp_path / "m", "model.keras")

    first = trained(code.format("GlobalMaxPooling2D"))
    assert trained("# a comment\nEPOCHS = 2\n" + code.format("GlobalMaxPooling2D")) == first
    assert trained(code.format("GlobalAveragePooling2D")) != first
