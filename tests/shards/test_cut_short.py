"""A stored shard in which stock TensorFlow stops early is read whole, named by `verify` and mended by `convert`."""

import json
import shutil

import pyarrow.parquet as pq
import pytest

import scanshard
from scanshard import ScanshardError
from scanshard.feeding import reading
from scanshard.feeding.reading import untuned
from scanshard.formats.records.example import decode_example
from scanshard.shards import upgrade
from scanshard.shards.dataset import Dataset
from scanshard.shards.destination import Destination
from scanshard.shards.inputs import Listing
from scanshard.shards.stages import Job
from scanshard.shards.verification import note_verified
from scanshard.shards.workspace import ORIGIN, Workspace, read_origin
from scanshard.support import storage
from scanshard.support.config.options import ConvertOptions
from tests.cut_short import OPTIONS, SHARD, STORED, write_pictures
from tests.refills import through_tensorflow
from tests.support import CountingExecutor, convert, index, manifest, read_csv, records, shard_bytes, stamps

HELD_OUT = [row["id"] for row in index(STORED) if row["shard"] == SHARD]


@pytest.fixture
def dataset(tmp_path):
    return shutil.copytree(STORED, tmp_path / "d")


@pytest.fixture
def pictures(tmp_path):
    return write_pictures(tmp_path / "pictures")


@pytest.fixture
def untouched(dataset, pictures):
    """The dataset, as if its inputs still had the times at which it was made."""
    options = ConvertOptions(**OPTIONS)
    workspace = Workspace(Job("images", str(pictures), {}, str(dataset)), None)
    state = Destination(workspace, Listing.of(str(pictures), str(dataset), bool, options), options)._state
    (dataset / ORIGIN).write_text(json.dumps(read_origin(str(dataset)) | {"source": state}))
    return dataset


def test_stock_tensorflow_stops_early_in_it():
    assert (len(through_tensorflow(STORED / SHARD)), len(HELD_OUT)) == (81, 108)


def test_load_gives_every_record():
    loaded = list(scanshard.load(STORED, "validation").as_numpy_iterator())
    assert [each["id"].decode() for each in loaded] == HELD_OUT
    for found, expected in zip(loaded, scanshard.read(STORED, "validation"), strict=True):
        assert found["image"] == pytest.approx(expected["image"], abs=1e-6)
    shuffled = scanshard.load(STORED, ["train", "validation"], shuffle=True).as_numpy_iterator()
    assert sorted(each["id"].decode() for each in shuffled) == sorted(row["id"] for row in index(STORED))


def test_a_split_of_many_shards_is_read_whole_in_rounds(monkeypatch):
    monkeypatch.setattr(reading, "OPEN_SHARDS", 1)
    monkeypatch.setattr("scanshard.feeding.shard_readers.OPEN_SHARDS", 1)
    shuffled = scanshard.load(STORED, ["train", "validation"], shuffle=True).as_numpy_iterator()
    assert sorted(each["id"].decode() for each in shuffled) == sorted(row["id"] for row in index(STORED))


def test_it_is_read_whole_from_a_bucket(gcs):
    storage.copy_folder(str(STORED), "gs://bucket/cut-short")
    data = Dataset.open("gs://bucket/cut-short")
    read = untuned(reading.ShardReader(data, data.shards(["validation"])).records()).as_numpy_iterator()
    assert [decode_example(payload)["id"][0].decode() for payload in read] == HELD_OUT


def test_train_predict_and_embed_take_every_record(tmp_path):
    scanshard.train(STORED, tmp_path / "m", epochs=1)  # it stops unless each validation record is scored once
    scanshard.predict(tmp_path / "m", STORED, tmp_path / "p", split="validation")
    assert sorted(row["id"] for row in read_csv(tmp_path / "p/predictions.csv")) == sorted(HELD_OUT)
    scanshard.embed(tmp_path / "m", STORED, tmp_path / "e")
    assert pq.read_table(tmp_path / "e" / SHARD.replace("tfrec.gz", "parquet"))["id"].to_pylist() == HELD_OUT


def test_damage_among_the_missed_records_is_named(dataset):
    content = bytearray((dataset / SHARD).read_bytes())
    content[-1000] ^= 1
    (dataset / SHARD).write_bytes(content)
    data = Dataset.open(dataset)
    with pytest.raises(ScanshardError, match=f"{SHARD} is damaged at byte {index(STORED)[-1]['offset']:,}:"):
        reading.ShardReader(data, data.manifest.shards)


@pytest.mark.parametrize("changed_only", [False, True])
def test_verify_names_the_shard_without_calling_it_damaged(dataset, changed_only):
    note_verified(Dataset.open(dataset), f"{dataset}/.scanshard/verified.json")  # as the second release would have
    with pytest.raises(ScanshardError, match=f"{SHARD} gives 81 of its 108 records") as raised:
        scanshard.verify(dataset, changed_only=changed_only)
    assert "damaged" not in str(raised.value).replace(str(dataset), "")


def assert_mended(dataset):
    assert len(records(dataset)) == scanshard.verify(dataset).inputs.written == 120
    assert Dataset.open(STORED).manifest.fingerprints <= Dataset.open(dataset).manifest.fingerprints
    assert [(row["id"], row["split"]) for row in index(dataset)] == [(row["id"], row["split"]) for row in index(STORED)]


def test_converting_again_mends_that_shard_alone_and_plans_nothing(pictures, untouched):
    dataset, executor = untouched, CountingExecutor()
    before = stamps(dataset)
    assert convert("images", pictures, dataset, executor, **OPTIONS) == scanshard.verify(dataset)
    assert_mended(dataset)
    assert not executor.stages
    mended = stamps(dataset)
    assert [name for name in before if before[name] != mended[name]] == [SHARD]
    convert("images", pictures, dataset, **OPTIONS)
    assert stamps(dataset) == mended


def test_it_is_mended_after_its_inputs_were_copied(dataset, pictures, tmp_path):
    convert("images", pictures, dataset, **OPTIONS)
    assert_mended(dataset)
    convert("images", pictures, tmp_path / "fresh", **OPTIONS)
    assert shard_bytes(dataset) == shard_bytes(tmp_path / "fresh")


def test_it_is_mended_although_its_inputs_are_gone(dataset, tmp_path):
    with pytest.raises(ScanshardError, match="does not exist"):
        scanshard.convert("images", tmp_path / "gone", dataset, **OPTIONS)
    assert_mended(dataset)


def test_it_is_mended_in_a_bucket(gcs):
    storage.copy_folder(str(STORED), "gs://bucket/mended")
    upgrade.mend("gs://bucket/mended")
    assert scanshard.verify("gs://bucket/mended").fingerprint == manifest(STORED)["fingerprint"]


@pytest.mark.parametrize("moves", [0, 1, 2])
def test_mending_that_was_stopped_is_finished(pictures, untouched, tmp_path, monkeypatch, moves):
    allowed, executor = [storage.move] * moves, CountingExecutor()
    with monkeypatch.context() as patch:
        patch.setattr(storage, "move", lambda *paths: allowed.pop()(*paths))
        with pytest.raises(IndexError):
            convert("images", pictures, tmp_path / "d", **OPTIONS)
    with pytest.raises(ScanshardError, match="half mended" if moves else "stops early"):
        scanshard.verify(tmp_path / "d")
    convert("images", pictures, tmp_path / "d", executor, **OPTIONS)
    assert not executor.stages
    assert_mended(tmp_path / "d")


def test_mending_does_not_vouch_for_damage(dataset, pictures):
    content = bytearray((dataset / SHARD).read_bytes())
    content[1000] ^= 1
    (dataset / SHARD).write_bytes(content)
    with pytest.raises(ScanshardError, match=f"{SHARD} fails its checksum"):
        convert("images", pictures, dataset, **OPTIONS)
    (dataset / SHARD).unlink()
    convert("images", pictures, dataset, **OPTIONS)
    assert_mended(dataset)


def test_a_repair_of_its_index_mends_it_too(dataset, pictures):
    (dataset / "index.parquet").unlink()
    convert("images", pictures, dataset, **OPTIONS)
    assert_mended(dataset)


def test_other_inputs_are_refused_and_leave_it_whole(dataset, pictures):
    (pictures / "0/0.bmp").unlink()
    with pytest.raises(ScanshardError, match="made from other inputs"):
        convert("images", pictures, dataset, **OPTIONS)
    assert_mended(dataset)


@pytest.mark.parametrize("state", ["unfinished", "shard lost", "input gone"])
def test_no_new_shard_takes_in_unaligned_records(dataset, pictures, state):
    {"unfinished": dataset / "manifest.json", "shard lost": dataset / SHARD, "input gone": pictures / "0/0.bmp"}[
        state
    ].unlink()
    convert("images", pictures, dataset, **OPTIONS, refresh=True)
    assert all(row["length"] % 16 == 0 for row in index(dataset))
    assert {(row["id"], row["split"]) for row in index(dataset)} <= {(row["id"], row["split"]) for row in index(STORED)}
    assert len(records(dataset)) == 120 - (state == "input gone")
