import json
import re
import signal
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from unittest import mock
from urllib.parse import parse_qs, urlsplit

import pytest
import yaml
from google.cloud import aiplatform_v1 as vertex
from typer.testing import CliRunner

import scanshard
from scanshard import ScanshardError, storage
from scanshard.beam_jobs import pipeline as beam_pipeline
from scanshard.beam_jobs import runner_options
from scanshard.cli.commands import app
from scanshard.cloud.accelerators import ACCELERATORS
from scanshard.cloud.jobs import worker_pool
from scanshard.config.cloud import CloudOptions
from tests.support import ROOT, without_network
from tests.vertex_player import constants, in_order, play_vertex

IMAGE = "registry.example/scanshard@sha256:" + "0" * 64
CLOUD = {
    "project": "my-project",
    "region": "us-central1",
    "service_account": "runner@my-project.iam.gserviceaccount.com",
    "image": IMAGE,
    "tpu_image": IMAGE.replace("scanshard", "tpu"),
    "accelerator": "v5e-8",
}


def write_config(folder, cloud=None, **sections):
    config = {"name": "My Run", "output": "gs://bucket/run", "convert": {"kind": "rsna", "source": "gs://bucket/rsna"}}
    (folder / "c.yaml").write_text(yaml.safe_dump(config | {"cloud": CLOUD | (cloud or {})} | sections))
    return folder / "c.yaml"


def compiled(config):
    scanshard.compile(config, config.with_name("spec.yaml"))
    return yaml.safe_load(config.with_name("spec.yaml").read_text())


@pytest.mark.parametrize("name", ACCELERATORS)
def test_each_worker_pool_is_a_custom_job_spec(name):
    pool = worker_pool(CloudOptions(**CLOUD | {"accelerator": name, "gpu_image": IMAGE}), ["train", "a", "b"], {})
    (parsed,) = vertex.CustomJobSpec.from_json(json.dumps({"worker_pool_specs": [pool]})).worker_pool_specs
    assert parsed.replica_count == 1
    assert parsed.container_spec.image_uri
    if parsed.machine_spec.tpu_topology:
        assert eval(parsed.machine_spec.tpu_topology.replace("x", "*")) == int(name.split("-")[1])
        assert not parsed.machine_spec.accelerator_count
    assert ("--backend=jax" in parsed.container_spec.args) == bool(re.match(r"v6e|7x|v\w+-\d\d", name))


def test_folds_train_in_parallel_and_nothing_is_cached(tmp_path):
    spec = compiled(
        write_config(
            tmp_path, {"spot": True}, convert={"kind": "rsna", "source": "gs://bucket/rsna", "folds": 3}, exams="off"
        )
    )
    tasks = in_order(spec)
    *folds, prediction = (task for name, task in tasks.items() if name.startswith("custom-training-job"))
    assert [task["dependentTasks"] for task in folds] == [["verify"]] * 3
    (pool,) = constants(prediction)["worker_pool_specs"]
    assert pool["machine_spec"] == {"machine_type": "ct5lp-hightpu-8t", "tpu_topology": "2x4"}
    assert pool["container_spec"]["args"][1] == ",".join(f"gs://bucket/run/model/fold{fold}" for fold in range(3))
    assert constants(prediction)["strategy"] == "SPOT"
    assert not any(task["cachingOptions"].get("enableCache") for task in tasks.values())
    assert "pip install" not in json.dumps(spec)
    shown = spec["components"]["comp-evaluate"]["outputDefinitions"]["artifacts"].values()
    assert {each["artifactType"]["schemaTitle"] for each in shown} == {"system.Metrics", "system.HTML"}


def test_an_existing_model_only_predicts(tmp_path):
    assert list(in_order(compiled(write_config(tmp_path, model="gs://bucket/old")))) == [
        "convert",
        "verify",
        "gather",
        "custom-training-job",
        "predict",
        "evaluate",
    ]


def test_the_compiled_commands_run(gcs, rsna_folder, tmp_path):
    storage.copy_folder(str(rsna_folder), "gs://bucket/rsna")
    train = {"epochs": 1, "augment": False, "balance": True, "window": "-600/1500", "replicas": 3}
    spec = compiled(
        write_config(
            tmp_path,
            {"accelerator": "cpu", "dataflow_image": IMAGE},
            train=train,
            exams={"epochs": 1},
            predict={"split": "validation", "flips": True},
        )
    )
    shown = play_vertex(spec, tmp_path)
    assert shown["metrics"]["metadata"]["rsna_loss"] > 0
    assert storage.exists(shown["report"]["uri"])


@pytest.mark.parametrize(
    ("cloud", "sections", "message"),
    [
        ({"accelerator": "v5-8"}, {}, "Did you mean 'v5e-8'"),
        ({"region": "europe-west4"}, {}, "v5e-8 is not offered in europe-west4"),
        ({"accelerator": "v6e-8"}, {"train": {"backend": "tensorflow"}}, "Set `backend: jax`"),
        ({"accelerator": "v5e-32", "spot": True}, {}, "Spot is not offered"),
        ({"accelerator": "l4"}, {}, "gpu_image is missing"),
        ({"image": "registry.example/scanshard:latest"}, {}, "NAME@sha256:DIGEST"),
        ({"project": "12345678", "region": "us-central1-a"}, {}, "not its name or number.\n.*not a zone"),
        ({"labels": {"Team": "x"}}, {}, "label Team"),
        ({"regoin": "x"}, {}, "Did you mean 'region'"),
        ({}, {"output": "here"}, "which the cloud cannot reach"),
        ({}, {"output": "gs://absent/run"}, "there is no bucket 'absent'"),
        (
            {},
            {"convert": {"kind": "rsna", "source": "gs://bucket/nothing"}},
            "source gs://bucket/nothing does not exist",
        ),
    ],
)
def test_submit_fails_before_creating_anything(service, tmp_path, cloud, sections, message):
    with pytest.raises(ScanshardError, match=message):
        scanshard.submit(write_config(tmp_path, service.cloud | cloud, **sections))
    assert not service.created


@pytest.fixture
def service(gcs, monkeypatch):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            job = vertex.PipelineJob.from_json(self.rfile.read(int(self.headers["Content-Length"])))
            address = urlsplit(self.path)
            job.name = f"{address.path.removeprefix('/v1/')}/{parse_qs(address.query)['pipelineJobId'][0]}"
            server.created.append(job)
            self.answer(
                server.status, {"name": job.name} if server.status == 200 else {"error": {"message": "Not today"}}
            )

        def do_GET(self):
            state = server.states.pop(0)
            task = {"taskName": "train", "state": state} | (
                {"error": {"message": "exit 1"}} if state == "FAILED" else {}
            )
            self.answer(200, {"state": f"PIPELINE_STATE_{state}", "jobDetail": {"taskDetails": [task]}})

        def answer(self, status, content):
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(content).encode())

    storage.write_text("gs://bucket/rsna/README", "")
    monkeypatch.setattr("scanshard.pipelines.submission.POLL_SECONDS", 0)
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.created, server.status, server.states = [], 200, ["RUNNING", "SUCCEEDED"]
        server.cloud = {"api_endpoint": f"http://127.0.0.1:{server.server_port}", "labels": {"team": "ct"}}
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield server
        server.shutdown()


def test_submit_and_wait(service, tmp_path, said):
    config = write_config(tmp_path, service.cloud)
    printed = json.loads(CliRunner().invoke(app, ["submit", str(config), "--dry-run"]).stdout)
    assert not service.created
    scanshard.submit(config, wait=True)
    (job,) = service.created
    assert re.fullmatch(r"projects/my-project/locations/us-central1/pipelineJobs/my-run-[a-z0-9-]+", job.name)
    assert (job.service_account, dict(job.labels), job.runtime_config.gcs_output_directory) == (
        CLOUD["service_account"],
        {"team": "ct"},
        "gs://bucket/run/.pipeline",
    )
    assert (
        vertex.PipelineJob.to_dict(job)["pipeline_spec"] == printed["pipelineJob"]["pipelineSpec"] == compiled(config)
    )
    assert f"/pipelines/runs/{job.name.split('/')[-1]}?project=my-project" in said()
    assert "train: running\ntrain: succeeded" in said()


@pytest.mark.parametrize(
    ("status", "message"),
    [
        (403, r"Not today.*roles/aiplatform\.user"),
        (429, "more quota in us-central1"),
        (200, r"The run failed \(train: exit 1\)"),
    ],
)
def test_refusals_and_a_failed_run(service, tmp_path, status, message):
    service.status, service.states = status, ["RUNNING", "FAILED"]
    with pytest.raises(ScanshardError, match=message):
        scanshard.submit(write_config(tmp_path, service.cloud), wait=True)


def test_the_dataflow_job_builds_and_is_small(tmp_path):
    if not (isolated := without_network()):
        pytest.skip("Beam's Dataflow runner looks for Google, and no network namespace can be made here")
    options = constants(in_order(compiled(write_config(tmp_path, {"dataflow_image": IMAGE})))["convert"])["dataflow"]
    done = subprocess.run(
        [*isolated, sys.executable, "-m", "tests.dataflow_dry_run", options],
        cwd=ROOT,
        capture_output=True,
        text=True,
        timeout=200,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    job = json.loads(done.stdout.splitlines()[-1])
    assert re.fullmatch("my-run-write-[0-9a-f]+", job["name"])
    assert job["has_image"]
    assert job["bytes"] < 10e6


def test_dataflow_refuses_local_paths():
    with pytest.raises(ScanshardError, match="cannot reach /data"):
        runner_options.parse(["--runner=DataflowRunner"], ["/data"])


def test_sigterm_cancels_the_beam_job():
    result = mock.Mock()
    with pytest.raises(KeyboardInterrupt), beam_pipeline._cancelling(result):
        signal.raise_signal(signal.SIGTERM)
    result.cancel.assert_called_once_with()
