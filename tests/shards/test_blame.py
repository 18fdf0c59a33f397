"""A message that calls a file damaged has checked that it is."""

import dataclasses
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tensorflow as tf

import scanshard
from scanshard import ScanshardError
from scanshard.feeding import reading
from scanshard.feeding.reading import untuned
from scanshard.shards.dataset import Dataset
from scanshard.sources.images import ImagesSource
from scanshard.support import limits, storage
from tests.cut_short import OPTIONS, SHARD, STORED, write_pictures
from tests.support import convert, index, rejects


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    scanshard.train(STORED, folder, epochs=1)
    return folder


@pytest.fixture
def dataset(tmp_path):
    return shutil.copytree(STORED, tmp_path / "d")


def readers(model, dataset, out):
    return (
        lambda: scanshard.train(dataset, out / "m", epochs=1),
        lambda: scanshard.predict(model, dataset, out / "p", split="validation"),
        lambda: scanshard.embed(model, dataset, out / "e"),
    )


def change_last_row(dataset, **cells):
    *rows, last = index(dataset)
    schema = pq.read_schema(dataset / "index.parquet")
    pq.write_table(pa.Table.from_pylist([*rows, last | cells], schema), dataset / "index.parquet")


def read_all(data):
    shards = data.manifest.shards
    with reading.naming_damage(data, shards):
        return list(untuned(reading.ShardReader(data, shards).records()))


def test_intact_shards_that_tensorflow_misreads_are_called_intact(model, tmp_path, monkeypatch):
    monkeypatch.setattr(Dataset, "cut_short", lambda *_: {})  # as if TensorFlow stopped where it was not expected to
    train, predict, embed = readers(model, STORED, tmp_path)
    with pytest.raises(ScanshardError, match=f"TensorFlow misread .*{SHARD}.* The files are intact"):
        train()
    held_out = sum(row["split"] == "validation" for row in index(STORED))
    assert (predict()["records"], embed()["records"]) == (held_out, len(index(STORED)))  # these read without it


def test_an_index_that_lists_another_record_is_found(model, dataset, tmp_path):
    change_last_row(dataset, id="stranger")
    for read in readers(model, dataset, tmp_path):
        with pytest.raises(ScanshardError, match=f"index.parquet is damaged: .* {SHARD}, which is intact"):
            read()


def test_an_intact_shard_is_not_blamed_for_a_wrong_offset(dataset):
    change_last_row(dataset, offset=5)
    for read in (lambda: scanshard.read(dataset, "validation")[-1], lambda: scanshard.verify(dataset)):
        with pytest.raises(ScanshardError, match=f"index.parquet is damaged: .* {SHARD}, which is intact"):
            read()


def test_verify_reads_every_column_of_the_index(dataset):
    columns = pq.read_metadata(dataset / "index.parquet").row_group(0).to_dict()["columns"]
    (digests,) = (column for column in columns if column["path_in_schema"] == "digest")
    content = bytearray((dataset / "index.parquet").read_bytes())
    content[digests["dictionary_page_offset"] + 100] ^= 1
    (dataset / "index.parquet").write_bytes(content)
    with pytest.raises(ScanshardError, match=r"index\.parquet is damaged"):
        scanshard.verify(dataset)


@pytest.mark.parametrize("place", ["disk", "bucket"])
def test_a_stale_shard_of_the_right_size_is_not_read(request, dataset, tmp_path, place):
    rows = [row for row in index(dataset) if row["split"] == "train"]
    content = (path := dataset / rows[0]["shard"]).read_bytes()
    path.write_bytes(content[rows[1]["offset"] :] + content[: rows[1]["offset"]])
    if place == "bucket":
        request.getfixturevalue("gcs")
        storage.copy_folder(str(dataset), dataset := "gs://bucket/stale")
    for read in (scanshard.load, scanshard.read, lambda folder: scanshard.train(folder, tmp_path / "m")):
        with pytest.raises(ScanshardError, match=f"{path.name} fails its checksum"):
            read(dataset)


@pytest.mark.parametrize("changed", [{}, {"shard_mb": 0.1}], ids=["same names", "other names"])
def test_a_dataset_that_was_converted_again_meanwhile_is_not_called_damaged(dataset, tmp_path, changed):
    data, last = Dataset.open(dataset), index(dataset)[-1]
    data.cut_short(data.manifest.shards)
    convert("images", write_pictures(tmp_path / "pictures"), dataset, **OPTIONS, **changed, refresh=True)
    for read in (lambda: data.payload(last), lambda: read_all(data)):
        with pytest.raises(ScanshardError, match="converted again since it was opened"):
            read()


def test_a_shard_that_vanishes_while_it_is_read_is_named(dataset):
    data = Dataset.open(dataset)
    (dataset / "train-00000-12.tfrec.gz").unlink()
    with pytest.raises(ScanshardError, match=r"train-00000-12\.tfrec\.gz is missing"):
        read_all(data)


@pytest.mark.parametrize("place", [0, 5000])
def test_damage_in_a_bucket_is_named(gcs, dataset, place):
    content = bytearray((dataset / SHARD).read_bytes())
    content[place] ^= 1
    (dataset / SHARD).write_bytes(content)
    storage.copy_folder(str(dataset), "gs://bucket/blame")
    with pytest.raises(ScanshardError, match=f"{SHARD} fails its checksum"):
        read_all(Dataset.open("gs://bucket/blame"))


def test_a_lack_of_memory_is_not_damage(monkeypatch):
    def exhausted(*_, **__):
        raise pa.ArrowMemoryError("malloc failed")

    monkeypatch.setattr(pq, "ParquetFile", exhausted)
    with pytest.raises(MemoryError):
        scanshard.verify(STORED)


def test_raw_inputs_that_share_an_id_are_named(model, tmp_path, monkeypatch):
    read = ImagesSource.read

    def renamed(source, item):
        return (dataclasses.replace(each, id=each.id.replace("0/2.", "0/0.")) for each in read(source, item))

    monkeypatch.setattr(ImagesSource, "read", renamed)
    with pytest.raises(ScanshardError, match=r"The id '0/0\.bmp' is given by 0/0\.bmp, 0/2\.bmp"):
        scanshard.predict(model, write_pictures(tmp_path / "pictures"), tmp_path / "p")


def test_intact_tfrecords_that_cannot_be_taken_are_not_called_damaged(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_RECORD_BYTES", 100)
    (tmp_path / "in").mkdir()
    for name, compression, size in (("good", "", 10), ("large", "", 101), ("zlib", "ZLIB", 10)):
        with tf.io.TFRecordWriter(str(tmp_path / f"in/{name}.tfrec"), compression) as writer:
            writer.write(bytes(size))
    convert("tfrecords", tmp_path / "in", tmp_path / "d", max_rejected=1)
    assert {path: each["reason"] for path, each in rejects(tmp_path / "d").items()} == {
        "large.tfrec": "record 1 is over the limit of 100 bytes; write smaller records",
        "zlib.tfrec": "it is neither a plain nor a GZIP TFRecord file; write it again as one of those",
    }
