import numpy as np
import pytest

import scanshard
from scanshard import ScanshardError
from scanshard.commands.synthetic.ct import write_rsna
from scanshard.commands.synthetic.slides import write_hubmap
from scanshard.pipelines.checks import check_config
from scanshard.support.config.file import read_config
from scanshard.support.config.validation import given
from tests.support import ROOT, cli, convert, noise, write_comments, write_flower_records, write_photos, write_scans

WRITERS = {
    "dicom": write_scans,
    "rsna": lambda folder: write_rsna(str(folder), exams=4, slices=2, size=16),
    "hubmap": lambda folder: write_hubmap(str(folder), slides=2, height=200, width=200),
    "images": write_photos,
    "text": lambda folder: write_comments(folder / "comments.csv"),
    "tfrecords": write_flower_records,
}


@pytest.mark.parametrize("kind", WRITERS)
def test_init_writes_a_config_that_converts(tmp_path, kind):
    WRITERS[kind](tmp_path / "my: data")
    assert scanshard.init(tmp_path / "my: data", tmp_path / "c.yaml") == kind
    config = read_config(tmp_path / "c.yaml")
    check_config(config)
    assert "train" in convert(config.kind, config.source, tmp_path / "d", **given(config.convert)).splits
    with pytest.raises(ScanshardError, match="--overwrite"):
        scanshard.init(tmp_path / "my: data", tmp_path / "c.yaml")


def test_doctor(tmp_path, said):
    assert "1 CPU replica" in scanshard.doctor()["accelerator"]
    (tmp_path / "c.yaml").write_text("convert: {kind: dicom, source: absent}")
    with pytest.raises(ScanshardError, match="1 check failed: config"):
        scanshard.doctor(tmp_path / "c.yaml")
    assert "absent does not exist" in said()


def test_shell_completion():
    variables = {"_SCANSHARD_COMPLETE": "complete_bash", "COMP_WORDS": "scanshard convert --sh", "COMP_CWORD": "2"}
    assert cli(env=variables).stdout.split() == ["--shard-mb"]


def test_the_custom_kind_and_model(tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT / "examples")
    for number in range(20):
        path = tmp_path / "arrays" / ("dark", "light")[number % 2] / f"p{number}" / "scan.npy"
        path.parent.mkdir(parents=True)
        np.save(path, noise((8, 8), number, 100, np.uint8) + 150 * (number % 2))
    (path.parent / "cut.npy").write_bytes(path.read_bytes()[:-9])
    assert scanshard.convert("custom:NumpyArrays", tmp_path / "arrays", tmp_path / "d").inputs.rejected == 1
    scanshard.train(tmp_path / "d", tmp_path / "m", model="custom:linear", epochs=10, learning_rate=0.1)
    assert scanshard.predict(tmp_path / "m", tmp_path / "d", tmp_path / "p")["auc"] == 1
