import json
import time
from contextlib import nullcontext

import numpy as np
import pytest
from google.auth.exceptions import DefaultCredentialsError

import scanshard
from scanshard import ScanshardError
from scanshard.commands.synthetic.slides import write_hubmap
from scanshard.support import storage
from scanshard.support.errors import StorageError
from scanshard.support.storage import gcs as gcs_module
from scanshard.support.storage import lease
from tests.support import convert, probabilities, shard_bytes, write_scans


def remote_shards(folder):
    return {
        file.path: storage.read_bytes(f"{folder}/{file.path}")
        for file in storage.list_files(folder)
        if file.path.endswith(".gz")
    }


@pytest.mark.long
def test_the_whole_job_from_bucket_to_bucket(gcs, rsna_folder, rsna_dataset, rsna_model, tmp_path):
    storage.copy_folder(str(rsna_folder), "gs://bucket/job/rsna")
    scanshard.convert("rsna", "gs://bucket/job/rsna", "gs://bucket/job/dataset", validation=0.25, shard_mb=0.03)
    assert remote_shards("gs://bucket/job/dataset") == shard_bytes(rsna_dataset)
    scanshard.verify("gs://bucket/job/dataset")
    scanshard.train("gs://bucket/job/dataset", "gs://bucket/job/model", epochs=3)
    assert (
        len([file for file in storage.list_files("gs://bucket/job/model/checkpoints") if file.path.endswith(".npz")])
        == 2
    )
    scanshard.predict("gs://bucket/job/model", "gs://bucket/job/dataset", "gs://bucket/job/predictions")
    storage.copy_folder("gs://bucket/job/predictions", str(tmp_path / "remote"))
    scanshard.predict(rsna_model, rsna_dataset, tmp_path / "local")
    assert probabilities(tmp_path / "remote") == pytest.approx(probabilities(tmp_path / "local"), abs=1e-5)


@pytest.mark.parametrize("kind", ["dicom", "hubmap"])
def test_failing_requests_and_paged_listings_change_no_byte(gcs, tmp_path, kind):
    options = {"shard_mb": 0.01}
    if kind == "dicom":
        write_scans(tmp_path / "in", 20, 2)
    else:
        write_hubmap(str(tmp_path / "in"), slides=2, height=300, width=400)
        options = {"shard_mb": 0.2, "tile": 64}
    storage.copy_folder(str(tmp_path / "in"), f"gs://bucket/{kind}/in")
    expected = convert(kind, tmp_path / "in", tmp_path / "out", **options)
    gcs.failing, gcs.page_size = 0.1, 7
    written = convert(kind, f"gs://bucket/{kind}/in", f"gs://bucket/{kind}/out", **options)
    assert all(gcs.seen[each] for each in (429, 503, "cut", "page"))
    assert written.inputs == expected.inputs
    assert remote_shards(f"gs://bucket/{kind}/out") == shard_bytes(tmp_path / "out")


def test_a_lasting_fault_fails_the_job_and_rejects_nothing(gcs, tmp_path, monkeypatch):
    write_scans(tmp_path / "in", 3, 1)
    storage.copy_folder(str(tmp_path / "in"), "gs://bucket/outage/in")
    monkeypatch.setattr(gcs_module, "_RETRY", gcs_module._RETRY.with_timeout(0.5))
    gcs.refuse = lambda path: 503 if "scan1-0" in path else None
    with pytest.raises(StorageError, match=r"Cannot read gs://bucket/outage/in/p1/scan1-0\.dcm"):
        convert("dicom", "gs://bucket/outage/in", "gs://bucket/outage/out")
    gcs.reset()
    assert convert("dicom", "gs://bucket/outage/in", "gs://bucket/outage/out").inputs.written == 3


def test_a_large_upload_resumes_and_a_second_attempt_cannot_replace_it(gcs, monkeypatch):
    monkeypatch.setattr(gcs_module, "_UPLOAD_CHUNK_BYTES", 2**20)
    content, gcs.failing = np.random.default_rng(0).bytes(9 * 2**20), 0.2
    for attempt in (content, b"other"):
        with storage.Draft("gs://bucket") as draft:
            draft.write(attempt)
            draft.publish("gs://bucket/large", replace=False)
    assert gcs.seen["precondition"] == 1
    assert storage.read_bytes("gs://bucket/large") == content
    assert storage.read_bytes("gs://bucket/large", 5_000_000, 9) == content[5_000_000:][:9]


def test_a_lease_keeps_a_second_job_out_until_it_expires(gcs):
    with (
        storage.exclusive("gs://bucket/lock", "x"),
        pytest.raises(ScanshardError, match="Another job"),
        storage.exclusive("gs://bucket/lock", "x"),
    ):
        pass
    storage.write_text(
        "gs://bucket/lock", json.dumps({"token": "t", "machine": "elsewhere", "expires": time.time() - 1})
    )
    with storage.exclusive("gs://bucket/lock", "x"):
        assert json.loads(storage.read_bytes("gs://bucket/lock"))["token"] != "t"
    assert not storage.exists("gs://bucket/lock")


@pytest.mark.parametrize("is_renewed", [False, True])
def test_a_restarted_job_waits_out_the_lease_of_a_killed_one(gcs, monkeypatch, is_renewed):
    held = json.dumps({"token": "t", "machine": "elsewhere", "expires": time.time() + 1000})
    storage.write_text("gs://bucket/lock", held)
    monkeypatch.setattr(lease, "LEASE_SECONDS", 0.5)
    monkeypatch.setattr(lease, "POLL_SECONDS", 0.01)
    if is_renewed:
        monkeypatch.setattr(lease.log, "info", lambda *_: storage.write_text("gs://bucket/lock", held))
    refusal = pytest.raises(ScanshardError, match="Another job") if is_renewed else nullcontext()
    with refusal, storage.exclusive("gs://bucket/lock", "x"):
        assert json.loads(storage.read_bytes("gs://bucket/lock"))["token"] != "t"
    storage.delete(["gs://bucket/lock"])


def test_a_requester_pays_bucket_is_read_with_a_billing_project(gcs, monkeypatch):
    storage.write_text("gs://bucket/paid/file", "content")
    gcs.refuse = lambda path: None if "userProject=payer" in path else 400
    gcs.complaint = "Bucket is a requester pays bucket but no user project provided."
    with pytest.raises(ScanshardError, match=r"SCANSHARD_BILLING_PROJECT, or in a config as cloud\.billing_project"):
        storage.list_files("gs://bucket/paid")
    monkeypatch.setenv("SCANSHARD_BILLING_PROJECT", "payer")
    assert [file.path for file in storage.list_files("gs://bucket/paid")] == ["file"]
    assert storage.read_bytes("gs://bucket/paid/file", 1, 3) == b"ont"


def test_a_public_bucket_needs_no_login(gcs, monkeypatch):
    def no_login(*_, **__):
        raise DefaultCredentialsError

    storage.write_text("gs://bucket/public", "content")
    monkeypatch.delenv("STORAGE_EMULATOR_HOST")
    monkeypatch.setenv("API_ENDPOINT_OVERRIDE", gcs.url)
    monkeypatch.setattr("google.auth.default", no_login)
    storage._gcs.cache_clear()
    assert storage.read_bytes("gs://bucket/public") == b"content"
    gcs.refuse = lambda path: 401
    with pytest.raises(ScanshardError, match="gcloud auth application-default login"):
        storage.read_bytes("gs://bucket/public")


def test_missing_buckets_permissions_and_credentials(gcs, monkeypatch):
    with pytest.raises(ScanshardError, match="there is no bucket 'absent'"):
        convert("dicom", "gs://absent/in", "gs://bucket/out")
    gcs.refuse = lambda path: 403
    with pytest.raises(ScanshardError, match=r"permission denied.*roles/storage\.objectUser"):
        scanshard.verify("gs://bucket/dataset")

    def no_credentials(*_, **__):
        raise DefaultCredentialsError

    monkeypatch.setattr(gcs_module, "Client", no_credentials)
    storage._gcs.cache_clear()
    with pytest.raises(ScanshardError, match="gcloud auth application-default login"):
        scanshard.verify("gs://bucket/dataset")
