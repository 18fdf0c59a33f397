"""Reruns, faults and destinations: nothing is lost, and nothing is stale."""

import dataclasses
import errno
import os
import random
import resource
import shutil
import signal
import subprocess
import time
from contextlib import suppress

import psutil
import pydicom
import pytest

import scanshard
from scanshard import ConvertOptions, ScanshardError
from scanshard.shards.conversion import run_conversion
from scanshard.shards.inputs import Listing
from scanshard.shards.stages import run_task
from scanshard.support import storage
from tests.support import (
    COMMAND,
    ROOT,
    SerialExecutor,
    cli,
    convert,
    index,
    manifest,
    records,
    rejects,
    shard_bytes,
    stamps,
    write_scans,
)

FAULTY = "tests.faulty_kind:Faulty"


@pytest.fixture
def job(tmp_path):
    """Converts 80 slices into about 16 shards."""
    labels = write_scans(tmp_path / "scans", patients=20, each=4)

    def run(out="out", **options):
        return convert("dicom", tmp_path / "scans", tmp_path / out, **{"labels": labels, "shard_mb": 0.003} | options)

    return run


def write_blobs(folder, count=200, uneven=False):
    folder.mkdir()
    generator = random.Random(0)
    for number in range(count):
        (folder / f"{number:03d}").write_bytes(generator.randbytes(generator.choice([100, 3000]) if uneven else 1000))
    return folder


@pytest.mark.parametrize(
    "options", [{"workers": 1}, {"workers": 3}, {"beam_options": ["--runner=DirectRunner", "--job_name=mine"]}], ids=str
)
def test_beam_writes_the_bytes_of_a_plain_loop(rsna_folder, rsna_dataset, tmp_path, options):
    scanshard.convert("rsna", rsna_folder, tmp_path, validation=0.25, shard_mb=0.03, **options)
    assert shard_bytes(tmp_path) == shard_bytes(rsna_dataset)
    assert manifest(tmp_path) == manifest(rsna_dataset)


@pytest.mark.parametrize(
    ("option", "message"),
    [("--runner=Nonesuch", "--runner=Nonesuch"), ("--direct_num_workers=x", "direct_num_workers")],
)
def test_beam_options_reach_beam(rsna_folder, tmp_path, option, message):
    with pytest.raises(ScanshardError, match=message):
        scanshard.convert("rsna", rsna_folder, tmp_path, beam_options=[option])


@pytest.mark.parametrize("uneven", [False, True])
def test_the_count_of_shards_follows_the_size_target(tmp_path, uneven):
    written = convert(FAULTY, write_blobs(tmp_path / "in", 1000, uneven), tmp_path / "out", shard_mb=0.02)
    sizes = [shard.bytes for shard in written.shards]
    assert len(sizes) > 40
    assert sum(abs(size - 20_000) > 2000 for size in sizes) <= 1
    assert [shard.path.split("-")[1] for shard in written.shards] == [f"{number:05d}" for number in range(len(sizes))]
    assert len(records(tmp_path / "out")) == 1000


def test_a_finished_conversion_does_no_work(job, said):
    first, executor = job(), SerialExecutor()
    assert job(executor=executor, workers=7, max_rejected=0.5) == first
    assert executor.stages == []
    assert "up to date" in said()


@pytest.mark.parametrize("victim", [0, 3, -1])
def test_a_rerun_rewrites_only_the_missing_shard(job, tmp_path, victim):
    lost = job().shards[victim].path
    before, times = shard_bytes(tmp_path / "out"), stamps(tmp_path / "out")
    (tmp_path / "out" / lost).unlink()
    job()
    assert shard_bytes(tmp_path / "out") == before
    assert [name for name, stamp in stamps(tmp_path / "out").items() if stamp != times[name]] == [lost]


def test_tasks_that_run_twice_or_fail_halfway_change_nothing(job, tmp_path, monkeypatch):
    class Retrying(SerialExecutor):
        def run(self, stage, task_files, *, run_locally=False):
            for task_file in task_files:
                inputs = iter(range(2))
                try:
                    run_task(task_file, lambda _, inputs=inputs: 1 / (1 - next(inputs)))
                except ZeroDivisionError:
                    self.stages.append("failed")
                run_task(task_file)
                run_task(task_file)

    executor = Retrying()
    job("clean")
    job(executor=executor)
    assert "failed" in executor.stages
    assert shard_bytes(tmp_path / "out") == shard_bytes(tmp_path / "clean")


def test_a_runner_that_loses_a_task_fails_the_job(job, tmp_path):
    class Forgetful(SerialExecutor):
        def run(self, stage, task_files, *, run_locally=False):
            super().run(stage, task_files[stage == "write" :])

    with pytest.raises(ScanshardError, match=r"1 of \d+ tasks left nothing"):
        job(executor=Forgetful())
    assert not (tmp_path / "out/manifest.json").exists()


def test_one_failed_rename_fails_the_job(job, tmp_path, monkeypatch):
    replace = os.replace

    def failing(source, destination):
        if "train-00004" in destination:
            raise OSError(errno.ENOSPC, "No space left on device")
        replace(source, destination)

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", failing)
        with pytest.raises(ScanshardError, match=r"train-00004.*No space left on device\. Free some space"):
            job()
    assert not (tmp_path / "out/manifest.json").exists()
    assert job().inputs.rejected == 0
    scanshard.verify(tmp_path / "out")


def test_a_disk_that_takes_no_more_gives_one_message(tmp_path):
    def small_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))

    source = write_blobs(tmp_path / "in")
    done = cli(
        "convert",
        FAULTY,
        source,
        tmp_path / "out",
        check=False,
        preexec_fn=small_disk,
        env={"PYTHONDONTWRITEBYTECODE": "1"},
    )
    assert "Error: Cannot write" in done.stderr
    assert convert(FAULTY, source, tmp_path / "out").inputs.written == 200


def test_an_unreadable_disk_is_never_recorded_as_a_bad_input(job, tmp_path, monkeypatch):
    def failing(path, *arguments):
        if str(path).endswith("scan3-1.dcm"):
            raise OSError(errno.EIO, "Input/output error")
        return open(path, *arguments)

    monkeypatch.setattr("scanshard.support.storage.local.open", failing, raising=False)
    with pytest.raises(ScanshardError, match=r"Cannot read .*scan3-1\.dcm: Input/output error"):
        job()


@pytest.mark.parametrize("change", ["label", "pixels", "option"])
@pytest.mark.parametrize("finished", [True, False])
def test_changes_are_redone_or_refused_but_never_stale(job, tmp_path, change, finished):
    job()
    labels, options = tmp_path / "scans/labels.csv", {"seed": 1} if change == "option" else {}
    if change == "label":
        stamp = labels.stat()
        labels.write_bytes(labels.read_bytes().replace(b"scan0-0.dcm,0", b"scan0-0.dcm,1"))
        os.utime(labels, ns=(stamp.st_atime_ns, stamp.st_mtime_ns))
    elif change == "pixels":
        scan = tmp_path / "scans/p0/scan0-0.dcm"
        scan.write_bytes(scan.read_bytes()[:-2] + b"\1\1")
    if finished:
        before = shard_bytes(tmp_path / "out")
        with pytest.raises(ScanshardError, match="--overwrite"):
            job(**options)
        assert shard_bytes(tmp_path / "out") == before
    else:
        (tmp_path / "out/manifest.json").unlink()
    job(**options, refresh=finished, case_table=tmp_path / "used.csv")
    job("fresh", **options, cases=tmp_path / "used.csv" if change == "label" else None)  # its splits were kept
    assert shard_bytes(tmp_path / "out") == shard_bytes(tmp_path / "fresh")
    assert index(tmp_path / "out") == index(tmp_path / "fresh")


def test_too_many_rejects_fail_the_job_and_keep_its_shards(job, tmp_path):
    for scan in (tmp_path / "scans").glob("p[01]/*"):
        scan.write_bytes(scan.read_bytes()[:-50])
    with pytest.raises(ScanshardError, match=r"8 of 80 inputs were rejected \(10.0%\)"):
        job()
    kept = stamps(tmp_path / "out")
    assert kept
    assert not (tmp_path / "out/manifest.json").exists()
    assert "p0/scan0-0.dcm" in rejects(tmp_path / "out")
    job(max_rejected=0.1)
    assert stamps(tmp_path / "out") == kept


def test_overwrite_removes_only_what_is_ours(job, tmp_path):
    out = tmp_path / "out"
    job()
    (out / "notes.txt").write_text("mine")
    (out / "old").mkdir()
    (out / "old/train-00000-1.tfrec.gz").write_text("mine")
    with pytest.raises(ScanshardError, match="no column"):
        job(overwrite=True, label_column="typo")
    scanshard.verify(out)
    written = job(overwrite=True, shard_mb=1)
    assert shard_bytes(out).keys() == {shard.path for shard in written.shards}
    assert (out / "notes.txt").read_text() == (out / "old/train-00000-1.tfrec.gz").read_text() == "mine"


@pytest.mark.parametrize("name", ["manifest.json", "index.parquet", "train-00000-5.tfrec.gz"])
def test_a_strangers_file_is_never_replaced(job, tmp_path, name):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / name).write_text("{}")
    with pytest.raises(ScanshardError, match=name):
        job(overwrite=True)
    assert [path.name for path in (tmp_path / "out").iterdir()] == [name]


def test_a_destination_inside_the_source(job, tmp_path):
    first = job("scans/shards")
    assert job("scans/shards") == first
    assert job("scans/more").inputs == first.inputs
    with pytest.raises(ScanshardError, match="both source and destination"):
        job("scans")


def test_inputs_in_the_destination_are_counted(job, tmp_path, said):
    before = job().inputs
    (tmp_path / "scans/more").mkdir()
    shutil.copy(next((tmp_path / "scans").rglob("*.dcm")), tmp_path / "scans/more/late.dcm")
    after = job("scans/more").inputs
    assert (after.found, after.skipped, after.written) == (before.found + 1, before.skipped + 1, before.written)
    assert rejects(tmp_path / "scans/more")["more/late.dcm"]["reason"] == "it lies in the destination folder"
    assert "Left out 1 file in the destination" in said()


def test_an_input_that_is_replaced_after_planning_is_noticed(tmp_path):
    labels = write_scans(tmp_path / "scans")
    scan = next((tmp_path / "scans").rglob("*.dcm"))

    class Meddling(SerialExecutor):
        def run(self, stage, task_files, *, run_locally=False):
            if stage == "write":
                changed = pydicom.dcmread(scan)
                changed.PixelData = bytes(len(changed.PixelData))
                changed.save_as(scan)
            super().run(stage, task_files, run_locally=run_locally)

    with pytest.raises(ScanshardError, match=f"{scan.name}.* changed in .* during the conversion"):
        convert("dicom", tmp_path / "scans", tmp_path / "out", Meddling(), labels=labels)
    assert not (tmp_path / "out/manifest.json").exists()
    for folder in ("out", "fresh"):
        convert("dicom", tmp_path / "scans", tmp_path / folder, labels=labels)
    assert shard_bytes(tmp_path / "out") == shard_bytes(tmp_path / "fresh")


def test_a_copied_dataset_needs_no_work_folder(job, tmp_path):
    written = job()
    shutil.rmtree(tmp_path / "out/.scanshard")
    assert job() == scanshard.verify(tmp_path / "out") == written


def test_a_second_job_on_the_folder_is_refused(job, tmp_path):
    with (
        storage.exclusive(str(tmp_path / "out/.scanshard/lock"), "out"),
        pytest.raises(ScanshardError, match="Another job"),
    ):
        job()
    assert job().inputs.written == 80


def test_a_dry_run_writes_nothing_and_comes_close(job, tmp_path):
    estimate = job(dry_run=True)
    assert not (tmp_path / "out").exists()
    written = job()
    assert estimate.records == 80
    assert estimate.bytes == pytest.approx(sum(shard.bytes for shard in written.shards), rel=0.1)
    assert estimate.shards == pytest.approx(len(written.shards), abs=2)


@pytest.mark.parametrize(
    ("content", "message"),
    [("crash", "killed by SIGSEGV while reading 077"), ("raise", r"Converting 077 failed \(ZeroDivisionError")],
)
def test_a_dying_worker_names_its_input(tmp_path, content, message):
    source = write_blobs(tmp_path / "in")
    (source / "077").write_text(content)
    with pytest.raises(ScanshardError, match=message):
        scanshard.convert(FAULTY, source, tmp_path / "out", shard_mb=0.02)


@pytest.mark.parametrize(("stop", "after_receipts"), [(signal.SIGKILL, 3), (signal.SIGKILL, 12), (signal.SIGINT, 5)])
def test_a_stopped_job_resumes_to_the_same_bytes(tmp_path, stop, after_receipts):
    source, out = write_blobs(tmp_path / "in", 600), tmp_path / "out"
    convert(FAULTY, source, tmp_path / "clean", shard_mb=0.02)
    environment = os.environ | {"PYTHONPATH": str(ROOT), "FAULTY_PAUSE": "0.01"}
    with subprocess.Popen(
        [*COMMAND, "convert", FAULTY, source, out, "--shard-mb", "0.02"],
        env=environment,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        while len(list(out.glob(".scanshard/receipts/*.parquet"))) < after_receipts:
            assert process.poll() is None
            time.sleep(0.02)
        process.send_signal(stop)
        assert "Traceback" not in process.communicate(timeout=60)[1]  # returns once its workers have gone too
    assert process.returncode != 0
    assert not (out / "manifest.json").exists()

    finished = stamps(out)
    convert(FAULTY, source, out, shard_mb=0.02)
    assert shard_bytes(out) == shard_bytes(tmp_path / "clean")
    assert len(finished.items() & stamps(out).items()) >= after_receipts
    assert not list(out.rglob("*.draft"))


@pytest.mark.long
def test_two_gigabytes_convert_in_under_one(tmp_path):
    first = write_blobs(tmp_path / "in", 1) / "000"
    first.write_bytes(random.Random(0).randbytes(4_000_000))
    for number in range(1, 500):
        os.link(first, first.with_name(f"{number:03d}"))
    command = [*COMMAND, "convert", FAULTY, first.parent, tmp_path / "out", "--workers=2", "--shard-mb=1000"]
    peak = 0
    with psutil.Popen(command, env=os.environ | {"PYTHONPATH": str(ROOT)}) as process:
        while process.poll() is None:
            with suppress(psutil.Error):
                peak = max(peak, sum(each.memory_info().rss for each in (process, *process.children())))
            time.sleep(0.05)
    written = sum(path.stat().st_size for path in (tmp_path / "out").glob("*.gz"))
    shutil.rmtree(tmp_path / "out")
    assert (process.returncode, written >= 2e9) == (0, True)
    assert 0 < peak < 1e9


def test_an_option_that_a_later_release_adds_voids_no_receipt(job, tmp_path):
    job()
    (tmp_path / "out/manifest.json").unlink()
    later = dataclasses.make_dataclass("Later", [("new", int, 0)], bases=(ConvertOptions,), frozen=True, kw_only=True)
    options, executor = later(labels=str(tmp_path / "scans/labels.csv"), shard_mb=0.003), SerialExecutor()
    run_conversion(
        "dicom", Listing.of(str(tmp_path / "scans"), "", bool, options), str(tmp_path / "out"), options, executor
    )
    assert executor.stages == []
