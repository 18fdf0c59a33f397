import shutil
from pathlib import Path

import nibabel
import numpy as np
import pytest
from PIL import Image

import scanshard
from scanshard.results.files import is_result
from tests.studies import STUDIES, trained
from tests.support import read_csv

QUICK = ("folds", "transformer", "text", "masks", "series")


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
    print(name, difference := largest_difference(tmp_path / "keras", tmp_path / "onnx"))
    assert difference < 2e-3
    assert found.keys() == metrics.keys()
    assert str(tmp_path) not in "".join(path.read_text() for path in (tmp_path / "package").rglob("*.[jh][st]*"))
