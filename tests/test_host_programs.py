"""Scanshard works inside a notebook or another program, and leaves it as it was found."""

import copy
import json
import pickle
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

import scanshard
from scanshard.commands.synthetic.ct import write_rsna
from tests.cloud_configs import write_config
from tests.kernel import kernel
from tests.support import ROOT, read_csv, write_scans

SNAPSHOT = """
import csv, gc, logging, os, random, signal, sys, warnings
import matplotlib, numpy as np, PIL.Image, psutil, pydicom, tifffile

def snapshot():
    loggers = ("", "pydicom", "tifffile", "apache_beam")
    return {
        "variables": dict(os.environ),
        "generators": [hash(random.getstate()), np.random.get_state()[1].tolist()],
        "levels": [logging.getLogger(name).level for name in loggers],
        "handlers": len(logging.getLogger().handlers),
        "filters": list(map(str, warnings.filters)),
        "python": [sys.executable, sys.path[:], csv.field_size_limit(), os.getcwd(), gc.isenabled()],
        "collector": gc.get_threshold(),
        "hooks": [str(each) for each in (sys.stdout, sys.stderr, sys.excepthook, warnings.showwarning)],
        "signals": str(signal.getsignal(signal.SIGTERM)),
        "libraries": [np.geterr(), PIL.Image.MAX_IMAGE_PIXELS, str(dict.items(matplotlib.rcParams))],
        "children": [each.cmdline() for each in psutil.Process().children()],
    }
"""
# TensorFlow, JAX, h5py and scikit-learn set such variables whoever imports them, and read some of them later.
SET_BY_IMPORTS = ("TF2_", "TPU_", "ENABLE_RUNTIME_UPTIME_", "HDF5_", "KMP_")
PANDAS = Path(sys.prefix, "pandas")
# Each call, a part of its summary, a part of its report if it has one, and the stages that its bar shows.
CALLS = [
    ("convert('rsna', 'rsna', 'data')", "24 records", "What the model sees", {"Converting"}),
    ("convert('rsna', 'rsna', 'data', dry_run=True)", "Estimate(records=", None, set()),
    ("verify('data')", "24 records", "What the model sees", {"Verifying"}),
    ("inspect('data', html='data.html')", "24 records", "What the model sees", set()),
    ("read('data')", "24 examples of the split train", None, set()),
    ("export('data', 'files')", "36", None, {"Exporting"}),
    ("init('rsna', 'first.yaml')", "rsna", None, set()),
    ("train('data', 'model', model='__main__:mine', epochs=2)", "val_loss", "It learnt from 24", {"Training"}),
    ("train_exams('data', 'model', epochs=1)", "The exam stage", None, {"Predicting", "Training"}),
    ("predict('model', 'data', 'out', split='validation')", "rsna_loss", "Most wrong", {"Predicting"}),
    ("read_metrics('out')", "rsna_loss", "Most wrong", set()),
    ("score('rsna', 'rsna/train.csv', 'out/submission.csv', partial=True)", "rsna_loss", None, set()),
    ("embed('model', 'data', 'vectors')", "36 embeddings", None, {"Embedding"}),
    ("load('data').cardinality().numpy()", "24", None, set()),
    ("doctor()", "All 3 checks passed", None, set()),
    ("submit('config.yaml', dry_run=True)", "Nothing was sent", None, set()),
    ("compile('config.yaml', 'pipeline.yaml') or 'done'", "done", None, set()),
]
MODEL = """
def mine(spec):
    import keras
    layers = [keras.layers.GlobalMaxPooling2D(), keras.layers.Dense({}), keras.layers.Dense(spec.outputs)]
    return keras.Sequential([keras.Input(spec.input_shape), *layers])
"""


def assert_tidy(cell, summary, report, stages):
    assert summary in cell.result["text/plain"]
    assert len(cell.result["text/plain"].splitlines()) < 12
    assert report is None or report in cell.result["text/html"]
    assert all(line.startswith("Warning: ") for line in cell.stream("stderr").splitlines()), cell.stream("stderr")
    assert not re.search(r"[\r\x1b]|scanshard progress", cell.stream("stdout"))
    drawn = [each["data"]["text/html"] for each in cell.of_type("update_display_data")]
    assert len(cell.of_type("display_data")) == bool(drawn)
    assert stages <= set(re.findall(r"<b>(.*?)</b> <progress", "".join(drawn)))
    assert drawn[-1:] in ([], [""])


def assert_left_as_it_was(run):
    before, after = json.loads(run("print(json.dumps([before, snapshot()]))").stream("stdout"))
    variables, earlier = after.pop("variables"), before.pop("variables")
    changed = {name for name in variables | earlier if variables.get(name) != earlier.get(name)}
    assert [name for name in changed if not name.startswith(SET_BY_IMPORTS)] == []
    assert after == before


@pytest.mark.long
@pytest.mark.parametrize("has_pandas", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_every_function_works_in_a_kernel_and_leaves_it_as_it_was(tmp_path, has_pandas):
    write_rsna(str(tmp_path / "rsna"), exams=8, test_exams=1, slices=4, size=16)
    Path(write_config(tmp_path)).rename(tmp_path / "config.yaml")
    with kernel(tmp_path, *[PANDAS] * has_pandas) as run:
        run("import pandas", fails=not has_pandas)
        run(SNAPSHOT + MODEL.format(4) + "import json; random.seed(7); np.random.seed(7)")
        run("before = snapshot(); import scanshard; scanshard.convert")
        for call, *expected in CALLS:
            assert_tidy(run(f"scanshard.{call}"), *expected)
        assert_left_as_it_was(run)
        seeds = "import jax, keras; print(jax.config.jax_platforms, keras.src.utils.rng_utils.get_random_seed())"
        assert run(seeds).stream("stdout") == "None None\n"

        run(MODEL.format(5))
        (error,) = run("scanshard.train('data', 'model', model='__main__:mine', epochs=2)", fails=True).of_type("error")
        (line,) = error["traceback"]
        assert "holds a run with another model's code" in line


@pytest.mark.slow
def test_a_pipeline_has_one_bar_for_all_its_steps(tmp_path):
    write_scans(tmp_path / "scans")
    config = {"convert": {"kind": "dicom", "source": "scans", "labels": "scans/labels.csv"}, "train": {"epochs": 1}}
    (tmp_path / "c.yaml").write_text(json.dumps(config))
    with kernel(tmp_path) as run:
        run(SNAPSHOT + "import json, scanshard")
        run("before = snapshot()")
        cell = run("scanshard.run('c.yaml')")
        assert_tidy(cell, "auc", "from 2 patients", {"Converting", "Training", "Predicting"})
        assert "Epoch 1/1" in cell.stream("stdout")
        assert_left_as_it_was(run)


@pytest.mark.long
def test_the_example_notebook_writes_the_same_submission_offline(tmp_path):
    cells = json.loads((ROOT / "examples/kaggle.ipynb").read_text())["cells"]
    code = [cell for cell in cells if cell["cell_type"] == "code"]
    assert not any(cell["outputs"] or cell["execution_count"] for cell in code)
    write_rsna(str(tmp_path / "rsna"), exams=6, test_exams=2, slices=4, size=16)
    places = {"DATA": tmp_path / "rsna", "TRAINED": tmp_path / "online", "SHARDS": tmp_path / "shards"}
    reduced = {name: str(path) for name, path in places.items()} | {"SIZE": 16, "MODEL": "cnn", "EPOCHS": 1}
    for variant in ("online", "offline"):
        with kernel(tmp_path / variant) as run:
            for cell in code:
                run("".join(cell["source"]))
                if "parameters" in cell["metadata"].get("tags", ()):
                    run(f"globals().update({reduced | {'OFFLINE': variant == 'offline'}})")
    online, offline = (read_csv(tmp_path / variant / "submission.csv") for variant in ("online", "offline"))
    assert len(online) == 2 * (4 + 9)
    assert offline == online
    assert {path.name for path in (tmp_path / "offline").iterdir()} == {"predictions", "submission.csv"}


def test_results_that_display_themselves_are_still_plain_data(rsna_dataset):
    found = scanshard.inspect(rsna_dataset)
    plain = json.loads(json.dumps(found))
    assert found == plain == copy.deepcopy(found) == yaml.safe_load(yaml.safe_dump(found))
    assert (repr(found), yaml.dump(found)) == (repr(plain), yaml.dump(plain))
    assert b"scanshard.support" not in pickle.dumps(found)
    manifest = scanshard.verify(rsna_dataset)
    assert manifest == pickle.loads(pickle.dumps(manifest)) == scanshard.Manifest.model_validate(plain)


@pytest.mark.slow
def test_run_works_from_a_python_whose_path_has_a_space_and_leaves_it(tmp_path):
    write_scans(tmp_path / "scans")
    (tmp_path / "my env").symlink_to(sys.prefix)
    config = {"output": "out", "convert": {"kind": "dicom", "source": "scans", "labels": "scans/labels.csv"}}
    (tmp_path / "c.yaml").write_text(json.dumps(config | {"train": {"epochs": 1}}))
    script = SNAPSHOT + "import scanshard; before = snapshot(); scanshard.run('c.yaml'); assert snapshot() == before"
    subprocess.run([tmp_path / "my env/bin/python", "-c", script], cwd=tmp_path, check=True, timeout=600)
    assert (tmp_path / "out/predictions/predictions.csv").exists()
