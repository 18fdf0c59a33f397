import json
import shutil
import time

import pytest

import scanshard
from scanshard import ScanshardError
from scanshard.training.checkpoints import Checkpoints
from tests.planted import write_planted
from tests.support import ROOT, cli, index, manifest, read_csv, start, write_csv, write_scans


@pytest.mark.long
def test_the_demo_learns_its_finding(tmp_path):
    done = cli("demo", "--out", tmp_path / "a demo")
    out = tmp_path / "a demo"
    metrics = json.loads((out / "predictions/metrics.json").read_text())
    assert metrics["auc"] > 0.9
    assert metrics["rsna_loss"] < metrics["rsna_loss_baseline"]
    assert done.stderr.splitlines()[-2].endswith(str(out / "predictions/report.html"))
    assert {"model.keras", "model.json", "history.csv", "checkpoints", "report.html"} <= {
        path.name for path in (out / "model").iterdir()
    }
    assert "== convert\nReading " in done.stderr
    for noise in ("KFP", "parameterValues", "absl", "cuda", "WARNING"):
        assert noise not in done.stderr + done.stdout


@pytest.mark.slow
def test_the_example_config_on_real_scans(real, tmp_path):
    (tmp_path / "scans").symlink_to(real / "dicom-labelled/ct-contrast")
    assert scanshard.run(shutil.copy(ROOT / "examples/contrast.yaml", tmp_path))["auc"] >= 0.75
    held_out = [row["id"] for row in index(tmp_path / "runs/contrast/dataset") if row["split"] == "validation"]
    assert [row["id"] for row in read_csv(tmp_path / "runs/contrast/predictions/predictions.csv")] == sorted(held_out)


@pytest.mark.slow
def test_a_label_changed_in_place_is_never_served_from_a_cache(tmp_path):
    labels, config = write_scans(tmp_path / "scans"), tmp_path / "c.yaml"
    config.write_text(
        "output: run\nconvert: {kind: dicom, source: scans, labels: scans/labels.csv, folds: 2}\ntrain: {epochs: 1}\n"
    )
    scanshard.run(config)
    before = manifest(tmp_path / "run/dataset")["fingerprint"]
    labels.write_text(labels.read_text().replace(",0", ",healthy").replace(",1", ",sick"))
    scanshard.run(config)
    card = json.loads((tmp_path / "run/model/fold1/model.json").read_text())
    assert card["dataset_fingerprint"] == manifest(tmp_path / "run/dataset")["fingerprint"] != before
    assert list(read_csv(tmp_path / "run/predictions/probabilities.csv")[0]) == ["id", "class", "healthy", "sick"]


def test_a_failing_step_fails_the_run_with_its_own_message(tmp_path):
    (tmp_path / "c.yaml").write_text("convert: {kind: dicom, source: absent}")
    with pytest.raises(
        ScanshardError, match=r"^The convert step of .*c\.yaml failed\. .*absent does not exist.*path\.$"
    ):
        scanshard.run(tmp_path / "c.yaml")


def test_scans_without_labels_are_refused_before_converting(tmp_path):
    write_scans(tmp_path / "scans")
    (tmp_path / "c.yaml").write_text("output: run\nconvert: {kind: dicom, source: scans}")
    with pytest.raises(ScanshardError, match="names no labels"):
        scanshard.run(tmp_path / "c.yaml")
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_the_hubmap_demo(tmp_path):
    assert scanshard.demo("hubmap", tmp_path)["dice"] > 0.85


@pytest.mark.slow
def test_the_volumes_demo(tmp_path):
    assert min(scanshard.demo("volumes", tmp_path)["dice_by_class"].values()) > 0.7


@pytest.mark.slow
def test_init_and_run_segment_the_hippocampus(real, tmp_path):
    scanshard.init(real / "volumes/hippocampus", tmp_path / "c.yaml")
    assert scanshard.run(tmp_path / "c.yaml")["dice"] >= 0.87


@pytest.mark.slow
def test_init_and_run_on_several_labels_with_the_users_own_folds(tmp_path):
    rows = read_csv(write_planted(tmp_path / "scans", 12, kind="dicom", each=2))[::2]
    table = [(row["patient_id"], row["nodule"], row["line"], 1 + number % 2) for number, row in enumerate(rows)]
    write_csv(tmp_path / "scans/labels.csv", [("PatientID", "nodule", "line", "fold"), *table])
    scanshard.init(tmp_path / "scans", tmp_path / "c.yaml")
    config = (tmp_path / "c.yaml").read_text()
    (tmp_path / "c.yaml").write_text(config.replace("epochs: 40", "epochs: 1").replace("size: 128", "size: 16"))
    metrics = scanshard.run(tmp_path / "c.yaml")
    assert (list(metrics["auc_by_label"]), metrics["records"], metrics["units"]["records"]) == (
        ["nodule", "line"],
        24,
        12,
    )
    assert {path.name for path in (tmp_path / "runs/scans/model").iterdir()} == {"fold1", "fold2"}


@pytest.mark.slow
def test_the_folder_opens_as_the_latest_runs_models_when_folds_change(tmp_path):
    write_scans(tmp_path / "scans")
    config, model = tmp_path / "c.yaml", tmp_path / "run/model"
    text = "output: run\nconvert: {kind: dicom, source: scans, labels: scans/labels.csv%s}\ntrain: {epochs: 1}\n"
    config.write_text(text % "")
    scanshard.run(config)
    single = (model / "model.keras").read_bytes()
    shutil.copytree(model, tmp_path / "single")
    shutil.copytree(tmp_path / "single", model / "fold2")  # as an earlier run with three folds would have left

    config.write_text(text % ", folds: 2")
    scanshard.run(config)
    assert not (model / "model.json").exists()
    assert [member.folder for member in scanshard.open_ensemble(model)] == [f"{model}/fold0", f"{model}/fold1"]
    assert {(model / kept / "previous/model.keras").read_bytes() for kept in ("", "fold2")} == {single}


@pytest.mark.long
def test_sigterm_leaves_a_checkpoint(tmp_path):
    write_scans(tmp_path / "scans")
    (tmp_path / "c.yaml").write_text(
        "output: run\nconvert: {kind: dicom, source: scans, labels: scans/labels.csv}\ntrain: {epochs: 100000}\n"
    )
    with start("run", tmp_path / "c.yaml") as process:
        while not list(tmp_path.glob("run/model/checkpoints/step-*.npz")):
            assert process.poll() is None
            time.sleep(0.05)
        process.terminate()
        message = process.communicate(timeout=120)[1]
    step = Checkpoints(str(tmp_path / "run/model/checkpoints")).latest().progress.step
    assert process.returncode == 1
    assert f"Stopped by SIGTERM at step {step:,}, with a checkpoint" in message
