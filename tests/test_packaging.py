import dataclasses
import shutil
import subprocess
import sys
import tomllib
import zipfile

import pytest
from packaging.requirements import Requirement

import scanshard
from scanshard.support.config import keywords, options
from tests.support import ROOT, without_network


def built_wheel(tmp_path):
    """Returns the wheel, and the copy of the source that it was built from."""
    skipped = shutil.ignore_patterns(
        ".*", "__pycache__", "*.egg-info", "build", "runs", "data", "tests", "scanshard-demo"
    )
    tree = shutil.copytree(ROOT, tmp_path / "tree", symlinks=True, ignore=skipped)
    build = [sys.executable, "-m", "uv", "build", "--quiet", "--wheel", "--out-dir", tmp_path, tree]
    subprocess.run(build, check=True)
    return next(tmp_path.glob("*.whl")), tree


def test_the_wheel_holds_one_package_with_every_module(tmp_path):
    wheel, tree = built_wheel(tmp_path)
    names = set(zipfile.ZipFile(wheel).namelist())
    assert {name.partition("/")[0] for name in names if ".dist-info" not in name} == {"scanshard"}
    modules = [path.relative_to(tree / "src") for path in (tree / "src").rglob("*.py")]
    modules += [
        "scanshard" / path.relative_to(tree)
        for name in ("beam_jobs", "components", "pipelines")
        for path in (tree / name).glob("*.py")
    ]
    assert {*map(str, modules), "scanshard/results/reports/page.html", "scanshard/py.typed"} <= names


@pytest.mark.slow
@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_each_demo_runs_offline_in_a_plain_installation(tmp_path, origin):
    if not (offline := without_network()):
        pytest.skip("needs a network namespace")
    package, uv = built_wheel(tmp_path)[0] if origin == "wheel" else f"git+file://{ROOT}", [sys.executable, "-m", "uv"]
    subprocess.run([*uv, "venv", "--quiet", "--python", sys.executable, tmp_path / "env"], check=True)
    subprocess.run(
        [*uv, "pip", "install", "--quiet", "--compile-bytecode", "--python", tmp_path / "env", package], check=True
    )
    plain = ["env", "--ignore-environment", f"--chdir={tmp_path}", f"HOME={tmp_path}", "PATH=/usr/bin:/bin"]
    for kind, metric in (("rsna", "auc"), ("hubmap", "dice"), ("volumes", "dice")):
        subprocess.run(
            [*offline, *plain, tmp_path / "env/bin/scanshard", "demo", kind, "--out", kind], cwd=ROOT, check=True
        )
        assert scanshard.read_metrics(tmp_path / kind / "predictions")[metric] > 0.7


def test_every_public_name_resolves():
    assert all(getattr(scanshard, name).__doc__ for name in scanshard.__all__)


@pytest.mark.parametrize("command", ["Convert", "Train", "Predict", "Embed", "Exam", "Score", "Serve"])
def test_every_option_is_a_typed_keyword(command):
    declared = {field.name for field in dataclasses.fields(getattr(options, f"{command}Options"))}
    assert getattr(keywords, f"{command}Keywords").__optional_keys__ == declared - {
        "dry_run",
        "partial",
        "hints",
        "case_table",
        "trial",
    }


@pytest.mark.parametrize("target", ["gpu", "tpu", "tpu-tensorflow"])
def test_the_training_images_lack_only_beam_kubeflow_and_onnx(target):
    required = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    pinned = {line.partition("==")[0] for line in (ROOT / f"docker/{target}.txt").read_text().splitlines()}
    lacking = {Requirement(each).name for each in required} - pinned - {"tensorflow"}  # under one of its names
    of_packages = {"onnx", "onnxruntime", "tf2onnx", "pybase64", "starlette", "uvicorn"}
    assert lacking == {"apache-beam", "kfp", "kfp-kubernetes"} | of_packages
