"""A local run ends at once only if nothing that it reads or has written has changed."""

import os
import shutil

import pytest
import yaml

import scanshard
from scanshard.pipelines import local
from scanshard.support.pseudonyms import KEY_VARIABLE
from tests.support import write_scans


@pytest.fixture
def runs(tmp_path, monkeypatch):
    """Runs a config with stand-ins for its steps, and tells whether those ran."""
    shutil.move(write_scans(tmp_path / "in", patients=2), tmp_path / "labels.csv")
    monkeypatch.chdir(tmp_path)

    def run(meanwhile=lambda: None, **more):
        ran, converting = [], {"kind": "dicom", "source": "in", "labels": "labels.csv"}

        def steps(*_):
            ran.append(meanwhile())
            (tmp_path / "out/predictions").mkdir(parents=True, exist_ok=True)
            (tmp_path / "out/predictions/report.html").write_text("report")

        (tmp_path / "c.yaml").write_text(yaml.safe_dump({"output": "out", "convert": converting} | more))
        monkeypatch.setattr(local, "_run_steps", steps)
        scanshard.run("c.yaml")
        return bool(ran)

    return run


def swap_label():
    """Neither the file's size nor its time changes."""
    before = os.stat("labels.csv")
    with open("labels.csv", "r+b") as file:
        content = file.read()
        file.seek(0)
        file.write(content.replace(b",0", b",1"))
    os.utime("labels.csv", ns=(before.st_atime_ns, before.st_mtime_ns))


CHANGES = {
    "a label": swap_label,
    "a new scan": lambda: shutil.copy("in/p0/scan0-0.dcm", "in/p0/new.dcm"),
    "a lost scan": lambda: os.remove("in/p1/scan1-1.dcm"),
    "a lost result": lambda: os.remove("out/predictions/report.html"),
    "a damaged result": lambda: os.truncate("out/predictions/report.html", 2),
}


@pytest.mark.parametrize("change", CHANGES)
def test_any_change_to_a_file_runs_the_steps(runs, said, change):
    assert [runs(), runs()] == [True, False]
    assert "Nothing has changed" in said()
    CHANGES[change]()
    assert [runs(), runs()] == [True, False]


def test_so_does_another_option_or_key_and_a_change_during_the_run(runs, tmp_path, monkeypatch):
    assert [runs(), runs(swap_label, train={"epochs": 2}), runs(train={"epochs": 2})] == [True] * 3
    monkeypatch.setenv(KEY_VARIABLE, str(tmp_path / "key"))
    assert [runs(train={"epochs": 2}), runs(train={"epochs": 2})] == [True, False]


@pytest.mark.parametrize("train", [{"overwrite": True}, {"model": "tests.custom_model:tiny"}])
def test_overwriting_and_the_users_own_code_always_run(runs, train):
    assert [runs(train=train), runs(train=train)] == [True, True]


def test_a_failed_run_is_not_finished(runs):
    with pytest.raises(ZeroDivisionError):
        runs(lambda: 1 / 0)
    assert runs()


def test_a_failed_trial_is_tried_again(runs, tmp_path):
    (failure := tmp_path / "out/trials/one/failure.txt").parent.mkdir(parents=True)
    assert [runs(failure.touch), runs()] == [True, True]
