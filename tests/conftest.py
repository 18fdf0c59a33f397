import ipaddress
import logging
import os
import socket
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import settings

os.environ["NO_GCE_CHECK"] = "true"
os.environ["JAX_PLATFORMS"] = "cpu"
os.environ.setdefault("SCANSHARD_KEY_FILE", f"{tempfile.mkdtemp(prefix='scanshard-key-')}/key")

from scanshard.commands.synthetic.ct import write_rsna
from scanshard.support import storage
from scanshard.support.host import process_settings
from scanshard.support.messages import log
from scanshard.support.quiet import import_tensorflow
from tests.gcs_front import serving_gcs
from tests.support import convert

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")

# TensorFlow fixes its devices on first use, so every test in a process shares these eight.
tf = import_tensorflow()
tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 8
)
tf.config.list_logical_devices()


@pytest.fixture(autouse=True)
def loopback_only(monkeypatch, request):
    """Fails a test whose Python code looks up any host but this one."""
    if request.node.get_closest_marker("hub"):
        return
    look_up = socket.getaddrinfo

    def guarded(host, *arguments, **keywords):
        if host not in (None, "localhost") and not (host[0].isdigit() and ipaddress.ip_address(host).is_loopback):
            pytest.fail(f"the test tried to reach {host}")
        return look_up(host, *arguments, **keywords)

    monkeypatch.setattr(socket, "getaddrinfo", guarded)


@pytest.fixture(autouse=True)
def settings_of_a_public_call():
    """Many tests call inner functions, which count on them."""
    with process_settings():
        yield


@pytest.fixture
def said(caplog):
    """A function that returns all that Scanshard has logged in this test."""
    log.addHandler(caplog.handler)
    caplog.handler.setLevel(logging.INFO)
    yield lambda: "\n".join(record.getMessage() for record in caplog.records if record.name == "scanshard")
    log.removeHandler(caplog.handler)


@pytest.fixture
def keeping_copies(monkeypatch):
    """Conversions leave the same pixels in two splits, as those of the first two releases did."""
    monkeypatch.setattr("scanshard.shards.layout._whole_cases", lambda rows, is_copy, counts: is_copy & False)


@pytest.fixture(scope="session")
def real():
    folder = os.environ.get("SCANSHARD_TEST_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("needs real data: set SCANSHARD_TEST_DATA (see docs/contributing.md)")
    return Path(folder).resolve()


@pytest.fixture(scope="session")
def rsna_folder(tmp_path_factory):
    """Synthetic: 16 training and 2 test exams of 6 slices. Not to be changed."""
    folder = tmp_path_factory.mktemp("rsna")
    write_rsna(str(folder), exams=16, test_exams=2, slices=6, size=32)
    return folder


@pytest.fixture(scope="session")
def rsna_dataset(rsna_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("rsna-dataset")
    convert("rsna", rsna_folder, folder, validation=0.25, shard_mb=0.03)
    return folder


@pytest.fixture(scope="session")
def rsna_model(rsna_dataset, tmp_path_factory):
    import scanshard

    folder = tmp_path_factory.mktemp("rsna-model")
    scanshard.train(rsna_dataset, folder, epochs=3)
    return folder


@pytest.fixture(scope="session")
def packaged(tmp_path_factory):
    """A synthetic study of CT slices in two classes, and its model's package. Not to be changed."""
    import scanshard
    from tests.studies import trained

    study = trained("classes", folder := tmp_path_factory.mktemp("packaged"))
    scanshard.package(study.model, folder / "package")
    return study, folder / "package"


@pytest.fixture(scope="session")
def gcs_server():
    with serving_gcs() as front:
        yield front


@pytest.fixture
def gcs(gcs_server, monkeypatch):
    """The server behind gs://bucket, for this process and those that it starts."""
    gcs_server.reset()
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", gcs_server.url)
    storage._gcs.cache_clear()
    yield gcs_server
    storage._gcs.cache_clear()


@pytest.fixture
def scoring_as_released(monkeypatch):
    """Earlier releases scored what a model had seen, and answered from 0.5. Their stored results need the same."""

    def all_unseen(members, input, rows, is_labelled):
        return np.ones(len(rows), bool), np.zeros(len(rows), bool), []

    monkeypatch.setattr("scanshard.results.writing.standing_of", all_unseen)
    monkeypatch.setattr("scanshard.tasks.base.Task.thresholds", [])
