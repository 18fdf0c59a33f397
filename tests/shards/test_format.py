import gzip
import io
import json
import shutil
import subprocess
import sys
from pathlib import Path

import apache_beam as beam
import google_crc32c
import pytest
import tensorflow as tf
from apache_beam.runners.portability.fn_api_runner import FnApiRunner
from apache_beam.testing.util import assert_that, equal_to
from hypothesis import given
from hypothesis import strategies as st

import scanshard
from scanshard import ScanshardError
from scanshard.formats.records.example import decode_example, encode_example
from scanshard.formats.records.framing import DamagedRecords, pack_record, read_records
from scanshard.shards.manifest import Manifest
from tests.support import index, manifest, records

PAYLOADS = st.lists(st.binary(max_size=200), min_size=1, max_size=20)


@pytest.fixture
def dataset(rsna_dataset, tmp_path):
    return shutil.copytree(rsna_dataset, tmp_path / "dataset")


@given(
    st.dictionaries(
        st.text(min_size=1),
        st.one_of(
            st.binary(),
            st.lists(st.integers(-(2**63), 2**63 - 1), min_size=1),
            st.lists(st.floats(width=32, allow_nan=False), min_size=1),
        ),
    )
)
def test_examples_are_tensorflows_own(features):
    theirs = tf.train.Example.FromString(encode_example(features))
    expected = {name: [value] if isinstance(value, bytes) else value for name, value in features.items()}
    assert {
        name: list(getattr(each, each.WhichOneof("kind")).value) for name, each in theirs.features.feature.items()
    } == expected
    assert decode_example(theirs.SerializeToString()) == expected


@given(PAYLOADS)
def test_framing_agrees_with_tensorflow_both_ways(tmp_path_factory, payloads):
    path = tmp_path_factory.getbasetemp() / "framing"
    path.write_bytes(b"".join(map(pack_record, payloads)))
    assert list(tf.data.TFRecordDataset(str(path), "GZIP").as_numpy_iterator()) == payloads
    for compression in ("", "GZIP"):
        with tf.io.TFRecordWriter(str(path), compression) as writer:
            for payload in payloads:
                writer.write(payload)
        assert list(read_records(io.BytesIO(path.read_bytes() * 2))) == payloads * 2


def test_a_plain_file_that_starts_like_gzip_is_read_as_plain():
    plain = gzip.decompress(pack_record(bytes(0x8B1F)))
    assert plain.startswith(b"\x1f\x8b")
    assert list(read_records(io.BytesIO(plain))) == [bytes(0x8B1F)]


@given(PAYLOADS, st.booleans(), st.floats(0, 0.999), st.integers(0, 8))
def test_damage_never_gives_a_wrong_record(payloads, plain, place, bit):
    content = b"".join(map(pack_record, payloads))
    content = bytearray(gzip.decompress(content) if plain else content)
    position = int(len(content) * place)
    if bit == 8:
        del content[position:]
    else:
        content[position] ^= 1 << bit
    found = []
    try:
        found.extend(read_records(io.BytesIO(content)))
    except DamagedRecords:
        pass
    else:
        assert bit == 8 or found == payloads
    assert found == payloads[: len(found)]


def test_the_manifest_and_index_describe_the_files(rsna_dataset):
    described, rows, found = manifest(rsna_dataset), index(rsna_dataset), records(rsna_dataset)
    assert (described["format_version"], described["kind"], described["classes"]) == (3, "rsna", ["0", "1"])
    for name, split in described["splits"].items():
        for number, shard in enumerate(split["shards"]):
            content = (rsna_dataset / shard["path"]).read_bytes()
            assert shard["path"] == f"{name}-{number:05d}-{shard['records']}.tfrec.gz"
            assert (shard["bytes"], shard["crc32c"]) == (len(content), google_crc32c.value(content))
    assert len(rows) == len(found) == 108
    for row in rows:
        member = (rsna_dataset / row["shard"]).read_bytes()[row["offset"] :][: row["length"]]
        example = tf.train.Example.FromString(gzip.decompress(member)[12:-4])
        assert example.features.feature["id"].bytes_list.value == [row["id"].encode()]
        assert (row["split"], row["label"]) == (found[row["id"]]["split"], found[row["id"]].get("label"))


def test_beam_reads_the_shards(rsna_dataset):
    with beam.Pipeline(FnApiRunner()) as pipeline:
        payloads = pipeline | beam.io.ReadFromTFRecord(str(rsna_dataset / "*.tfrec.gz"))
        ids = payloads | beam.Map(lambda payload: decode_example(payload)["id"][0].decode())
        assert_that(ids, equal_to([row["id"] for row in index(rsna_dataset)]))


def test_the_tfrecord_package_and_gzip_read_the_shards(rsna_dataset):
    paths = [str(rsna_dataset / shard.path) for shard in Manifest.read(str(rsna_dataset)).shards]
    expected = list(tf.data.TFRecordDataset(paths, "GZIP").as_numpy_iterator())
    assert len(expected) == 108
    with gzip.open(io.BytesIO(b"".join(Path(path).read_bytes() for path in paths))) as file:
        assert list(read_records(file)) == expected
    # The package cannot share a process with TensorFlow, since both define `tensorflow.Example`.
    script = """import sys, tfrecord
for path in sys.argv[1:]:
    for view in tfrecord.tfrecord_iterator(path, compression_type="gzip"):
        print(view.hex())"""
    printed = subprocess.run([sys.executable, "-c", script, *paths], capture_output=True, text=True, check=True).stdout
    assert list(map(bytes.fromhex, printed.split())) == expected


def flip_a_bit(path, rows):
    content = bytearray(path.read_bytes())
    content[rows[3]["offset"] + 500] ^= 4
    path.write_bytes(content)


DAMAGE = {
    "flipped bit": flip_a_bit,
    "missing": lambda path, rows: path.unlink(),
    "cut between members": lambda path, rows: path.write_bytes(path.read_bytes()[: rows[5]["offset"]]),
    "cut inside a record": lambda path, rows: path.write_bytes(path.read_bytes()[:-100]),
    "cut to 12 bytes": lambda path, rows: path.write_bytes(path.read_bytes()[:12]),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_every_reader_names_a_damaged_shard(dataset, rsna_model, tmp_path, damage):
    rows = index(dataset)
    DAMAGE[damage](dataset / rows[0]["shard"], rows)
    for command in (
        lambda: scanshard.verify(dataset),
        lambda: scanshard.train(dataset, tmp_path / "model", epochs=1),
        lambda: scanshard.predict(rsna_model, dataset, tmp_path / "out", split="train"),
    ):
        with pytest.raises(ScanshardError, match=rows[0]["shard"]):
            command()


@pytest.mark.parametrize("name", ["index.parquet", "rejects.jsonl", "manifest.json"])
def test_verify_names_other_damaged_files(dataset, name):
    assert scanshard.verify(dataset).inputs.written == 108
    (dataset / name).write_text("damaged\n")
    with pytest.raises(ScanshardError, match=name):
        scanshard.verify(dataset)


def test_an_unfinished_dataset_is_refused(dataset, rsna_model, tmp_path):
    (dataset / "manifest.json").unlink()
    for command in (
        scanshard.verify,
        scanshard.load,
        lambda path: scanshard.train(path, tmp_path / "m"),
        lambda path: scanshard.predict(rsna_model, path, tmp_path / "p"),
    ):
        with pytest.raises(ScanshardError, match="unfinished dataset"):
            command(dataset)


def test_a_newer_format_is_refused(dataset):
    (dataset / "manifest.json").write_text(json.dumps({"format_version": 4, "all": "different"}))
    with pytest.raises(ScanshardError, match=r"format version 4.*Upgrade"):
        scanshard.verify(dataset)


@pytest.mark.parametrize("path", ["../train-00000-1.tfrec.gz", "/etc/passwd", "gs://other/train-00000-1.tfrec.gz"])
def test_a_shard_path_cannot_leave_the_folder(dataset, path):
    described = manifest(dataset)
    described["splits"]["train"]["shards"][0]["path"] = path
    (dataset / "manifest.json").write_text(json.dumps(described))
    with pytest.raises(ScanshardError, match="inside the dataset's folder"):
        scanshard.load(dataset)


@given(st.data())
def test_a_mangled_manifest_is_read_or_refused_plainly(rsna_dataset, tmp_path_factory, data):
    described = node = manifest(rsna_dataset)
    while True:
        key = data.draw(st.sampled_from(list(node) if isinstance(node, dict) else range(len(node))))
        if not (isinstance(node[key], dict | list) and node[key] and data.draw(st.booleans())):
            break
        node = node[key]
    node[key] = data.draw(st.sampled_from([None, -1, 1.5, "x", [], {}, [[]], 10**30]))
    folder = tmp_path_factory.getbasetemp()
    (folder / "manifest.json").write_text(json.dumps(described))
    try:
        outcome = Manifest.read(str(folder)).kind
    except ScanshardError as error:
        outcome = str(error)
    assert outcome in ("rsna", "x") or "manifest.json" in outcome


def test_inspect(rsna_dataset):
    assert scanshard.inspect(rsna_dataset) == manifest(rsna_dataset) | {"warnings": []}
    id, record = next(iter(records(rsna_dataset).items()))
    shown = scanshard.inspect(rsna_dataset, id=id)
    assert (shown["label"], shown["image"]["max"]) == (record["label"], record["pixels"].max())
    with pytest.raises(ScanshardError, match="no record 'nope'"):
        scanshard.inspect(rsna_dataset, id="nope")
