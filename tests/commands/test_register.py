"""The Registry is a loopback server that parses each request as the SDK's own message."""

import json
import re
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import urlsplit

import pytest
from google.cloud import aiplatform_v1 as vertex

import scanshard
from scanshard import ScanshardError
from scanshard.commands.register import register_package
from scanshard.support import storage
from scanshard.support.config.cloud import CloudOptions, RegisterOptions
from scanshard.support.config.options import PredictOptions
from tests.cloud_configs import CLOUD, IMAGE, KEY, compiled, write_config
from tests.serving import b64, serving
from tests.support import convert, index, write_csv

PARENT = "projects/my-project/locations/us-central1"
SERVING = IMAGE.replace("scanshard", "scanshard-serving")


@pytest.fixture
def registry(gcs):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            assert urlsplit(self.path).path == f"/v1/{PARENT}/models:upload"
            server.uploads.append(
                vertex.UploadModelRequest.from_json(self.rfile.read(int(self.headers["Content-Length"])))
            )
            self.answer(200, {"name": f"{PARENT}/operations/1"})

        def do_GET(self):
            name, version = f"{PARENT}/models/contrast", str(len(server.uploads))
            if "/operations/" in self.path:
                kind = "type.googleapis.com/google.cloud.aiplatform.v1.UploadModelResponse"
                self.answer(200, {"done": True, "response": {"@type": kind, "model": name, "modelVersionId": version}})
            elif server.uploads and urlsplit(self.path).path == f"/v1/{name}":
                self.answer(
                    200,
                    json.loads(vertex.Model.to_json(server.uploads[-1].model)) | {"name": name, "versionId": version},
                )
            else:
                self.answer(404, {"error": {"message": "No such model"}})

        def answer(self, status, content):
            server.requests += 1
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(content).encode())

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.uploads, server.requests = [], 0
        server.cloud = {"api_endpoint": f"http://127.0.0.1:{server.server_port}", "serving_image": SERVING}
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield server
        server.shutdown()


def offered(registry, package, dataset, out, least, asked=None):
    scanshard.predict(package, dataset, out, **asked or {})
    cloud = CloudOptions(**CLOUD | registry.cloud, labels={"team": "ct"}, encryption_key=KEY)
    options = RegisterOptions(name="contrast", min=least, root="gs://bucket/scans")
    return register_package(
        package, out, dataset, "gs://bucket/registry", options, cloud, PredictOptions(**asked or {})
    )


def test_only_a_model_that_reaches_min_is_uploaded_and_only_once(registry, packaged, tmp_path):
    (study, package), out = packaged, tmp_path / "out"
    for least in ({"auc": 1.01}, {"auc": 0, "log_loss": 0.01}):
        version, reason = offered(registry, package, study.dataset, out, least)
        assert not version
        assert re.search(r"its (auc|log_loss) of [\d.]+ is worse than `min` [01].01", reason)
    assert (registry.requests, [file.path for file in storage.list_files("gs://bucket/registry")]) == (
        0,
        ["decision.json"],
    )
    with pytest.raises(ScanshardError, match=r"no score 'auroc'\. Did you mean 'auc'"):
        offered(registry, package, study.dataset, out, {"auroc": 0})

    for _ in range(2):
        version, _ = offered(registry, package, study.dataset, out, {"log_loss": 5}, {"threshold": 0.001})
        assert version == f"{PARENT}/models/contrast@1"
    (upload,) = registry.uploads
    model, container = upload.model, upload.model.container_spec
    assert (upload.model_id, upload.parent_model, list(model.version_aliases)) == ("contrast", "", ["default"])
    assert (container.image_uri, dict(model.labels), model.encryption_spec.kms_key_name) == (
        SERVING,
        {"team": "ct"},
        KEY,
    )
    # The container's own command runs on the uploaded files, as Vertex AI would start it, but on loopback.
    storage.write_bytes("gs://bucket/scans/a.dcm", (scan := next(study.source.rglob("*.dcm"))).read_bytes())
    assert [*container.command, container.args[0]] == ["scanshard", "serve", "--host=0.0.0.0"]
    with serving(model.artifact_uri, *container.args[1:], "--port=0") as server:
        assert server.send(container.health_route)[0] == 200
        sent, named = server.predict(b64(scan), {"path": "gs://bucket/scans/a.dcm"}, route=container.predict_route)
    assert (sent["probability"], sent["label"]) == (named["probability"], 1)

    # Another threshold is another version, and the current one is scored at the threshold that it is served with.
    assert offered(registry, package, study.dataset, out, {"accuracy": 0}, {"threshold": 0.002}).version.endswith("@2")
    assert scanshard.read_metrics("gs://bucket/registry/comparison/current")["threshold"] == 0.001


def test_a_new_version_must_be_no_worse_on_the_cases_that_neither_has_seen(registry, packaged, tmp_path):
    study, weak = packaged
    rows = index(study.dataset)
    swapped = list(dict.fromkeys(row["group"] for row in rows if row["split"] == "train"))[:4]
    splits = [(row["id"], row["label"], "validation" if row["group"] in swapped else row["split"]) for row in rows]
    table = write_csv(tmp_path / "cases.csv", [("image", "label", "split"), *splits])
    convert("dicom", study.source, dataset := tmp_path / "dataset", cases=table)
    scanshard.train(dataset, tmp_path / "model", epochs=30)
    scanshard.package(tmp_path / "model", strong := tmp_path / "package")

    offered(registry, weak, study.dataset, tmp_path / "a", {"log_loss": 5})
    assert offered(registry, strong, dataset, tmp_path / "b", {"log_loss": 5}).version.endswith("@2")
    assert (registry.uploads[1].parent_model, registry.uploads[1].model_id) == (f"{PARENT}/models/contrast", "")
    assert scanshard.read_metrics(tmp_path / "b")["records"] == 24
    new, current = (scanshard.read_metrics(f"gs://bucket/registry/comparison/{own}") for own in ("new", "current"))
    assert (new["records"], current["records"]) == (16, 16)  # without the four patients that the first was trained on
    assert current["log_loss"] == pytest.approx(scanshard.read_metrics(tmp_path / "a")["log_loss"], abs=1e-5)

    version, reason = offered(registry, weak, study.dataset, tmp_path / "a", {"log_loss": 5})
    assert (version, len(registry.uploads)) == ("", 2)
    assert re.search("is worse than the current version's .*, on the 8 cases", reason)
    with pytest.raises(ScanshardError, match="is not of the model in"):
        register_package(
            weak,
            tmp_path / "b",
            dataset,
            "gs://bucket/r",
            RegisterOptions(name="a"),
            CloudOptions(**CLOUD | registry.cloud),
            PredictOptions(),
        )


def test_a_config_is_checked_and_compiled(tmp_path):
    section = {"name": "contrast", "min": {"auc": 0.9}}
    spec = compiled(write_config(tmp_path, {"serving_image": SERVING}, register=section, predict={"flips": True}))
    task = spec["root"]["dag"]["tasks"]["register"]
    assert "package" in task["dependentTasks"]
    given = {name: own.get("runtimeValue", {}).get("constant") for name, own in task["inputs"]["parameters"].items()}
    assert (given["min"], given["image"], given["predict_options"]) == ({"auc": 0.9}, SERVING, {"flips": True})
    for message, cloud, sections in [
        ("needs cloud.serving_image", {"serving_image": None}, {}),
        ("a tag can change", {"serving_image": "scanshard-serving:latest"}, {}),
        ("takes no name 'My Model'", {}, {"register": {"name": "My Model"}}),
        ("'name' is missing", {}, {"register": {"min": {"auc": 0.9}}}),
        ("min cannot be", {}, {"register": {"name": "a", "min": {"auc": "high"}}}),
        ("trains none", {}, {"model": "gs://bucket/model"}),
        ("Vertex AI cannot reach", {}, {"output": "run"}),
    ]:
        with pytest.raises(ScanshardError, match=message):
            compiled(write_config(tmp_path, {"serving_image": SERVING} | cloud, **{"register": section} | sections))


@pytest.mark.slow
def test_a_run_packages_and_registers(registry, packaged, tmp_path):
    for least, uploads in ((1.01, 0), (0.5, 1), (0.5, 1)):
        section = {"name": "contrast", "min": {"auc": least}, "folder": "gs://bucket/versions"}
        data = {"dataset": str(packaged[0].dataset), "output": "run", "train": {"epochs": 20}}
        scanshard.run(write_config(tmp_path, registry.cloud, **data, register=section))
        assert len(registry.uploads) == uploads
    assert "is the current version already" in (tmp_path / "run/registry/decision.json").read_text()
    card = storage.read_bytes(f"{registry.uploads[0].model.artifact_uri}/card.html").decode()
    assert "Scores on data that it has not seen" in card
