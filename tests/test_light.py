"""The light installs, in fresh environments."""

import os
import subprocess

import pytest

import scanshard
from tests.commands.test_package import largest_difference
from tests.serving import b64, serving
from tests.studies import trained
from tests.support import ROOT, read_csv
from tests.volume_support import scan, series, write_series

PLAIN = {name: os.environ[name] for name in ("SCANSHARD_KEY_FILE", "PATH")}


def installed(folder, *parts):
    subprocess.run([ROOT / "light/install.sh", folder, *parts], check=True, capture_output=True)
    return folder / "bin/scanshard"


@pytest.fixture(scope="module")
def smallest(tmp_path_factory):
    return installed(tmp_path_factory.mktemp("light"))


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return installed(tmp_path_factory.mktemp("light"), "all")


def run(command, *arguments, check=True):
    done = subprocess.run([command, *map(str, arguments)], capture_output=True, text=True, env=PLAIN)
    assert (done.returncode == 0) == check, done.stderr
    assert "Traceback" not in done.stderr
    return done.stderr


def test_the_light_installs_pin_what_the_whole_does():
    pins = {line.partition(" ")[0] for line in (ROOT / "constraints.txt").read_text().splitlines()}
    for parts in ("images", "all"):
        own = {line.partition(" ")[0] for line in (ROOT / f"light/{parts}.txt").read_text().splitlines()}
        assert own - pins <= {each for each in own if each.startswith(("colorama", "tifffile"))}  # of other platforms
        assert not [each for each in own if each.startswith(("tensorflow", "keras", "jax", "apache-beam", "kfp"))]


def test_a_folder_with_other_files_is_left_alone(tmp_path):
    (tmp_path / "mine").write_text("mine")
    assert "holds other files" in run(ROOT / "light/install.sh", tmp_path, check=False)
    assert (tmp_path / "mine").exists()


@pytest.mark.slow
def test_the_smallest_is_under_400_mb_and_serves(smallest, packaged):
    assert int(subprocess.check_output(["du", "-sB1", smallest.parents[1]]).split()[0]) < 400e6
    with serving(packaged[1], "--port=0", command=[smallest], env=PLAIN) as server:
        assert "probability" in server.predict(b64(next(packaged[0].source.rglob("*.dcm"))))[0]
    assert "scanshard package" in run(smallest, "train", packaged[0].dataset, smallest.parent / "model", check=False)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    ["series", "transformer", "numbers", "text", "exams", "masks", "volume", "pooled slides", "slide masks", "hubmap"],
)
def test_a_light_install_gives_the_same_files(smallest, whole, tmp_path, name):
    study, package, command = trained(name, tmp_path), tmp_path / "package", smallest
    scanshard.package(study.model, package)
    if name in ("masks", "volume", "pooled slides", "slide masks", "hubmap"):
        assert "light/install.sh" in run(smallest, "predict", package, study.source, tmp_path / "no", check=False)
        command = whole
    if name == "volume":  # which gets a DICOM SEG
        write_series(tmp_path / "dicom", series(scan() - 1000))
        run(command, "predict", package, tmp_path / "dicom", tmp_path / "seg")
        assert list((tmp_path / "seg").rglob("*.seg.dcm"))
    for at, (data, options) in enumerate([(study.source, study.raw), (study.dataset, {})]):
        scanshard.predict(study.model, data, tmp_path / f"keras{at}", **options)
        run(
            command,
            "predict",
            package,
            data,
            tmp_path / f"onnx{at}",
            *(f"--{key}={own}" for key, own in options.items()),
        )
        assert largest_difference(tmp_path / f"keras{at}", tmp_path / f"onnx{at}") < 2e-3


@pytest.mark.slow
def test_the_smallest_decodes_every_real_dicom_file_that_the_whole_does(smallest, packaged, real, tmp_path):
    options = ["--any-input", "--max-rejected=1", "--split=all"]
    run(smallest, "predict", packaged[1], real / "dicom-conformance", tmp_path / "light", *options)
    scanshard.predict(
        packaged[1], real / "dicom-conformance", tmp_path / "whole", any_input=True, max_rejected=1, split="all"
    )
    assert len(read_csv(tmp_path / "light/predictions.csv")) > 100
    assert largest_difference(tmp_path / "whole", tmp_path / "light") < 2e-3
