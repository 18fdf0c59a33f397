"""`submit`, against a loopback server that speaks Vertex AI's API."""

import json
import re
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import parse_qs, urlsplit

import pytest
from google.cloud import aiplatform_v1 as vertex
from typer.testing import CliRunner

import scanshard
from scanshard import ScanshardError
from scanshard.cli.commands import app
from scanshard.support import storage
from tests.cloud_configs import CLOUD, DATAFLOW_IMAGE, IMAGE, KEY, compiled, write_config
from tests.support import write_comments
from tests.tiny_transformers import write_roberta, write_vit
from tests.vertex_player import Player

GPU = {"accelerator": "l4", "gpu_image": IMAGE.replace("scanshard", "scanshard-gpu")}
JAX_IMAGE = IMAGE.replace("scanshard", "scanshard-tpu")
WITH_MANY_WORKERS = {"kind": "rsna", "source": "gs://bucket/rsna", "beam_options": ["--max_num_workers", "500"]}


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
        ({"accelerator": "cpu"}, {"train": {"backend": "jax"}}, "scanshard image, which cannot run jax"),
        (GPU, {"train": {"backend": "jax"}}, "scanshard-gpu image, which cannot run jax"),
        (GPU, {"train": {"model": "hf://timm/resnet18.a1_in1k"}}, "needs keras-hub"),
        ({"tpu_image": JAX_IMAGE}, {"train": {"backend": "tensorflow"}}, "cannot run tensorflow"),
        (GPU | {"disk_gb": 50}, {}, "no less than 100"),
        (GPU | {"region": "europe-west1"}, {}, "l4 is not offered for training in europe-west1"),
        ({"spot": True, "flex_start": True}, {}, "Keep one"),
        ({"encryption_key": KEY.replace("us-central1", "us-east1")}, {}, "not in us-central1"),
        ({"network": "projects/my-project/global/networks/ward"}, {}, "projects/NUMBER"),
        ({"subnetwork": "projects/p/regions/europe-west4/subnetworks/a"}, {}, "subnetwork is not in us-central1"),
        ({"subnetwork": "projects/p/subnetworks/a"}, {}, "regions/REGION/subnetworks"),
        ({"env": {"SCANSHARD_TIMEOUT_SECONDS": "0"}}, {}, "which the pipeline sets itself"),
        ({"image": JAX_IMAGE}, {}, "cannot run the steps"),
        ({"dataflow_image": CLOUD["image"], "dataflow_above_gb": 0}, {}, "lacks Beam's boot program"),
        ({}, {"convert": {"kind": "own:Kind", "source": "gs://bucket/rsna"}}, "lacks the module of own:Kind"),
        ({"max_workers": 7}, {"convert": WITH_MANY_WORKERS}, "would override cloud.max_workers"),
        ({"timeout_hours": 200}, {}, "timeout_hours"),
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


def test_a_wrong_dataflow_image_that_the_source_is_too_small_to_use_is_only_a_warning(service, tmp_path, said):
    scanshard.submit(write_config(tmp_path, service.cloud | {"image": DATAFLOW_IMAGE, "dataflow_image": IMAGE}))
    assert len(service.created) == 1
    assert "A source over 20 GB will fail: cloud.dataflow_image lacks Beam's boot program" in said()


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
            task = {"taskName": "train", "state": state}
            if state == "FAILED":
                server.meanwhile()
                job = {"containerDetail": {"mainJob": "projects/1/locations/us-central1/customJobs/123"}}
                task |= {"error": {"message": "exit 1"}, "executorDetail": job}
            self.answer(200, {"state": f"PIPELINE_STATE_{state}", "jobDetail": {"taskDetails": [task]}})

        def answer(self, status, content):
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(content).encode())

    storage.write_text("gs://bucket/rsna/README", "Not empty.")
    monkeypatch.setattr("scanshard.pipelines.submission.POLL_SECONDS", 0)
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.created, server.status, server.states = [], 200, ["RUNNING", "SUCCEEDED"]
        server.meanwhile = lambda: None
        server.cloud = {"api_endpoint": f"http://127.0.0.1:{server.server_port}", "labels": {"team": "ct"}}
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.long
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
        (200, r"The run failed\.\n  train: exit 1"),
    ],
)
def test_refusals_and_a_failed_run(service, tmp_path, status, message):
    service.status, service.states = status, ["RUNNING", "FAILED"]
    with pytest.raises(ScanshardError, match=message):
        scanshard.submit(write_config(tmp_path, service.cloud), wait=True)


def test_a_failed_run_shows_the_steps_own_message_and_its_logs(service, tmp_path):
    storage.write_text("gs://bucket/run/.pipeline/errors/convert", "An earlier run's message.")
    service.states = ["RUNNING", "FAILED"]

    def failing_job():
        with pytest.raises(SystemExit), scanshard.reporting_errors("gs://bucket/run/.pipeline/errors/train-model"):
            raise ScanshardError("The loss became NaN.")

    service.meanwhile = failing_job
    with pytest.raises(ScanshardError) as raised:
        scanshard.submit(write_config(tmp_path, service.cloud), wait=True)
    _, cause, logs, run = str(raised.value).splitlines()
    assert cause.strip() == "train-model: The loss became NaN."
    assert re.search(r"Logs of train: https://console\S+job_id%3D%22123%22\?project=my-project", logs)
    assert "/pipelines/runs/my-run-" in run


def test_a_dry_run_states_the_most_that_can_be_billed(tmp_path, said):
    cloud = {"dataflow_image": DATAFLOW_IMAGE, "timeout_hours": 2, "max_workers": 10, "encryption_key": KEY}
    convert = {"kind": "rsna", "source": "gs://bucket/rsna", "folds": 2}
    config = write_config(tmp_path, cloud | {"network": "projects/12/global/networks/ward"}, convert=convert)
    job = scanshard.submit(config, dry_run=True)["pipelineJob"]
    assert (job["network"], job["encryptionSpec"]) == ("projects/12/global/networks/ward", {"kmsKeyName": KEY})
    played = Player(job["pipelineSpec"])
    assert f"{2 * len(played.jobs)} hours of v5e-8 (ct5lp-hightpu-8t): 5 jobs" in said()
    assert f"{2 * 3 * len(played.steps)} hours of machines of up to 4 CPUs and 16 GB" in said()
    assert "240 hours of Dataflow workers: up to 10 in each job" in said()
    scanshard.submit(
        write_config(tmp_path, {"dataflow_image": DATAFLOW_IMAGE}, convert=WITH_MANY_WORKERS), dry_run=True
    )
    assert "144,000 hours of Dataflow workers: up to 500 in each job" in said()


@pytest.mark.long
def test_submit_stages_a_transformer_and_the_jobs_need_nothing_else(service, tmp_path, monkeypatch):
    hub = write_roberta(tmp_path / "hub")
    write_comments(tmp_path / "texts/in.csv", 40)
    storage.copy_folder(str(tmp_path / "texts"), "gs://bucket/texts")
    sections = {
        "convert": {"kind": "text", "source": "gs://bucket/texts", "folds": 2, "max_tokens": 12},
        "embed": {"model": "hf://owner/words"},
        "train": {"epochs": 1},
    }
    config = write_config(tmp_path, service.cloud | {"accelerator": "cpu"}, output="gs://bucket/staged", **sections)
    assert "weights/words-DIGEST" in json.dumps(scanshard.submit(config, dry_run=True))
    with monkeypatch.context() as patch:  # afterwards, asking the hub fails the test
        patch.setattr("huggingface_hub.hf_hub_download", lambda _, name: hub / name)
        spec = scanshard.submit(config)["pipelineJob"]["pipelineSpec"]
    played = Player(spec, tmp_path)
    commands = [job["worker_pool_specs"][0]["container_spec"]["args"][0] for job in played.jobs]
    assert commands == ["embed", "train", "train", "predict"]
    assert played.shown["metrics"]["metadata"]["records"] == 40
    assert not storage.holds_anything("gs://bucket/staged/model/fold0/embeddings")
    assert not Player(spec, tmp_path).jobs


def test_a_local_transformer_is_uploaded_by_submit_and_refused_by_compile(service, tmp_path):
    write_vit(tmp_path / "vit")
    config = write_config(tmp_path, service.cloud, train={"model": "vit"})
    with pytest.raises(ScanshardError, match="which the cloud cannot reach"):
        compiled(config)
    (folder,) = set(re.findall(r"gs://bucket/run/.pipeline/weights/vit-\w+", json.dumps(scanshard.submit(config))))
    assert storage.read_bytes(f"{folder}/model.safetensors") == (tmp_path / "vit/model.safetensors").read_bytes()
