"""The real TPU compiler, with no TPU. Each command runs with no network but loopback."""

import dataclasses
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.cloud_configs import write_config
from tests.support import COMMAND, ROOT, without_network

LIBTPU = Path(sys.prefix, "libtpu")  # where `make setup` puts it
MODELS = {  # the task, and the shape of an input
    "cnn": ("class", [512, 512, 3]),
    "rsna-cnn": ("class", [512, 512, 1]),
    "unet": ("mask", [256, 256, 3]),
    "bilstm": ("class", [256]),
    "bilstm-small": ("multilabel", [256]),
    "vgg16": ("class", [224, 224, 3]),
    "xception": ("class", [224, 224, 3]),
    "densenet121": ("multilabel", [224, 224, 3]),
    "efficientnet": ("regression", [224, 224, 3]),
    "resnet": ("mask", [256, 256, 3]),
    "unet3d": ("labelmap", [128, 128, 128, 1]),
}


def with_libtpu(*command, env=None):
    # An install that failed leaves the folder, but no package in it.
    if not (LIBTPU / "libtpu").is_dir() or not (isolated := without_network()):
        pytest.skip("needs libtpu, which `make setup` installs on x86 Linux, and a network namespace")
    environment = os.environ | {"PYTHONPATH": f"{LIBTPU}:{ROOT}"} | (env or {})
    return subprocess.run([*isolated, *map(str, command)], cwd=ROOT, env=environment, capture_output=True, text=True)


def checked(folder, **train):
    config = write_config(folder, train=train, output=str(folder / "run"))
    script = (
        "import sys; from scanshard.support.config.file import read_config; from scanshard.pipelines import tpu_fit; "
    )
    return with_libtpu(sys.executable, "-c", script + "print(tpu_fit.check_fit(read_config(sys.argv[1])))", config)


def test_a_small_model_fits_a_chip(tmp_path):
    done = checked(tmp_path, size=32)
    assert "cnn on inputs of 32 x 32 x 3, with a batch of 16 on each v5e device, needs 0.0" in done.stdout, done.stderr


@pytest.mark.slow
def test_doctor_says_that_a_batch_does_not_fit(tmp_path):
    config = write_config(
        tmp_path,
        {"project": None},
        train={"size": 2048, "batch_size": 4096},
        output="run",
        convert={"kind": "rsna", "source": "."},
    )
    done = with_libtpu(*COMMAND, "doctor", config)
    assert done.returncode == 1
    assert "with a batch of 512 on each v5e device, does not fit its 16 GiB" in done.stderr


@pytest.mark.slow
@pytest.mark.tpu_compile
@pytest.mark.parametrize("chip", ["v3", "v5e", "v6e"])
@pytest.mark.parametrize("name", MODELS)
def test_each_family_compiles(name, chip):
    from scanshard.fields.schema import TARGETS
    from scanshard.tasks import task_for
    from scanshard.training.tpu_compiler import CHIPS, ENVIRONMENT

    task, shape = MODELS[name]
    spec = dataclasses.asdict(task_for(TARGETS[task](names=["0", "1"])).spec(name, shape, weights="none"))
    spec["vocabulary"] = 120_000 if len(shape) == 1 else 0
    request = {"chip": chip, "devices": 8, "batch": 16, "precision": "mixed_bfloat16", "spec": spec}
    if len(shape) == 4:
        spec |= {"spacing": [1, 1, 1], "width": 32}
        request["batch"] = 2
    request["target"] = {"task": task, "names": ["0", "1"]}
    done = with_libtpu(sys.executable, "-m", "scanshard.training.tpu_compiler", json.dumps(request), env=ENVIRONMENT)
    assert done.returncode == 0, done.stderr[-3000:]
    needed = json.loads(done.stdout.splitlines()[-1])
    print(f"\n{name} on {chip}: " + ", ".join(f"{step} {size / 2**30:.2f} GiB" for step, size in needed.items()))
    assert 0 < needed["prediction"] < needed["training"] < CHIPS[chip].memory * 2**30
