import os
import signal
import subprocess
import sys
import time
from contextlib import ExitStack

import pytest

import scanshard
from tests.shards.test_resuming import FAULTY, write_blobs
from tests.support import ROOT, convert, free_port, shard_bytes, start


@pytest.mark.slow
def test_a_cluster_that_loses_a_worker_writes_the_same_shards(tmp_path):
    source, out, port = write_blobs(tmp_path / "in", 400), tmp_path / "out", free_port()
    convert(FAULTY, source, tmp_path / "local", shard_mb=0.02)
    environment = os.environ | {"PYTHONPATH": str(ROOT), "FAULTY_PAUSE": "0.02"}
    quiet = ["--host=127.0.0.1", "--no-dashboard", "--dashboard-address=127.0.0.1:0"]
    with ExitStack() as stack:

        def dask(*arguments):
            command = [sys.executable, "-m", "dask", *arguments, *quiet]
            process = stack.enter_context(
                subprocess.Popen(command, env=environment, cwd=tmp_path, stderr=subprocess.DEVNULL)
            )
            stack.callback(process.kill)
            return process

        dask("scheduler", f"--port={port}")
        workers = [dask("worker", f"127.0.0.1:{port}", "--nthreads=1", "--no-nanny") for _ in range(2)]
        beam = [
            "--runner=apache_beam.runners.dask.dask_runner.DaskRunner",
            f"--dask_client_address=127.0.0.1:{port}",
            "--dask_partition_size=1",
        ]
        job = stack.enter_context(start("convert", FAULTY, source, out, "--shard-mb=0.02", "--", *beam))
        stack.callback(job.kill)
        while len(list(out.glob("*.gz"))) < 6:
            assert job.poll() is None, job.stderr.read()
            time.sleep(0.02)
        workers[0].send_signal(signal.SIGKILL)
        message = job.communicate(timeout=200)[1]
    assert job.returncode == 0, message
    assert shard_bytes(out) == shard_bytes(tmp_path / "local")
    scanshard.verify(out)
