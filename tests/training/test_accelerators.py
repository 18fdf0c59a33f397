"""What a billed machine must not do: wait, read shards in vain, or die without a word."""

import os
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pytest
import tensorflow as tf

from scanshard.feeding.reading import naming_damage
from scanshard.shards.dataset import Dataset
from scanshard.support import storage
from scanshard.support.config.options import TrainOptions
from scanshard.training.chunk_store import Parts
from scanshard.training.loops import _sent_ahead, choose_loop
from scanshard.training.monitor import steps_per_call
from tests.support import ROOT


def test_a_compilers_error_reads_no_shard(rsna_dataset, monkeypatch):
    dataset = Dataset.open(rsna_dataset)
    for name in ("read_bytes", "checksum"):
        monkeypatch.setattr(storage, name, lambda path: pytest.fail(f"{path} was read"))
    with pytest.raises(tf.errors.InvalidArgumentError), naming_damage(dataset, dataset.manifest.shards):
        raise tf.errors.InvalidArgumentError(None, None, "Detected unsupported operations")


def test_a_native_abort_at_start_up_keeps_its_message():
    script = "import os; from scanshard.support.quiet import quietly\n"
    script += "with quietly(): os.write(2, b'chatter')\nwith quietly(): os.write(2, b'F0000 no libtpu'); os._exit(134)"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr == "F0000 no libtpu"


@pytest.mark.parametrize(("per_epoch", "loop"), [(640, "fit"), (641, "custom"), (7, "fit")])
def test_a_tpu_takes_many_steps_a_call_whatever_the_length_of_an_epoch(per_epoch, loop):
    tpu = SimpleNamespace(name="tensorflow", accelerator="tpu", replicas=8, hosts=1)
    assert (steps_per_call(TrainOptions(), tpu), choose_loop(TrainOptions(), tpu, per_epoch)) == (32, loop)
    assert steps_per_call(TrainOptions(steps_per_execution=1), tpu) == 1


def test_batches_are_on_their_way_before_they_are_needed():
    sent = []
    batches = _sent_ahead(sent.append(number) or number for number in range(10))
    assert (next(batches), sent) == (0, [0, 1, 2])


def test_the_tiles_of_a_shard_are_fetched_in_one_request(gcs):
    parts = Parts("gs://bucket/tiles", "key")
    maps = [parts.packed({"predicted": np.uint8([at])}) for at in range(100)]
    parts.write("a", pa.table({"id": [f"{at:02d}" for at in range(100)]}), [], maps)
    rows = parts.collect(["a"])[0].to_pylist()
    gcs.reset()
    found = [parts.read_map(row)["predicted"].tobytes() for row in rows]
    assert (b"".join(found), gcs.seen["served"]) == (bytes(range(100)), 1)


def test_images_are_built_for_googles_machines_each_under_its_own_key(tmp_path):
    engine = tmp_path / "engine"
    engine.write_text(f'#!/bin/sh\necho "$@" >> {tmp_path}/calls\necho sha256:{"0" * 64}\n')
    engine.chmod(0o700)
    command = [ROOT / "docker/build.sh", "registry.example", "tpu", "tpu-tensorflow"]
    done = subprocess.run(command, env=os.environ | {"ENGINE": str(engine)}, capture_output=True, text=True, check=True)
    assert [line.partition(":")[0] for line in done.stdout.splitlines() if "@" in line] == [
        "tpu_image",
        "tpu_tensorflow_image",
    ]
    assert (tmp_path / "calls").read_text().count("build --platform linux/amd64") == 2
