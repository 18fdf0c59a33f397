"""The real Dockerfile, under podman, with a loopback registry and a base made from Debian's packages."""

import json
import os
import shutil
import subprocess
import time
from contextlib import contextmanager

import pytest

import scanshard
from scanshard.commands.synthetic.ct import write_rsna
from scanshard.support import storage
from tests.serving import b64, serving
from tests.support import ROOT, cli, free_port, probabilities, read_csv

pytestmark = pytest.mark.containers

BASE = "localhost/scanshard-test-base"
CERTIFICATES = "/etc/ssl/certs/ca-certificates.crt"
SETTINGS = """
[engine]
runtime = "runc"
[containers]
netns = "host"
default_ulimits = ["nofile=4096:4096", "nproc=4096:4096"]
"""


def podman(*arguments, check=True):
    done = subprocess.run(["podman", *map(str, arguments)], capture_output=True, text=True)
    assert not check or done.returncode == 0, done.stderr[-3000:]
    return done


@contextmanager
def running(*command):
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            yield
        finally:
            process.terminate()


@pytest.fixture(scope="module")
def registry(tmp_path_factory):
    if missing := [name for name in ("podman", "runc", "mmdebstrap", "docker-registry") if not shutil.which(name)]:
        pytest.skip(f"needs Debian's {', '.join(missing)}")
    folder, address = tmp_path_factory.mktemp("containers"), f"127.0.0.1:{free_port()}"
    (folder / "containers.conf").write_text(SETTINGS)
    (folder / "registries.conf").write_text(f'[[registry]]\nlocation = "{address}"\ninsecure = true\n')
    settings = {
        "version": 0.1,
        "storage": {"filesystem": {"rootdirectory": str(folder / "blobs")}},
        "http": {"addr": address},
    }
    (folder / "registry.yml").write_text(json.dumps(settings))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CONTAINERS_CONF", str(folder / "containers.conf"))
        patch.setenv("CONTAINERS_REGISTRIES_CONF", str(folder / "registries.conf"))
        patch.setenv("DOCKER_HOST", f"unix://{folder}/s")
        if podman("run", "--rm", "--rootfs", "/:O", "true", check=False).returncode:
            pytest.skip("a probe container does not start on this machine")
        if podman("image", "exists", BASE, check=False).returncode:
            command = [
                "mmdebstrap",
                "--quiet",
                "--variant=apt",
                "--include=python3,python3-venv,ca-certificates",
                "bookworm",
            ]
            subprocess.run([*command, folder / "base.tar"], check=True)
            podman("import", "--change=ENV PATH=/usr/sbin:/usr/bin:/sbin:/bin", folder / "base.tar", BASE)
        with (
            running("docker-registry", "serve", folder / "registry.yml"),
            running("podman", "system", "service", "--time=0", os.environ["DOCKER_HOST"]),
        ):
            while not (folder / "s").exists():
                time.sleep(0.1)
            yield address


def make_image(target, registry=""):
    flags = f"--pull-never --network=host --volume={CERTIFICATES}:{CERTIFICATES}:ro"
    variables = os.environ | {"ENGINE": "podman", "BASE": BASE, "BUILD_FLAGS": flags}
    done = subprocess.run(
        ["make", "-s", "image", f"TARGETS={target}", f"REGISTRY={registry}"],
        cwd=ROOT,
        env=variables,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


@pytest.fixture(scope="module")
def image(registry):
    option, reference, *_ = make_image("default", registry).split()
    assert option == "image:"
    podman("untag", f"{registry}/scanshard:latest", f"{registry}/scanshard:latest")
    podman("pull", reference)
    return reference


def test_the_demo_pipeline_runs_in_containers(image, tmp_path):
    assert podman("run", "--rm", image, "id", "-u").stdout.strip() == "1000"
    write_rsna(str(tmp_path / "rsna"))
    (tmp_path / "c.yaml").write_text(
        f"output: run\nconvert: {{kind: rsna, source: rsna}}\ntrain: {{epochs: 15}}\npredict: "
        f"{{split: validation}}\ncloud: {{image: '{image}'}}"
    )
    cli("run", tmp_path / "c.yaml", "--containers")
    assert json.loads((tmp_path / "run/predictions/metrics.json").read_text())["auc"] > 0.9

    incoming = shutil.copytree(tmp_path / "rsna/test", tmp_path / "incoming/test").parent
    (tmp_path / "n.yaml").write_text("output: nights\nmodel: run/model\nconvert: {kind: dicom, source: incoming}")
    for _ in range(2):
        cli("run", tmp_path / "n.yaml", "--containers", "--image", image)
    assert len(read_csv(tmp_path / "nights/predictions/predictions.csv")) == len(list(incoming.rglob("*.dcm")))


def test_the_image_reads_openslides_formats(image):
    assert podman("run", "--rm", "--network=none", image, "python", "-c", "import openslide").returncode == 0


def test_a_failing_step_fails_the_run(image, tmp_path):
    (tmp_path / "c.yaml").write_text("convert: {kind: dicom, source: absent}")
    done = cli("run", tmp_path / "c.yaml", "--containers", "--image", image, check=False)
    assert "The convert step" in done.stderr
    assert "absent does not exist" in done.stderr


@pytest.mark.slow
@pytest.mark.parametrize(("target", "backend"), [("tpu", "jax"), ("tpu-tensorflow", "tensorflow")])
def test_the_tpu_images_import_their_stacks(registry, target, backend):
    make_image(target)
    names = (
        "training.fitting",
        "commands.predict",
        "results.competitions",
        "training.pooling",
        "cli",
    )
    modules = ", ".join(["libtpu", "openslide", *(f"scanshard.{name}" for name in names)])
    script = f"import keras, {modules}, scanshard.training.backends.{backend}; print(keras.backend.backend())"
    done = podman(
        "run",
        "--rm",
        "--network=none",
        "--env=TPU_SKIP_MDS_QUERY=1",  # or libtpu asks the cloud's metadata server, for minutes
        f"--env=KERAS_BACKEND={backend}",
        f"localhost/scanshard-{target}",
        "python",
        "-c",
        script,
    )
    assert done.stdout.split()[-1] == backend


@pytest.mark.slow
def test_the_serving_image_keeps_vertexs_contract(registry, packaged, gcs, tmp_path):
    option, image, *_ = make_image("serving", registry).split()
    assert option == "serving_image:"
    (study, package), port = packaged, free_port()
    scanshard.predict(package, scan := next(study.source.rglob("*.dcm")), tmp_path / "out")
    (expected,) = probabilities(tmp_path / "out").values()
    route, body = "/v1/endpoints/1/deployedModels/2", json.dumps({"instances": [b64(scan)], "parameters": {}})
    variables = f"AIP_HTTP_PORT={port}", f"AIP_HEALTH_ROUTE={route}", f"AIP_PREDICT_ROUTE={route}:predict"
    run = ["podman", "run", "--rm", "--read-only", *(f"--env={each}" for each in variables)]

    # Its own command listens on every address, so it gets a network that has only loopback.
    shutil.copytree(package, tmp_path / "package")
    own = [f"--name={(name := f'scanshard-{port}')}", "--network=none", f"--volume={tmp_path}/package:/model:ro"]
    client = "import sys, urllib.request as web; sent = sys.stdin.buffer.read() or None; "
    client += "print(web.urlopen(sys.argv[1], sent, 10).read().decode())"
    with subprocess.Popen(
        [*run, *own, "--env=AIP_STORAGE_URI=/model", image], stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            assert any(f"http://0.0.0.0:{port}" in line for line in process.stderr)
            inside = ["podman", "exec", "--interactive", name, "python", "-c", client]
            health, answer = (
                json.loads(
                    subprocess.check_output([*inside, f"http://127.0.0.2:{port}{route}{end}"], input=sent, text=True)
                )
                for end, sent in (("", ""), (":predict", body))
            )
            assert podman("exec", name, "id", "-u").stdout.strip() == "1000"
        finally:
            podman("stop", name, check=False)
    assert (process.returncode, health["model"]) == (0, answer["predictions"][0]["model"])
    assert answer["predictions"][0]["probability"] == pytest.approx(expected, abs=1e-5)

    storage.copy_folder(str(package), "gs://bucket/package")
    bucket = [
        "--env=AIP_STORAGE_URI=gs://bucket/package",
        f"--env=STORAGE_EMULATOR_HOST={gcs.url}",
        "--env=NO_GCE_CHECK=true",
    ]
    with serving(command=[*run, *bucket, "--env=SCANSHARD_KEY_FILE=/tmp/key", image, "scanshard"]) as server:
        assert server.predict(b64(scan), route=f"{route}:predict")[0]["probability"] == pytest.approx(
            expected, abs=1e-5
        )
