"""Runs the manual's local commands and Python snippets, and follows its links."""

import re
import shlex

import numpy as np
import pytest
from typer.testing import CliRunner

import scanshard
from scanshard.cli.commands import app
from scanshard.config.file import read_config
from scanshard.shards.dataset import Dataset
from scanshard.synthetic.volumes import write_volumes
from tests.slide_support import square, tissue, write_geojson, write_slide
from tests.support import ROOT, index, write_scans

# Later pages use the dataset and the model that "Your own data" makes.
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"), key=lambda page: (page.stem != "your-data", page))]


def blocks(language):
    return [block for page in PAGES for block in re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)]


def test_commands_and_snippets_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_scans(tmp_path / "scans")
    write_volumes(str(tmp_path / "ct"), cases=4, size=8)
    for seed in range(3):
        write_slide(tmp_path / f"biopsies/{seed}.tif", tissue(128, 128, seed))
        outlines = ("Tumor", square(10, 10, 60, 60)), ("Stroma", square(70, 20, 120, 100))
        write_geojson(tmp_path / f"biopsies/{seed}.geojson", *outlines)
    for line in "".join(blocks("sh")).splitlines():
        program, *arguments = shlex.split(line, comments=True)
        assert (program, CliRunner().invoke(app, arguments, catch_exceptions=False).exit_code) == ("scanshard", 0), line
    assert (tmp_path / "runs/scans/predictions/metrics.json").exists()
    names = {}
    for snippet in blocks("python"):
        exec(snippet, names)
    assert names["images"].shape[1:] == (64, 64, 1)
    packed, raw = Dataset.open("packed"), scanshard.read("packed", raw=True)[0]["image"]
    (image,) = packed.record(index(tmp_path / "packed")[0])["image"]
    for library in ("tensorflow", "numpy"):
        np.testing.assert_array_equal(names[f"unpack_with_{library}"](image, raw.shape), raw, strict=True)
    assert -24 <= next(iter(names["slices"]))[0].numpy().min() < 226


def test_configs_parse(tmp_path):
    for block in blocks("yaml"):
        (tmp_path / "c.yaml").write_text(block)
        assert read_config(tmp_path / "c.yaml").name


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, _, anchor in (link.partition("#") for link in re.findall(r"\]\(([^)]+)\)", page.read_text())):
        path = page.parent / target if target else page
        assert path.exists(), target
        assert not anchor or f"# {anchor.replace('-', ' ')}\n" in path.read_text().lower().replace(",", ""), anchor
