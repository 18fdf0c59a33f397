import dataclasses
import shutil
import subprocess
import sys
import zipfile

import pytest

import scanshard
from scanshard.config import keywords, options
from tests.support import ROOT


def test_the_wheel_holds_one_package_with_every_module(tmp_path):
    skipped = shutil.ignore_patterns(
        ".*", "__pycache__", "*.egg-info", "build", "runs", "data", "tests", "scanshard-demo"
    )
    tree = shutil.copytree(ROOT, tmp_path / "tree", symlinks=True, ignore=skipped)
    build = [sys.executable, "-m", "uv", "build", "--quiet", "--wheel", "--out-dir", tmp_path, tree]
    subprocess.run(build, check=True)
    names = set(zipfile.ZipFile(next(tmp_path.glob("*.whl"))).namelist())
    assert {name.partition("/")[0] for name in names if ".dist-info" not in name} == {"scanshard"}
    modules = [path.relative_to(tree / "src") for path in (tree / "src").rglob("*.py")]
    modules += [
        "scanshard" / path.relative_to(tree)
        for name in ("beam_jobs", "components", "pipelines")
        for path in (tree / name).glob("*.py")
    ]
    assert {*map(str, modules), "scanshard/reports/page.html", "scanshard/py.typed"} <= names


def test_every_public_name_resolves():
    assert all(getattr(scanshard, name).__doc__ for name in scanshard.__all__)


@pytest.mark.parametrize("command", ["Convert", "Train", "Predict", "Embed", "Exam", "Score"])
def test_every_option_is_a_typed_keyword(command):
    declared = {field.name for field in dataclasses.fields(getattr(options, f"{command}Options"))}
    assert getattr(keywords, f"{command}Keywords").__optional_keys__ == declared - {"dry_run", "partial", "hints"}
