"""The seams that other runtimes, inputs and targets will use."""

import subprocess
import sys

import numpy as np
import pytest
from PIL import Image as Picture

import scanshard
from scanshard import ScanshardError, Schema
from scanshard.fields.base import Move
from scanshard.fields.classes import Class
from scanshard.fields.image import Image
from scanshard.fields.label_map import LabelMap
from scanshard.fields.tokens import Tokens
from scanshard.models.running import run_model
from scanshard.prediction.blending import blended, box_at, ramp
from tests.support import ROOT, convert, probabilities


def test_a_numpy_function_predicts_and_no_framework_is_imported(tmp_path):
    shades = {f"{number % 2}/{number}.png": 10 * number for number in range(23)}
    for name, shade in shades.items():
        (tmp_path / "in" / name).parent.mkdir(parents=True, exist_ok=True)
        Picture.fromarray(np.full((20, 20), shade, np.uint8)).save(tmp_path / "in" / name)
    convert("images", tmp_path / "in", tmp_path / "d", task="class")
    scanshard.train(tmp_path / "d", tmp_path / "m", epochs=1)
    command = [sys.executable, "-m", "tests.numpy_runtime", *(tmp_path / name for name in "mdp")]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.stdout.strip() == "[]", done.stderr
    assert probabilities(tmp_path / "p") == pytest.approx({name: shade / 255 for name, shade in shades.items()})
    assert "evidence for it" in (tmp_path / "p/report.html").read_text()


@pytest.mark.parametrize("ahead", [False, True])
@pytest.mark.parametrize("count", [0, 1, 4, 9])
def test_the_loop_keeps_the_order_and_gives_the_model_one_shape(count, ahead):
    def forward(batch):
        assert batch["x"].shape == (4, 2)
        return {"sum": batch["x"].sum(axis=1), "both": [batch["x"], -batch["x"]]}

    found = list(run_model(forward, range(count), lambda at: {"x": np.array([at, 1])}, 4, ahead=ahead))
    assert [(at, own["sum"], own["both"][1][0]) for at, own in found] == [(at, at + 1, -at) for at in range(count)]


def test_an_error_while_reading_ahead_reaches_the_caller():
    def items():
        yield from range(9)
        raise ScanshardError("lost")

    with pytest.raises(ScanshardError, match="lost"):
        list(run_model(lambda batch: batch, items(), np.array, 4, ahead=True))


@pytest.mark.parametrize("cell", [(8, 8), (3, 50), (1, 5)])
def test_blending_in_cells_equals_blending_the_whole(cell):
    random, shape = np.random.default_rng(0), (30, 21)
    boxes = [box_at(corner, (8, 8)) for corner in random.integers(-4, 20, (12, 2)).tolist()]
    windows, whole, found = random.random((12, 2, 8, 8)), np.zeros((3, 40, 40)), np.zeros((3, *shape))
    for (down, across), planes in zip(boxes, windows, strict=True):
        whole[:, *box_at((down.start + 4, across.start + 4), (8, 8))] += [*planes * ramp(8), ramp(8)]
    for box, sums, weights in blended(boxes, windows, ramp(8), shape, cell):
        found[:, *box] += [*sums, weights]
    np.testing.assert_allclose(found, whole[:, 4:34, 4:25], rtol=1e-5)


def test_a_schema_names_its_inputs_and_stores_only_those_that_it_has():
    plain = Schema(input=Image(), target=Class(names=["a", "b"]))
    both = plain.replace(side_inputs={"report": Tokens(length=8)})
    assert (list(plain.inputs), list(both.inputs)) == (["image"], ["image", "report"])
    assert "side_inputs" not in plain.model_dump()
    assert Schema.model_validate_json(both.model_dump_json()) == both
    plain.require_like(both, "model", "data")
    with pytest.raises(ScanshardError, match="model takes text records, and data has none"):
        both.require_like(plain, "model", "data")


def test_a_mask_follows_its_image_and_a_label_stays():
    flip = Move(lambda values: values[::-1])
    assert (LabelMap(names=["a", "b"]).moved([0, 1], flip), Class(names=["a"]).moved([0, 1], flip)) == ([1, 0], [0, 1])
