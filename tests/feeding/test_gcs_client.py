import json
import os
import random
import subprocess
import sys

import pytest

from tests.support import ROOT, convert, without_network


@pytest.mark.slow
def test_tensorflows_own_client_reads_every_record_and_keeps_no_shard(tmp_path):
    if not (isolated := without_network()):
        pytest.skip("TensorFlow's client asks for Google by name, and no network namespace can be made here")
    (tmp_path / "in").mkdir()
    content = random.Random(0).randbytes(2_000_000)
    for number in range(200):
        (tmp_path / f"in/{number}").write_bytes(content)
    assert len(convert("tests.faulty_kind:Faulty", tmp_path / "in", tmp_path / "d", shard_mb=10).shards) == 40
    command = [*isolated, sys.executable, "-m", "tests.tensorflow_gcs", tmp_path / "d", tmp_path]
    # By default glibc holds on to a freed shard in each of its arenas, which looks like a leak until all are in use.
    environment = os.environ | {"MALLOC_MMAP_THRESHOLD_": str(2**17)}
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr[-3000:]
    found = json.loads(done.stdout.splitlines()[-1])
    assert found["records"] == 200
    assert min(found["memory"][-5:]) - max(found["memory"][5:10]) < 30e6  # of the 300 MB read in between
