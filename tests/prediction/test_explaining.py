"""`predict --explain`."""

import shutil

import numpy as np
import pytest

import scanshard
from scanshard import ScanshardError
from scanshard.prediction.explaining import heat_of
from tests.planted import clutter, heat_on_findings, with_shuffled_weights, write_planted
from tests.support import convert, write_comments


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("planted")
    convert(
        "images",
        folder / "in",
        folder / "d",
        labels=write_planted(folder / "in", 400, ground_of=clutter),
        task="multilabel",
    )
    scanshard.train(folder / "d", folder / "m")
    return folder


@pytest.mark.long
def test_heat_lies_on_the_planted_finding_and_goes_with_the_weights(planted, tmp_path):
    def explained(model):
        scanshard.predict(model, planted / "d", tmp_path / "p", explain=True)
        return heat_on_findings(planted / "in", tmp_path / "p")

    is_on, heights = np.transpose(explained(planted / "m"))
    assert (len(is_on) >= 4, is_on.all(), heights.min() > 2) == (True, True, True)
    assert "evidence for it" in (tmp_path / "p/report.html").read_text()
    models = (with_shuffled_weights(planted / "m", tmp_path / str(seed), seed) for seed in range(5))
    by_chance, faint = np.transpose([each for model in models for each in explained(model)])
    assert by_chance.mean() < 0.5
    assert np.median(faint) < np.median(heights) / 10


def test_raw_input_without_labels_is_explained_and_a_later_run_removes_the_maps(planted, tmp_path):
    shutil.copytree(planted / "in", tmp_path / "in", ignore=shutil.ignore_patterns("*.csv", "s0p??*-0.png"))
    for name in ("s0p11-0.png", "s0p12-0.png"):
        shutil.copy(planted / "in" / name, tmp_path / "in")
    scanshard.predict(planted / "m", tmp_path / "in", tmp_path / "p", explain=True)
    assert np.load(tmp_path / "p/explanations.npz")["heat"].shape == (6, 3, 10, 10)
    scanshard.predict(planted / "m", tmp_path / "in", tmp_path / "p")
    assert not (tmp_path / "p/explanations.npz").exists()


def test_rows_and_columns_of_an_oblong_image_are_not_swapped():
    image = np.zeros((20, 50, 1))
    image[2:4, 40:45] = 1
    (heat,) = heat_of(image, lambda images: images.sum(axis=(1, 2)))
    assert (np.unravel_index(heat.argmax(), heat.shape), heat.max(), heat[5:].max()) in [
        ((row, column), 10, 0) for row in (0, 1) for column in (8, 9)
    ]


def test_text_is_refused(tmp_path):
    write_comments(tmp_path / "in.csv", 20)
    convert("text", tmp_path / "in.csv", tmp_path / "d", tokenizer="fit", max_tokens=4)
    scanshard.train(tmp_path / "d", tmp_path / "m", epochs=1)
    with pytest.raises(ScanshardError, match="2-D images"):
        scanshard.predict(tmp_path / "m", tmp_path / "d", tmp_path / "p", explain=True)
