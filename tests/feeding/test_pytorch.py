"""`scanshard.read` in PyTorch itself."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import ROOT, convert, index, write_photos

pytestmark = pytest.mark.slow
TORCH = Path(sys.prefix, "torch")  # where `make test-slow` puts it


def with_torch(script, *arguments):
    if not TORCH.is_dir():
        pytest.skip("needs PyTorch, which `make test-slow` installs")
    command, environment = [sys.executable, "-W", "error::UserWarning", ROOT / script], {"PYTHONPATH": str(TORCH)}
    done = subprocess.run(
        [*command, *arguments], env=os.environ | environment, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_loaders_give_each_record_once(rsna_dataset):
    found = json.loads(with_torch("tests/torch_loaders.py", rsna_dataset))
    expected = sorted(row["id"] for row in index(rsna_dataset) if row["split"] == "train")
    assert {name: sorted(ids) for name, ids in found.items()} == dict.fromkeys(found, expected)
    assert found["first pass"] != found["second pass"]


def test_the_example_learns(tmp_path):
    write_photos(tmp_path / "photos", each=20)
    convert("images", tmp_path / "photos", tmp_path / "dataset", encoding="packed")
    assert float(with_torch("examples/pytorch.py", tmp_path / "dataset").split()[-1]) > 0.9
