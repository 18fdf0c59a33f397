import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import nibabel
import numpy as np
import pytest
from PIL import Image

import scanshard
from scanshard import ModelSpec, ScanshardError
from scanshard.results.files import is_result
from scanshard.support import storage
from scanshard.support.pseudonyms import short_hash
from scanshard.training.seen import GROUP_COLUMNS, Seen, among
from tests.studies import STUDIES, trained
from tests.support import ROOT, built_network, read_csv, stamps

QUICK = ("transformer", "text", "series")


def results_in(folder):
    names = (str(path.relative_to(folder)) for path in Path(folder).rglob("*") if path.is_file())
    return sorted(name for name in names if is_result(name) and not name.startswith("."))


def largest_difference(first, second):
    """Between the numbers in two folders of results. All else must be equal, and a mask nearly so."""
    assert results_in(first) == results_in(second)
    largest = 0.0
    for name in results_in(first):
        if name in ("predictions.csv", "probabilities.csv", "units.csv", "attention.csv", "submission.csv"):
            for row, other in zip(read_csv(first / name), read_csv(second / name), strict=True):
                assert row.keys() == other.keys()
                for column in (column for column in row if row[column] != other[column] and " " not in row[column]):
                    largest = max(
                        largest, abs(float(row[column]) - float(other[column])) / max(abs(float(row[column])), 1)
                    )
        elif name.startswith("masks/") and name.endswith((".png", ".nii.gz")):
            read = Image.open if name.endswith(".png") else lambda path: nibabel.load(path).dataobj
            largest = max(largest, np.mean(np.asarray(read(first / name)) != np.asarray(read(second / name))))
    return largest


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name in QUICK else pytest.mark.slow) for name in STUDIES]
)
def test_a_package_answers_raw_files_as_its_model_does(tmp_path, name):
    study = trained(name, tmp_path)
    scanshard.package(study.model, tmp_path / "package")
    options = study.raw | {"split": "all", "flips": name in ("transformer", "masks", "pooled slides")}
    metrics = scanshard.predict(study.model, study.source, tmp_path / "keras", **options)
    shutil.rmtree(study.model)
    found = scanshard.predict(tmp_path / "package", study.source, tmp_path / "onnx", **options)
    assert largest_difference(tmp_path / "keras", tmp_path / "onnx") < 2e-3
    assert found.keys() == metrics.keys()
    assert str(tmp_path) not in "".join(path.read_text() for path in (tmp_path / "package").rglob("*.[jh][st]*"))


def card_of(package):
    return " ".join(re.sub("<style.*</style>|<[^>]+>", " ", (package / "card.html").read_text(), flags=re.S).split())


def test_a_package_predicts_a_dataset_without_the_heavy_libraries(packaged, tmp_path):
    study, package = packaged
    script = "import sys, scanshard; scanshard.predict(*sys.argv[1:], explain=True); print(*sys.modules)"
    done = subprocess.run(
        [sys.executable, "-c", script, package, study.dataset, tmp_path / "onnx"], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert not {"tensorflow", "keras", "jax", "apache_beam", "kfp", "sklearn"} & set(done.stdout.split())
    scanshard.predict(study.model, study.dataset, tmp_path / "keras", explain=True)
    assert largest_difference(tmp_path / "keras", tmp_path / "onnx") < 2e-3
    heats = [np.load(tmp_path / own / "explanations.npz")["heat"] for own in ("keras", "onnx")]
    np.testing.assert_allclose(*heats, atol=1e-4)


def test_the_card_gives_the_data_the_input_and_the_scores_with_intervals(packaged, tmp_path):
    study, package = packaged
    card, model = card_of(package), json.loads((study.model / "model.json").read_text())
    low, high = model["intervals"]["val_accuracy"]
    assert low <= model["metrics"]["val_accuracy"] <= high
    assert f"accuracy {model['metrics']['val_accuracy']:.3f} {low:.3f} to {high:.3f}" in card
    for fact in ("train: 24 examples in 12 groups", "Modality CT", "24 x 24 pixels", "level 40, width 400"):
        assert fact in card

    metrics = scanshard.predict(study.model, study.dataset, tmp_path / "predictions")
    assert metrics["intervals"]["accuracy"] == pytest.approx([low, high], abs=0.1)
    before = stamps(copy := shutil.copytree(package, tmp_path / "package"), "*/*.onnx")
    scanshard.package(study.model, copy, predictions=tmp_path / "predictions")
    assert f"log_loss {metrics['log_loss']:.3f} {metrics['intervals']['log_loss'][0]:.3f}" in card_of(copy)
    assert stamps(copy, "*/*.onnx") == before


def test_a_package_in_a_bucket(packaged, gcs, tmp_path):
    study, package = packaged
    storage.copy_folder(str(package), "gs://bucket/package")
    metrics = [
        scanshard.predict(own, study.dataset, tmp_path / str(at))
        for at, own in enumerate([package, "gs://bucket/package"])
    ]
    assert metrics[0] == metrics[1]


def test_a_form_that_differs_is_not_published(packaged, tmp_path, monkeypatch):
    monkeypatch.setattr("scanshard.prediction.onnx_runtime.presented", lambda batch: batch["seen"] * 0)
    with pytest.raises(ScanshardError, match="differs from it"):
        scanshard.package(packaged[0].model, tmp_path / "package")
    assert not (tmp_path / "package").exists()


def test_large_weights_lie_beside_the_graph_and_an_earlier_package_is_kept(packaged, rsna_model, tmp_path, monkeypatch):
    monkeypatch.setattr("scanshard.training.onnx_export._MOST_BYTES", 1000)
    out = shutil.copytree(packaged[1], tmp_path / "package")
    assert "model.onnx.data" in scanshard.package(rsna_model, out).models["model0"]
    assert (out / "model0/model.onnx").stat().st_size < (out / "model0/model.onnx.data").stat().st_size
    assert scanshard.predict(out / "previous", packaged[0].dataset, tmp_path / "out")["records"] == 16


def test_what_cannot_work_is_refused_by_name(packaged, tmp_path):
    (study, package), out = packaged, tmp_path / "out"
    refusals = {
        "holds other files": lambda: scanshard.package(study.model, study.source),
        "is a package already": lambda: scanshard.package(package, out),
        "holds no scores of": lambda: scanshard.package(study.model, out, predictions=study.source),
        "Leave out --precision": lambda: scanshard.predict(package, study.dataset, out, precision="bfloat16"),
        "is a part of a package": lambda: scanshard.predict(package / "model0", study.dataset, out),
        "is packaged": lambda: scanshard.predict([package, study.model], study.dataset, out),
        "holds a dataset or a model": lambda: scanshard.predict(package, study.dataset, package),
        "holds a package": lambda: scanshard.train(study.dataset, package),
        "is a package, which only predicts. Name": lambda: scanshard.embed(package, study.dataset, out),
        "is a package, which only predicts. Give": lambda: scanshard.train(study.dataset, out, weights=package),
    }
    for message, call in refusals.items():
        with pytest.raises(ScanshardError, match=message):
            call()
    for name, old, new, message in [
        ("model0/model.onnx", b"input", b"other", "model.onnx is missing, or is not the file"),
        ("model0/model.json", b"400.0", b"500.0", "model.json is missing, or is not the file"),
        ("package.json", b'"format_version": 1', b'"format_version": 2', "Upgrade Scanshard"),
        ("package.json", b'"model0"', b'"../model0"', "lies outside the package"),
    ]:
        copy = shutil.copytree(package, tmp_path / "copy", dirs_exist_ok=True)
        (copy / name).write_bytes((copy / name).read_bytes().replace(old, new))
        with pytest.raises(ScanshardError, match=message):
            scanshard.predict(copy, study.dataset, out)


def test_a_model_of_the_first_release_can_be_packaged(tmp_path):
    stored = ROOT / "tests/stored/version-1/dicom"
    scanshard.package(stored / "model", tmp_path / "package")
    for name, model in (("keras", stored / "model"), ("onnx", tmp_path / "package")):
        scanshard.predict(model, stored / "dataset", tmp_path / name)
    assert largest_difference(tmp_path / "keras", tmp_path / "onnx") < 2e-3


def test_no_plain_hash_of_an_id_is_handed_on():
    hashes = np.array([short_hash("patient 7")], np.uint64)
    handed_on = Seen(hashes, hashes, None, is_keyed=False).with_key()
    assert hashes[0] not in [*handed_on.trained, *handed_on.validated]
    assert among(handed_on.trained, {"patient": ["patient 7", "patient 8"]}, GROUP_COLUMNS).tolist() == [True, False]


@pytest.mark.slow
@pytest.mark.parametrize(
    "spec",
    [
        *(
            ModelSpec(name, "classify", (80, 80, 2), 3, weights="none")
            for name in ("vgg16", "xception", "densenet121", "efficientnetv2b0", "resnet50v2")
        ),
        ModelSpec("efficientnetb0", "segment", (70, 50, 1), 1, weights="none"),
        ModelSpec("bilstm", "classify", (12,), 3, vocabulary=9),
        ModelSpec("unet3d", "classify", (9, 20, 20, 2), 3, spacing=(3, 1, 1), width=32),  # as an accelerator has it
    ],
    ids=lambda spec: f"{spec.name} {spec.task}",
)
def test_the_other_families_have_an_onnx_form(tmp_path, spec):
    from scanshard.prediction.onnx_runtime import onnxruntime
    from scanshard.training.onnx_export import write_onnx

    network, random = built_network(spec), np.random.default_rng(0)
    last, batch = network.layers[-1], random.random((2, *spec.input_shape), np.float32)
    batch = (batch * spec.vocabulary).astype(np.int32) if spec.vocabulary else batch
    last.set_weights([random.normal(size=last.kernel.shape), np.zeros(last.bias.shape)])
    write_onnx(network, None, path := str(tmp_path / "model.onnx"), "weights", spec.name)
    (found,), wanted = onnxruntime.InferenceSession(path).run(None, {"input": batch}), np.asarray(network(batch))
    assert np.abs(found - wanted).max() < 1e-3 * np.abs(wanted).max()
