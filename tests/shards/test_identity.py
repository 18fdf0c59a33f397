"""Identity is content: times, stray files, shard sizes and names redo nothing, and a change redoes only its share."""

import os
import shutil
import sys
from collections import Counter

import numpy as np
import pytest
import tifffile

import scanshard
from scanshard import ScanshardError
from scanshard.support import storage
from tests.support import (
    ROOT,
    CountingExecutor,
    convert,
    index,
    manifest,
    naive_rle,
    noise,
    shard_bytes,
    stamps,
    write_comments,
    write_csv,
    write_photos,
    write_scans,
)

SIDECARS = "tests.own_kinds:WithSidecars"


def touch_all(folder):
    for path in folder.rglob("*"):
        os.utime(path, ns=(0, path.stat().st_mtime_ns + 10**9))


@pytest.fixture
def job(tmp_path):
    """Converts 240 slices in about 30 tasks, and returns the inputs that were read for them."""
    labels = write_scans(tmp_path / "scans", patients=30, each=8)

    def run(out="out", **options):
        executor = CountingExecutor()
        convert(
            "dicom", tmp_path / "scans", tmp_path / out, executor, **{"labels": labels, "shard_mb": 0.005} | options
        )
        return executor.read["write"]

    return run


@pytest.fixture(params=["dicom", "rsna", "images", "hubmap", "text", SIDECARS])
def any_source(request, tmp_path, rsna_folder):
    """A kind, its options and a folder of it."""
    kind, source, options = request.param, tmp_path / "in", {}
    if kind == "dicom":
        options["labels"] = write_scans(source)
    elif kind == "rsna":
        options["neighbors"] = 1
        shutil.copytree(rsna_folder, source)
    elif kind == "images":
        write_photos(source)
    elif kind == "text":
        options["tokenizer"] = "fit"
        write_comments(source / "comments.csv")
    elif kind == "hubmap":
        options |= {"tile": 16, "tiles": "all"}
        write_csv(source / "train.csv", [("id", "encoding"), *((name, naive_rle(np.eye(300) > 0)) for name in "ab")])
        for seed, name in enumerate("ab"):
            tifffile.imwrite(source / f"{name}.tiff", noise((300, 300, 3), seed, 255, np.uint8), tile=(16, 16))
    else:
        source.mkdir()
        for number in range(12):
            (source / f"{number}.bin").write_bytes(bytes([number]) * 16)
            (source / f"{number}.offset").write_text("1")
    return kind, source, options | {"shard_mb": 0.03}


def test_touching_adding_a_readme_or_moving_the_source_redoes_nothing(any_source, tmp_path, said):
    kind, source, options = any_source
    out, executor = tmp_path / "out", CountingExecutor()
    first = convert(kind, source, out, **options)
    before = stamps(out, "*.*")
    touch_all(source)
    assert convert(kind, source, out, executor, **options) == first
    assert stamps(out, "*.*") == before
    assert "is up to date" in said()

    before = stamps(out)
    (source / "README.txt").write_text("About this data.")
    moved = shutil.copytree(source, tmp_path / "moved", copy_function=shutil.copy)
    options |= {"labels": moved / "labels.csv"} if "labels" in options else {}
    again, fresh = convert(kind, moved, out, executor, **options), convert(kind, moved, tmp_path / "fresh", **options)
    assert stamps(out) == before
    assert not {"sample", "write", "join"} & set(executor.stages)
    assert (again.fingerprint, again.inputs) == (first.fingerprint, fresh.inputs)
    assert fresh.fingerprint == first.fingerprint


def test_another_shard_size_holds_the_same_records_under_the_same_fingerprint(any_source, tmp_path):
    kind, source, options = any_source
    executor, smaller = CountingExecutor(), options | {"shard_mb": 0.002}
    first = convert(kind, source, tmp_path / "out", **options)
    assert convert(kind, source, tmp_path / "out", executor, **smaller, refresh=True).fingerprint == first.fingerprint
    convert(kind, source, tmp_path / "fresh", **smaller)
    assert shard_bytes(tmp_path / "out") == shard_bytes(tmp_path / "fresh")
    assert index(tmp_path / "out") == index(tmp_path / "fresh")
    assert kind in ("text", "hubmap") or not executor.read["write"]  # the size of a shard shapes a slide's blocks


@pytest.mark.parametrize("change", ["header", "pixels", "removal", "label", "folds"])
def test_one_change_reads_one_input_at_most(job, tmp_path, change):
    scan, labels, options = tmp_path / "scans/p3/scan3-1.dcm", tmp_path / "scans/labels.csv", {}
    whole = scan.read_bytes()
    if change in ("header", "pixels"):
        scan.write_bytes(whole[:140] if change == "header" else whole[:-50])
        with pytest.raises(ScanshardError, match="what is already converted is not read again"):
            job(max_rejected=0)
        scan.write_bytes(whole)
    else:
        job()
    if change == "removal":
        scan.unlink()
    elif change == "label":
        labels.write_bytes(labels.read_bytes().replace(b"scan3-1.dcm,1", b"scan3-1.dcm,0"))
    elif change == "folds":
        options = {"folds": 3, "seed": 5}
    read = job(refresh=True, case_table=tmp_path / "used.csv", **options)
    assert read == (set() if change in ("removal", "folds") else {"p3/scan3-1.dcm"})
    job("fresh", **options, cases=tmp_path / "used.csv" if change == "label" else None)  # its splits were kept
    assert shard_bytes(tmp_path / "out") == shard_bytes(tmp_path / "fresh")
    assert index(tmp_path / "out") == index(tmp_path / "fresh")
    of_the_table = dict.fromkeys(("options", "reading", "facts", "source_fingerprint") if change == "label" else ())
    assert manifest(tmp_path / "out") | of_the_table == manifest(tmp_path / "fresh") | of_the_table
    assert not list((tmp_path / "out").glob(".scanshard/parts/*"))


def test_a_changed_image_rewrites_only_its_own_shard(job, tmp_path):
    job()
    before, scan = stamps(tmp_path / "out"), tmp_path / "scans/p3/scan3-1.dcm"
    scan.write_bytes(scan.read_bytes()[:-2] + b"\1\4")
    job(refresh=True)
    (own,) = (row["shard"] for row in index(tmp_path / "out") if row["id"] == "p3/scan3-1.dcm")
    assert [name for name, stamp in stamps(tmp_path / "out").items() if before.get(name) != stamp] == [own]


def test_damage_in_an_old_shard_is_not_copied(job, tmp_path):
    job()
    victim = index(tmp_path / "out")[3]
    with open(tmp_path / "out" / victim["shard"], "r+b") as shard:
        shard.seek(victim["offset"] + 40)
        shard.write(b"damage")
    assert job(refresh=True, seed=1) == {victim["id"]}
    job("fresh", seed=1)
    assert shard_bytes(tmp_path / "out") == shard_bytes(tmp_path / "fresh")


@pytest.mark.parametrize("how", ["refresh", "overwrite"])
def test_a_dataset_outlives_a_replacement_that_fails(job, tmp_path, how):
    job()
    before = stamps(tmp_path / "out", "*.*")
    for scan in (tmp_path / "scans").glob("p1?/*"):
        scan.write_bytes(scan.read_bytes()[:-50])
    with pytest.raises(ScanshardError, match=r"80 of 240 inputs were rejected.*\.scanshard/rejects.jsonl names them"):
        job(**{how: True})
    assert stamps(tmp_path / "out", "*.*") == before
    scanshard.verify(tmp_path / "out")


def test_a_users_kind_is_read_again_when_a_side_file_or_its_code_changes(tmp_path, monkeypatch):
    source = tmp_path / "in"
    source.mkdir()
    (source / "a.bin").write_bytes(bytes(16))
    (source / "a.offset").write_text("1")
    seen = {convert(SIDECARS, source, tmp_path / "out").fingerprint}
    (source / "a.offset").write_text("2")
    seen.add(convert(SIDECARS, source, tmp_path / "out", refresh=True).fingerprint)
    code = (ROOT / "tests/own_kinds.py").read_text()
    monkeypatch.syspath_prepend(tmp_path)
    for edit, pixels in enumerate(["+ offset", "- offset"]):
        (tmp_path / "edited.py").write_text(code.replace("+ offset", pixels) + "\n" * edit)
        monkeypatch.delitem(sys.modules, "edited", raising=False)
        scanshard.shards.stages._source.cache_clear()
        seen.add(convert("edited:WithSidecars", source, tmp_path / "edited", refresh=True).fingerprint)
    assert len(seen) == 4


def test_tiny_files_make_enough_tasks_for_many_workers(tmp_path):
    source = tmp_path / "in"
    source.mkdir()
    for number in range(12_000):
        (source / f"{number}").write_bytes(b"%d" % number)
    executor = CountingExecutor()
    written = convert("tests.faulty_kind:Faulty", source, tmp_path / "out", executor)
    assert Counter(executor.stages)["write"] >= 6
    assert executor.most_inputs <= 2000
    assert len(written.shards) == len(written.splits)


def test_a_bucket_is_refreshed_like_a_disk(gcs, tmp_path):
    write_scans(tmp_path / "scans")
    source, out, executor = "gs://bucket/identity/in", "gs://bucket/identity/out", CountingExecutor()
    options = {"labels": f"{source}/labels.csv", "shard_mb": 0.003}
    storage.copy_folder(str(tmp_path / "scans"), source)
    first = convert("dicom", source, out, **options)
    storage.copy_folder(str(tmp_path / "scans"), source)
    assert convert("dicom", source, out, executor, **options) == first
    assert set(executor.stages) <= {"probe"}
    written = convert("dicom", source, out, executor, **options, seed=1, refresh=True)
    assert not executor.read["write"]
    fresh = convert("dicom", tmp_path / "scans", tmp_path / "fresh", **options, seed=1)
    assert (scanshard.verify(out).shards, written.fingerprint) == (fresh.shards, fresh.fingerprint)
