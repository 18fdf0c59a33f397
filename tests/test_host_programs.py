"""Scanshard works inside a notebook or another program, and leaves it as it was found."""

import json
import subprocess
import sys

import pytest
from jupyter_client.manager import KernelManager

from tests.support import ROOT, write_scans

SNAPSHOT = """
import csv, logging, os, random, sys, warnings
import numpy as np, pydicom, tifffile

def snapshot():
    loggers = ("", "pydicom", "tifffile", "apache_beam")
    return {
        "variables": [os.environ.get(name) for name in ("JAX_PLATFORMS", "KERAS_BACKEND", "XLA_FLAGS")],
        "generators": [hash(random.getstate()), np.random.get_state()[1].tolist()],
        "levels": [logging.getLogger(name).level for name in loggers],
        "handlers": len(logging.getLogger().handlers),
        "filters": [str(each) for each in warnings.filters if "pydicom" in str(each)],
        "python": [sys.executable, sys.path[:], csv.field_size_limit()],
    }
"""


@pytest.fixture
def run_cell(tmp_path, monkeypatch):
    """Runs code in a real kernel, which listens on a socket file alone, and returns what it printed."""
    monkeypatch.delenv("JAX_PLATFORMS")
    monkeypatch.delenv("KERAS_BACKEND", raising=False)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    manager = KernelManager(transport="ipc", connection_file=str(tmp_path / "kernel.json"), ip=str(tmp_path / "k"))
    manager.start_kernel(cwd=str(tmp_path))
    client = manager.client()
    client.start_channels()
    client.wait_for_ready(timeout=120)

    def run(code):
        outputs = []
        reply = client.execute_interactive(
            code, output_hook=lambda message: outputs.append(message["content"]), timeout=300
        )
        assert reply["content"]["status"] == "ok", "\n".join(reply["content"]["traceback"])
        return "".join(each["text"] for each in outputs if each.get("name") == "stdout")

    yield run
    client.stop_channels()
    manager.shutdown_kernel(now=True)


def test_a_jupyter_kernel_converts_trains_and_predicts_and_is_left_as_it_was(tmp_path, run_cell):
    write_scans(tmp_path / "scans")
    run_cell(SNAPSHOT + "import json; random.seed(7); np.random.seed(7); before = snapshot()")
    run_cell("import scanshard; scanshard.convert('dicom', 'scans', 'data', labels='scans/labels.csv')")
    run_cell("scanshard.train('data', 'model', model='tests.custom_model:tiny', epochs=1, xla=True)")
    assert run_cell("print(scanshard.predict('model', 'scans', 'out', labels='scans/labels.csv')['records'])") == "20\n"
    before, after = json.loads(run_cell("print(json.dumps([before, snapshot()]))"))
    assert after == before
    assert (
        run_cell("import jax, keras; print(jax.config.jax_platforms, keras.src.utils.rng_utils.get_random_seed())")
        == "None None\n"
    )


@pytest.mark.slow
def test_run_works_from_a_python_whose_path_has_a_space_and_leaves_it(tmp_path):
    write_scans(tmp_path / "scans")
    (tmp_path / "my env").symlink_to(sys.prefix)
    config = {"output": "out", "convert": {"kind": "dicom", "source": "scans", "labels": "scans/labels.csv"}}
    (tmp_path / "c.yaml").write_text(json.dumps(config | {"train": {"epochs": 1}}))
    script = SNAPSHOT + "import scanshard; before = snapshot(); scanshard.run('c.yaml'); assert snapshot() == before"
    subprocess.run([tmp_path / "my env/bin/python", "-c", script], cwd=tmp_path, check=True, timeout=600)
    assert (tmp_path / "out/predictions/predictions.csv").exists()
