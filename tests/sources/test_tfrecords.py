import base64
import shutil

import numpy as np
import pytest
import tensorflow as tf

import scanshard
from scanshard import ScanshardError
from scanshard.sources import tfrecords
from tests.support import (
    convert,
    index,
    noise,
    probabilities,
    read_csv,
    records,
    rejects,
    write_flower_records,
    write_tfrecords,
)


def payloads(paths, compression="GZIP"):
    return sorted(tf.data.TFRecordDataset(sorted(map(str, paths)), compression).as_numpy_iterator())


def test_the_rsna_layout_is_split_by_study_and_trains(tmp_path):
    slices = {f"image{number}": noise((16, 16), number).astype(np.float64) - 1024 for number in range(40)}
    examples = [
        {
            "image_raw": pixels.tobytes(),
            "height": 16,
            "width": 16,
            "study_id": base64.b64encode(f"study{number % 10}".encode()),
            "img_name": base64.b64encode(f"{name}.dcm".encode()),
            "pred_label": number // 20,
        }
        for number, (name, pixels) in enumerate(slices.items())
    ]
    write_tfrecords(tmp_path / "in/negative.tfrec", examples[:20], "GZIP")
    write_tfrecords(tmp_path / "in/positive.gz", examples[20:])  # plain, whatever its name says
    convert("tfrecords", tmp_path / "in", tmp_path / "d")
    found = records(tmp_path / "d")
    for number, (name, pixels) in enumerate(slices.items()):
        np.testing.assert_array_equal(found[name]["pixels"][..., 0], pixels)
        assert (found[name]["dtype"], found[name]["label"]) == (b"int16", number // 20)
    assert len({(row["study"], row["split"]) for row in index(tmp_path / "d")}) == 10
    assert scanshard.verify(tmp_path / "d").splits["validation"].records == 8
    assert scanshard.train(tmp_path / "d", tmp_path / "m", epochs=1).preprocessing.windows
    for flips in (False, True):
        scanshard.predict(tmp_path / "m", tmp_path / "d", tmp_path / str(flips), flips=flips)
    assert probabilities(tmp_path / "True") == probabilities(tmp_path / "False")
    assert scanshard.verify(tmp_path / "d").record_schema.input.flips == "none"


def test_many_one_tile_files_become_a_few_shards_and_train(tmp_path):
    for number in range(300):
        tile, mask = (noise((16, 16, 3), number, 256, np.uint8), noise((16, 16), number) > 2000 - 900 * (number % 2))
        sizes = (
            {"height": 16, "width": 16, "num_channels": 3}
            if number % 3
            else {"tile_x_anchor": number, "tile_y_anchor": 0, "label": 1}
        )
        write_tfrecords(
            tmp_path / f"in/{number % 5}f6ecfcdf/{number}.tfrecords",
            [{"img_bytes": tile.tobytes(), "mask": mask.tobytes(), **sizes}],
            "GZIP",
        )
    written = convert("tfrecords", tmp_path / "in", tmp_path / "d", shard_mb=0.1)
    last = records(tmp_path / "d")["4f6ecfcdf/299.tfrecords#0"]
    assert (last["image"], last["mask"], last["label"]) == (tile.tobytes(), mask.tobytes(), 1)
    assert (len(written.shards), written.splits["validation"].groups) == (4, 1)
    assert scanshard.train(tmp_path / "d", tmp_path / "m", epochs=1).model == "unet"
    assert len(scanshard.predict(tmp_path / "m", tmp_path / "d", tmp_path / "p")["dice_per_slide"]) == 60


def test_flower_shards_train_directly(tmp_path):
    written = convert("tfrecords", write_flower_records(tmp_path / "in"), tmp_path / "d")
    assert {name: split.records for name, split in written.splits.items()} == {"train": 18, "validation": 6, "test": 4}
    scanshard.train(tmp_path / "d", tmp_path / "m", epochs=15)
    scanshard.predict(tmp_path / "m", tmp_path / "d", tmp_path / "p")
    assert read_csv(tmp_path / "p/submission.csv") == [
        {"id": f"0000{number}e001", "label": str(number % 3)} for number in range(4)
    ]


def test_a_file_is_read_once_for_each_split_and_not_for_each_record(tmp_path, monkeypatch):
    source, read, own = write_flower_records(tmp_path / "in"), [], tfrecords.TFRecordsSource.read
    monkeypatch.setattr(
        tfrecords.TFRecordsSource, "read", lambda self, item: read.append(item.records) or own(self, item)
    )
    written = convert("tfrecords", source / "train", tmp_path / "d")
    assert sorted(read) == sorted(2 * [split.records for split in written.splits.values()])  # on trial, and for good
    assert all(row["label"] == int(row["id"].partition("#")[2]) % 3 for row in index(tmp_path / "d"))


def test_a_huge_file_of_other_records_is_cut_up_byte_for_byte(tmp_path):
    (tmp_path / "in").mkdir()
    with tf.io.TFRecordWriter(str(tmp_path / "in/blobs")) as writer:
        for number in range(500):
            writer.write(np.random.default_rng(number).bytes(1000))
    shards = convert("tfrecords", tmp_path / "in", tmp_path / "d", shard_mb=0.05).shards
    assert sum(abs(shard.bytes - 50_000) > 5000 for shard in shards) <= 1
    assert payloads((tmp_path / "d").glob("*.gz")) == payloads([tmp_path / "in/blobs"], "")
    assert scanshard.verify(tmp_path / "d").inputs.written == 1
    with pytest.raises(ScanshardError, match="your own parser"):
        scanshard.train(tmp_path / "d", tmp_path / "m")


def test_damaged_files_are_named(tmp_path):
    source = write_flower_records(tmp_path / "in")
    whole = (source / "train/00-32x32-18.tfrec").read_bytes()
    (source / "train/01-32x32-18.tfrec").write_bytes(whole[:-7])
    (source / "train/02-32x32-18.tfrec").write_bytes(whole[: 16 + int.from_bytes(whole[:8], "little")])
    (source / "train/flipped").write_bytes(whole[:99] + bytes([whole[99] ^ 1]) + whole[100:])
    (source / "train/stub.tfrec.gz").write_bytes(write_tfrecords(tmp_path / "z", [{"a": 1}], "GZIP").read_bytes()[:12])
    (source / "README").write_text("Flowers, in shards.")
    with pytest.raises(ScanshardError, match="4 of 7 inputs were rejected"):
        convert("tfrecords", source, tmp_path / "d")
    reasons = [each["reason"] for each in rejects(tmp_path / "d").values()]
    for reason, expected in zip(
        reasons,
        ("not a TFRecord", "inside record 18", "promises 18 records and it holds 1", "record 1 fails", "cut short"),
        strict=True,
    ):
        assert expected in reason
    shutil.copy(tmp_path / "z", source / "other.tfrec")
    with pytest.raises(ScanshardError, match="mixes layouts"):
        convert("tfrecords", source, tmp_path / "d")


def test_the_real_tfrecorder_shards(real, tmp_path):
    source = real / "tfrecords/tfrecorder"
    convert("tfrecords", source, tmp_path)
    for split in ("train", "validation", "test"):
        assert payloads(tmp_path.glob(f"{split}-*.gz")) == payloads(source.glob(f"{split}-*.gz"))
