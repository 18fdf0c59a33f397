"""Raw input: nothing is left out in silence, and nothing is predicted twice."""

import shutil

import pytest

import scanshard
from tests.support import ROOT, probabilities, rejects, stamps, write_photos

MODEL = ROOT / "tests/stored/version-1/images/model"


@pytest.fixture
def photos(tmp_path):
    return write_photos(tmp_path / "photos", 2)


def test_one_loose_photo_does_not_hide_the_rest(photos, tmp_path, said):
    shutil.copy(photos / "red/0.jpg", photos / "loose.jpg")
    scanshard.predict(MODEL, photos, tmp_path / "p")
    assert list(probabilities(tmp_path / "p")) == ["loose.jpg"]
    assert "leaves out 6 inputs. Add --split all" in said()
    scanshard.predict(MODEL, photos, tmp_path / "p", split="all")
    assert len(probabilities(tmp_path / "p")) == 7


def test_inputs_in_the_folder_of_results_are_counted_and_a_stray_file_redoes_nothing(photos, said):
    scanshard.predict(MODEL, photos, photos / "blue")
    assert "Left out 2 files in the destination" in said()
    before = stamps(photos / "blue", ".parts/*/*")
    (photos / "README.txt").write_text("About these photos.")
    scanshard.predict(MODEL, photos, photos / "blue")
    assert rejects(photos / "blue").keys() == {"blue/0.jpg", "blue/1.jpg", "README.txt"}
    assert stamps(photos / "blue", ".parts/*/*") == before != {}
