import json
import subprocess
import sys

import pytest

from tests.support import cli, manifest, write_scans


def imported_by(*arguments):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "scanshard", *map(str, arguments)],
        capture_output=True,
        text=True,
        check=True,
    )
    return {line.rpartition("|")[2].strip().partition(".")[0] for line in done.stderr.splitlines()}


def test_help_imports_nothing_heavy():
    assert not imported_by("convert", "--help") & {"numpy", "pyarrow", "tensorflow", "apache_beam", "kfp", "rich"}


def test_convert_inspect_and_verify(tmp_path):
    labels, out = write_scans(tmp_path / "my scans"), tmp_path / "out"
    command = ["convert", "dicom", tmp_path / "my scans", out, "--labels", labels, "--validation", "0"]
    done = cli(*command, "--", "--runner=DirectRunner")
    assert "21 inputs: 20 written, 1 skipped, 0 rejected" in done.stderr
    assert done.stderr.endswith(f"Next: scanshard train {out} model\n")
    assert json.loads(cli("inspect", out, "--json").stdout) == manifest(out) | {"warnings": []}
    assert "intact: 20 records" in cli("verify", out).stderr
    assert not imported_by(*command) & {"apache_beam", "tensorflow"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("convert dicom absent out", "absent does not exist"),
        ("convert dicom . out --validation 1", "--validation cannot be 1.0"),
        ("convert dicom a b c", "one argument too many"),
        ("convert dicom s3://a out", "use a local path or gs://"),
        ("train absent model", "absent is not a dataset"),
        ("predict absent absent out", "holds no finished model"),
    ],
)
def test_a_mistake_gets_one_line_and_leaves_nothing(tmp_path, arguments, message):
    (line,) = cli(*arguments.split(), cwd=tmp_path, check=False).stderr.splitlines()
    assert line.startswith("Error: ")
    assert message in line
    assert not list(tmp_path.iterdir())
