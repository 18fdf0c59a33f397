"""Runs the manual's commands and snippets, and follows its links. `manual.py` says how its blocks are marked."""

import os
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import typer
from kfp import compiler
from typer.testing import CliRunner

import scanshard
from scanshard.cli.commands import app
from scanshard.pipelines.checks import check_config
from scanshard.shards.dataset import Dataset
from scanshard.support.config.file import read_config
from tests import manual_data
from tests.manual import DOCS, blocks, follow
from tests.support import ROOT, index, run_steps
from tests.tiny_transformers import write_vit

PAGES = [ROOT / "README.md", *sorted(DOCS.rglob("*.md"))]
TORCH = Path(sys.prefix, "torch")


@pytest.fixture
def quickly(tmp_path, monkeypatch):
    """Runs a command in this process and for one epoch, with a small transformer in place of a download."""
    monkeypatch.chdir(tmp_path)
    for name in ("scanshard.run", "scanshard.pipelines.demo.run"):
        monkeypatch.setattr(name, lambda config, **_: run_steps(config, epochs=1), raising=False)

    vit = write_vit(tmp_path / "vit")

    def run(arguments):
        words = [str(vit) if word.startswith("hf://") else word for word in arguments]
        done = CliRunner().invoke(app, words + ["--epochs=1"] * (words[0] == "train"), catch_exceptions=False)
        assert done.exit_code == 0, done.output

    return run


@pytest.mark.long
@pytest.mark.parametrize("name", manual_data.SMALL)
def test_a_jobs_commands_run(quickly, name):
    manual_data.SMALL[name]()
    follow(DOCS / f"{name}.md", quickly, compare=False)
    assert len(os.listdir()) > 2


@pytest.mark.long
def test_the_commands_of_the_other_pages_run(quickly, tmp_path):
    manual_data.everything()
    names = {}
    # Later pages use the dataset and the model that the page of inputs makes.
    for page in [
        ROOT / "README.md",
        *sorted(DOCS.glob("details/*.md"), key=lambda page: (page.stem != "inputs", page)),
    ]:
        names |= follow(page, quickly, compare=False)[1]
    assert (tmp_path / "runs/scans/predictions/metrics.json").exists()
    packed, raw = Dataset.open("packed"), scanshard.read("packed", raw=True)[0]["image"]
    (image,) = packed.record(index(tmp_path / "packed")[0])["image"]
    for library in ("tensorflow", "numpy"):
        np.testing.assert_array_equal(names[f"unpack_with_{library}"](image, raw.shape), raw, strict=True)
    assert -24 <= next(iter(names["slices"]))[0].numpy().min() < 226


@pytest.mark.slow
@pytest.mark.parametrize("name", manual_data.REAL)
def test_a_jobs_output_is_what_its_page_shows(real, tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    manual_data.REAL[name](real)
    page = DOCS / f"{name}.md"
    scores = (re.findall(r"  (?:auc|dice) (\d\.\d+)", text) for text in (follow(page)[0], page.read_text()))
    now, shown = (list(map(float, each)) for each in scores)
    assert now == pytest.approx(shown, abs=0.1)  # training differs a little between processors
    if name == "reading":
        script = "\n".join([blocks(page, "python")[0], *blocks(page, "py"), "assert images.shape[1:] == (1, 64, 64)"])
        subprocess.run([sys.executable, "-c", script], env=os.environ | {"PYTHONPATH": str(TORCH)}, check=True)


def test_commands_that_cannot_run_here_parse():
    lines = [line for page in PAGES for block in blocks(page, "bash") for line in block.splitlines()]
    commands = [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("scanshard ")]
    assert commands
    for name, *arguments in commands:
        typer.main.get_command(app).commands[name].make_context(name, arguments)


def test_configs_are_sound(tmp_path):
    for block in (block for page in PAGES for block in blocks(page, "yaml")):
        (tmp_path / "c.yaml").write_text(block)
        check_config(read_config(tmp_path / "c.yaml"), offline=True)


def test_quoted_code_is_the_examples():
    quoted = blocks(DOCS / "extending.md", "py")
    assert [block in (ROOT / "examples/custom.py").read_text() for block in quoted] == [True] * 3


def test_the_recipe_for_batch_prediction_compiles(tmp_path):
    (tmp_path / "recipe.py").write_text(*blocks(DOCS / "handing-on.md", "py"))
    compiler.Compiler().compile(runpy.run_path(str(tmp_path / "recipe.py"))["batch"], str(tmp_path / "spec.yaml"))
    assert "model-batch-predict" in (tmp_path / "spec.yaml").read_text()


def test_the_reference_is_current():
    assert (DOCS / "reference.md").read_text() == runpy.run_path(str(DOCS / "reference.py"))["reference"](), "make docs"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for target, _, anchor in (link.partition("#") for link in re.findall(r"\]\(([^)]+)\)", page.read_text())):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings], (target, anchor)
