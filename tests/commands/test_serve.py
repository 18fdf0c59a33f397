import asyncio
import base64
import io
import json
import os
import random
import shutil
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

import scanshard
from scanshard.commands.serving.answering import Answerer
from scanshard.commands.serving.batching import Batcher
from scanshard.commands.serving.uploads import Instance
from scanshard.support.config.options import ServeOptions
from scanshard.support.storage import memory
from tests.serving import b64, serving, zipped
from tests.studies import trained
from tests.support import cli, free_port, read_csv


@pytest.fixture(scope="module")
def expected(packaged, tmp_path_factory):
    study, package = packaged
    scanshard.predict(package, study.source, out := tmp_path_factory.mktemp("expected"), split="all")
    return {study.source / row["id"]: row for row in read_csv(out / "predictions.csv")}


@pytest.fixture(scope="module")
def root(packaged, tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    shutil.copytree(packaged[0].source, folder / "allowed")
    shutil.copytree(packaged[0].source, folder / "allowed-not")
    (folder / "allowed/links").mkdir()
    (folder / "allowed/links/out.dcm").symlink_to(next((folder / "allowed-not").rglob("*.dcm")))
    return folder / "allowed"


@pytest.fixture(scope="module")
def server(packaged, root):
    with serving(packaged[1], "--port=0", f"--root={root}", "--max-mb=1") as running:
        yield running


def is_like(answer, row):
    assert answer["probability"] == pytest.approx(float(row["probability"]), abs=1e-5)
    return (str(answer["label"]), answer["model"], answer["split"]) == (row["label"], row["model"], row["split"])


def test_each_way_of_sending_gives_the_row_that_predict_writes(server, expected, packaged, root):
    assert server.host == "127.0.0.1"
    path, row = next(iter(expected.items()))
    assert server.send("/health") == (200, {"model": row["model"]})
    plain = b64(path)["b64"]
    spellings = (
        plain,
        base64.encodebytes(path.read_bytes()).decode(),
        plain.replace("+", "-").replace("/", "_").rstrip("="),
    )
    answers = server.predict(*({"b64": own} for own in spellings), {"path": row["id"]}, {"path": f"{root}/{row['id']}"})
    answers.append(server.send("/upload?name=mine.dcm", path.read_bytes())[1])
    assert all(is_like(answer, row) and answer.keys() == row.keys() for answer in answers)
    assert [answers[0]["id"], answers[-1]["id"]] == ["scan.dcm", "mine.dcm"]

    files = {own["id"]: path.read_bytes() for path, own in expected.items()}
    status, answer = server.send("/upload", zipped(files | {"../notes.txt": b"notes"}))
    assert status == 200
    assert all(is_like(own, expected[packaged[0].source / own["id"]]) for own in answer["rows"])
    assert (len(answer["rows"]), [own["path"] for own in answer["skipped"]]) == (len(files), ["notes.txt"])


def test_many_clients_with_bad_instances_each_get_their_own_answers(server, expected):
    whole, photo = min(expected).read_bytes(), io.BytesIO()
    Image.new("RGB", (24, 24)).save(photo, "PNG")
    bad = [
        b64(whole[:-200]),
        b64(b"noise"),
        b64(photo.getvalue()),
        b64(b""),
        {"b64": "é"},
        {"b64": 1},
        {},
        7,
        {"text": "a"},
    ]
    bad += [b64(zipped({"a.dcm": whole, "b.dcm": whole[:-200]})), b64(zipped({"a": whole})[:-9]), {"bytes": "a"}]
    bad += [b64(zipped({"IM1": whole, "IM20": b""}))]

    def client(seed):
        draw = random.Random(seed)
        sent = [draw.choice(bad) if draw.random() < 0.3 else draw.choice(list(expected)) for _ in range(8)]
        instances = [
            b64(own, name=f"{seed}-{at}.dcm") if isinstance(own, os.PathLike) else own for at, own in enumerate(sent)
        ]
        for at, (own, answer) in enumerate(zip(sent, server.predict(*instances), strict=True)):
            if isinstance(own, os.PathLike):
                assert answer["id"] == f"{seed}-{at}.dcm"
                assert is_like(answer, expected[own])
            else:
                assert list(answer) == ["error"]
                assert "Unexpected" not in answer["error"]
                assert memory.ROOT not in answer["error"]

    with ThreadPoolExecutor(16) as pool:
        list(pool.map(client, range(16)))


def test_no_path_outside_the_root_is_read(server, packaged, root):
    name = next(root.rglob("*.dcm")).name
    outside = next((root.parent / "allowed-not").rglob("*.dcm"))
    paths = [outside, outside.parent, f"../{outside.relative_to(root.parent)}", "links/out.dcm", "links", "", "/absent"]
    paths += ["gs://bucket/a.dcm", f"file://{root}/{name}", "a\0b", "/dev/null/a"]
    errors = {answer["error"] for answer in server.predict(*({"path": str(own)} for own in paths))}
    assert errors == {f"That path does not lie in {root}, which is all that this server reads."}
    (answer,) = Answerer(str(packaged[1]), ServeOptions()).answers([Instance("path", str(outside))])
    assert "reads no paths" in answer["error"]
    assert not memory._folders


def test_what_passes_a_limit_is_refused_at_once(server):
    connection = server.connect()
    connection.putrequest("POST", "/upload")
    connection.putheader("Content-Length", str(10**12))
    connection.endheaders()
    assert connection.getresponse().status == 413
    assert server.send("/upload", iter([b"x" * 500_001] * 2))[0] == 413
    assert server.send("/predict", json.dumps({"instances": [0] * 1001}))[0] == 413
    assert "holds over 10,000 files or 4 MB" in server.send("/upload", zipped({"a": bytes(5_000_000)}))[1]["error"]
    for body in (
        b"{",
        b"[]",
        b'{"instances": 1}',
        b"\xff",
        b"[" * 100_000,
        b'{"instances": [], "parameters": {"threshold": 0.1}}',
    ):
        assert server.send("/predict", body)[0] == 400
    assert server.send("/upload", b"x", {"Content-Type": "multipart/form-data; boundary=x"})[0] == 415
    assert [server.send("/upload", b"x")[0], server.send("/other")[0]] == [422, 404]


def test_vertexs_variables_a_full_queue_and_sigterm(packaged, expected, tmp_path, monkeypatch):
    path, row = next(iter(expected.items()))
    port, body = free_port(), json.dumps({"instances": [b64(path, name="Jane Doe.dcm")]}).encode()
    variables = {"AIP_HTTP_PORT": str(port), "AIP_HEALTH_ROUTE": "/v1/m", "AIP_PREDICT_ROUTE": "/v1/m:predict"}
    variables |= {"AIP_STORAGE_URI": str(packaged[1]), "TMPDIR": str(tmp_path), "HOME": str(tmp_path)}
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY", raising=False)
    with serving("--queue=2", env=os.environ | variables) as server:
        assert (server.host, server.port) == ("127.0.0.1", port)
        assert "error" in server.predict(b64(b"x", name="Jane Doe.dcm"), route="/v1/m:predict")[0]
        waiting = [server.connect() for _ in range(2)]
        for connection in waiting:
            connection.request("POST", "/v1/m:predict", body[:100], {"Content-Length": str(len(body))})
        while server.send("/v1/m:predict", b"{")[0] != 503:
            time.sleep(0.01)
        assert server.send("/v1/m")[0] == 200
        server.process.send_signal(signal.SIGTERM)
        time.sleep(0.3)
        for connection in waiting:
            connection.send(body[100:])
            assert is_like(json.load(connection.getresponse())["predictions"][0], row)
        assert (server.process.wait(60), server.process.stderr.read()) == (0, "")
    assert not list(tmp_path.iterdir())  # no scan, and none of the files that onnxruntime's telemetry keeps


def test_a_port_that_is_taken_is_named(server, packaged):
    assert "Address already in use" in cli("serve", packaged[1], "--port", server.port, check=False).stderr


def test_calls_that_arrive_together_share_a_batch():
    batches = []

    async def doubled(items):
        batches.append(len(items))
        await asyncio.sleep(0.01)
        return [2 * item for item in items]

    async def calls():
        return await asyncio.gather(*map(Batcher(doubled, 16), range(40)))

    assert (asyncio.run(calls()), batches) == (list(range(0, 80, 2)), [16, 16, 8])


def test_instances_in_a_batch_are_read_once_and_as_they_are_alone(packaged, expected, monkeypatch):
    answerer = Answerer(str(packaged[0].model), ServeOptions())  # which is Keras's
    instances = [Instance("bytes", path.read_bytes()) for path in [*expected][:5] * 2]
    alone = list(map(answerer._alone, instances))
    monkeypatch.setattr(answerer, "_alone", None)
    assert answerer.answers(instances) == [pytest.approx(own, abs=1e-6) for own in alone]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["photos", "findings", "numbers", "folds", "text", "text transformer", "masks"])
def test_single_files_of_every_task(tmp_path, name):
    study = trained(name, tmp_path)
    scanshard.package(study.model, tmp_path / "package")
    scanshard.predict(tmp_path / "package", study.source, tmp_path / "out", split="all")
    rows = read_csv(tmp_path / "out/predictions.csv")[:6]
    if "text" in name:
        texts = {row["id"]: row["comment_text"] for row in read_csv(study.source / "train.csv")}
        instances = [Instance("text", texts[row["id"]]) for row in rows]
    else:
        instances = [Instance("bytes", (study.source / row["id"]).read_bytes()) for row in rows]
    answerer = Answerer(str(tmp_path / "package"), ServeOptions())
    alone = list(map(answerer._alone, instances))
    if "text" in name:
        odd = [
            Instance("text", text) for text in ("Report\n1,no embolus\n2,small effusion", '=1+"2"', "-", "a;b\r\nc;d")
        ]
        assert all("probability" in answer for answer in answerer.answers(odd))
        (table,) = answerer.answers([Instance("bytes", (study.source / "train.csv").read_bytes(), "reports.csv")])
        assert len(table["rows"]) == len(texts)
    answerer._alone = None
    for row, *answers in zip(rows, alone, answerer.answers(instances), strict=True):
        assert answers[0].keys() == answers[1].keys()
        for answer in answers:
            for column in row.keys() - {"id", "truth", "split", "model", "study", "mask"}:
                assert answer[column] == pytest.approx(float(row[column]), rel=1e-4)
            if "mask" in row:
                assert (
                    base64.b64decode(answer["files"][answer["mask"]]) == (tmp_path / "out" / row["mask"]).read_bytes()
                )
                assert answer["mask"] == "masks/scan.png"


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["volume", "volume classes", "pooled slides", "slide masks", "hubmap", "series", "exams"]
)
def test_volumes_slides_and_series(tmp_path, name):
    study = trained(name, tmp_path)
    scanshard.package(study.model, tmp_path / "package")
    files = sorted(own for own in study.source.rglob("*") if own.suffix in (".gz", ".tif", ".tiff", ".dcm"))
    files = [own for own in files if own.parent == files[0].parent] if files[0].suffix == ".dcm" else files[:1]
    (source := tmp_path / "one").mkdir()
    for file in files:
        shutil.copy(file, source)
    scanshard.predict(tmp_path / "package", study.source if name == "exams" else source, out := tmp_path / "out")
    content = zipped({own.name: own.read_bytes() for own in files}) if files[1:] else files[0].read_bytes()
    answerer = Answerer(str(tmp_path / "package"), ServeOptions(root=str(tmp_path)))
    nameless, *answers = answerer.answers([Instance("bytes", content)]) + answerer.answers([Instance("path", "one")])
    answers += answerer.answers([Instance("bytes", content, files[0].name)])
    for answer in answers:
        assert answer.keys() == nameless.keys() != {"error"}
        rows = {row["id"]: row for row in read_csv(out / "predictions.csv")}
        for row in (row for row in answer.get("rows", [answer]) if "probability" in row):
            assert row["probability"] == pytest.approx(float(rows[row["id"]]["probability"]), abs=1e-4)
        for path, drawn in answer.get("files", {}).items():
            assert base64.b64decode(drawn) == (out / path).read_bytes()
        if name in ("pooled slides", "series"):
            assert answer["probability"] == pytest.approx(
                float(read_csv(out / "units.csv")[0]["probability"]), abs=1e-5
            )
        if name == "exams":
            labels = {row["id"]: float(row["label"]) for row in read_csv(out / "submission.csv")}
            assert np.allclose(
                *zip(*((row["label"], labels[row["id"]]) for row in answer["submission"]), strict=True), atol=1e-4
            )
