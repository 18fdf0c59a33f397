"""Jobs on a cluster are capped, counted, cancelled with their step, and explained when they fail."""

import json
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest
from apache_beam.options.pipeline_options import WorkerOptions
from typer.testing import CliRunner

import scanshard
from scanshard import ScanshardError
from scanshard.beam_jobs import jobs, runner_options
from scanshard.cli.commands import app
from tests.beam_support import counters_of
from tests.cloud_configs import compiled, write_config
from tests.player import Player
from tests.support import ROOT, convert, without_network, write_scans


@pytest.mark.parametrize("stop", ["signal", pytest.param("timeout", marks=pytest.mark.slow)])
def test_stopping_the_compiled_convert_step_cancels_its_job(tmp_path, stop):
    """Where it can, the step's command runs as the first process of a PID namespace, as in a container."""
    write_scans(tmp_path / "scans")
    played = Player(compiled(write_config(tmp_path)))
    runner = "tests.waiting_runner.WaitingRunner"
    played.steps["convert"] |= {"kind": "dicom", "source": str(tmp_path / "scans"), "runner": runner}
    played.steps["convert"] |= {"destination": str(tmp_path / "out"), "error_file": str(tmp_path / "error")}
    played.steps["convert"]["case_table"] = str(tmp_path / "cases.csv")
    assert "gs://" not in json.dumps(played.steps["convert"])
    played.scratch, container = tmp_path, played.container_of("convert")
    request = json.dumps(played.request_of("convert", played.spec["components"]["comp-convert"]))
    command = [*container["command"], *(request if each == "{{$}}" else each for each in container["args"])]
    contained = ["unshare", "--pid", "--fork", "--kill-child", "--map-root-user"] if without_network() else []
    environment = {"https_proxy": "http://127.0.0.1:9", "RUNNER_NOTES": str(tmp_path), "PYTHONPATH": str(ROOT)}
    environment |= {"PATH": f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"}
    environment |= {"SCANSHARD_TIMEOUT_SECONDS": "40"} if stop == "timeout" else {}
    with psutil.Popen(
        [*contained, *command], env=os.environ | environment, stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            while not (tmp_path / "waiting").exists():
                assert process.poll() is None, process.stderr.read()
                time.sleep(0.05)
            if stop == "signal":
                (process.children()[0] if contained else process).terminate()
            message = process.communicate(timeout=90)[1]
        finally:
            if process.poll() is None:
                process.kill()
    assert (tmp_path / "cancelled").exists()
    assert "Traceback" not in message
    if stop == "signal":
        assert process.returncode in (-signal.SIGTERM, 128 + signal.SIGTERM)
    else:
        assert (process.returncode, "Raise cloud.timeout_hours" in (tmp_path / "error").read_text()) == (1, True)


def test_a_failed_dataflow_job_gives_its_cause_and_its_link(tmp_path):
    write_scans(tmp_path / "scans", 2)
    options = ["--runner=tests.waiting_runner.FailingRunner", "--region=us-east1", "--project=p"]
    with pytest.raises(
        ScanshardError, match=r"failed: Network default is not.*jobs/us-east1/2026-01-01_job\?project=p$"
    ):
        scanshard.convert("dicom", tmp_path / "scans", tmp_path / "out", beam_options=options)


def test_dataflow_refuses_local_paths_and_is_always_capped():
    with pytest.raises(ScanshardError, match="cannot reach /data"):
        runner_options.parse(["--runner=DataflowRunner"], ["/data"], 1)
    for flags, cap in (([], 50), (["--max_num_workers=300"], 300)):
        options = runner_options.parse(["--runner=DataflowRunner", *flags], ["gs://bucket/run/dataset"], 1)
        assert options.view_as(WorkerOptions).max_num_workers == cap
        assert options.get_all_options()["temp_location"] == "gs://bucket/run/.dataflow"


@pytest.fixture
def counters(monkeypatch):
    found, job = {}, jobs.BeamJobs.job

    def noting(self, stage, *arguments):
        found[stage] = counters_of(job(self, stage, *arguments))

    monkeypatch.setattr(jobs.BeamJobs, "job", noting)
    return found


def test_a_named_runner_does_the_work_itself_and_counts_it(tmp_path, counters, monkeypatch):
    monkeypatch.delattr("scanshard.support.processes._Worker")
    write_scans(tmp_path / "scans")
    scan = tmp_path / "scans/p0/scan0-0.dcm"
    scan.write_bytes(scan.read_bytes()[:-50])
    arguments = ["convert", "dicom", f"{tmp_path}/scans", f"{tmp_path}/out", "--runner", "DirectRunner"]
    assert CliRunner().invoke(app, arguments, catch_exceptions=False).exit_code == 0
    assert counters["write"] == {"records_written": 19, "inputs_skipped": 0, "inputs_rejected": 1}


def test_a_large_dataset_is_verified_by_beam(tmp_path, counters):
    write_scans(tmp_path / "scans")
    shards, options = (
        convert("dicom", tmp_path / "scans", tmp_path / "d", shard_mb=0.003).shards,
        ["--runner=DirectRunner"],
    )
    scanshard.verify(tmp_path / "d", beam_options=options, beam_above_gb=1)
    assert not counters
    scanshard.verify(tmp_path / "d", runner="DirectRunner")
    assert counters["verify"] == {"records_verified": 20, "shards_damaged": 0}
    for shard in shards[:2]:
        (tmp_path / "d" / shard.path).write_bytes((tmp_path / "d" / shard.path).read_bytes()[::-1])
    with pytest.raises(ScanshardError) as through_beam:
        scanshard.verify(tmp_path / "d", beam_options=options, changed_only=True)
    with pytest.raises(ScanshardError, match=f"{shards[1].path} fails its checksum") as plainly:
        scanshard.verify(tmp_path / "d")
    assert sorted(str(through_beam.value).splitlines()) == sorted(str(plainly.value).splitlines())
