"""`scanshard.read` gives what `load` gives, without TensorFlow, to any number of processes."""

import multiprocessing
import pickle
import shutil
import subprocess
import sys
from collections import Counter

import hypothesis
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import scanshard
from scanshard.feeding.images import ImagePreprocessing
from scanshard.feeding.stored import Stored
from scanshard.fields.image import Image
from scanshard.fields.mask import Mask
from scanshard.formats.records.example import decode_example, encode_example
from scanshard.support import storage
from tests.support import ROOT, assert_read_equals_load, convert


@pytest.fixture(scope="module")
def packed(rsna_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("packed")
    convert("rsna", rsna_folder, folder, encoding="packed", shard_mb=0.03, validation=0.25)
    return folder


def ids(examples):
    return [example["id"] for example in examples]


@settings(max_examples=60)
@given(st.integers(0, 10**6))
@hypothesis.example(4025)  # unsigned CT with padding
def test_numpy_preprocesses_as_tensorflow_does(seed):
    import tensorflow as tf

    from scanshard.feeding.arrays import present

    random = np.random.default_rng(seed)
    dtype, planes = str(random.choice(["uint8", "int16", "uint16", "int32", "float64"])), int(random.choice([1, 3]))
    height, width, side = random.integers(1, 40, 3).tolist()
    pixels = random.uniform(-1500 * (dtype[0] != "u"), 255 if dtype == "uint8" else 900, (height, width, planes))
    pixels[0, 0] = np.nan if dtype == "float64" else 0
    is_ct, inverted, has_window, has_padding, has_curve, is_resized = random.random(6) < 0.5
    features = {"id": "x", "hounsfield": int(is_ct), "inverted": int(inverted)}
    features |= Image.encode(pixels.astype(dtype))[0] | Mask.encode(random.integers(0, 2, (height, width)))[0]
    features |= {"window": (10.0, 200.5)} if has_window else {}
    features |= {"padding": (-1400.0, float(random.choice([-1100, 50])))} if has_padding else {}
    features |= {"window_curve": np.sort(random.random(9))} if (has_curve := has_curve and not is_ct) else {}
    colour, windows = planes == 3 or random.random() < 0.3, [(40, 400), (-600, 1500), (300, 600)] * int(is_ct)
    size = {"height": side, "width": side} if is_resized else {"height": height, "width": width}
    channels = 3 if colour or is_ct else 1
    form = ImagePreprocessing(**size, planes=3 if colour else 1, colour=colour, windows=windows, channels=channels)
    stored = Stored(frozenset([("raw", dtype)]), frozenset([pixels.shape]), bool(has_curve), Mask())
    record = encode_example(features)
    expected = form.tensors(record, stored)
    found = form.example(decode_example(record), stored)
    np.testing.assert_allclose(found["image"], present(expected["inputs"], tf), atol=1e-6, strict=True)
    np.testing.assert_array_equal(found["mask"], expected["mask"], strict=True)


@pytest.mark.parametrize("options", [{}, {"size": 21, "window": "lung,40/400"}])
def test_read_equals_load(packed, options):
    assert_read_equals_load(packed, "validation", **options)


@pytest.mark.parametrize("kind", ["dicom", "rsna", "images", "hubmap", "text"])
def test_the_first_releases_datasets_read_as_they_load(kind):
    assert_read_equals_load(ROOT / "tests/stored/version-1" / kind / "dataset", "train")


def test_raw_values_are_the_same_in_every_encoding(packed, rsna_dataset):
    plain = {example["id"]: example["image"] for example in scanshard.read(rsna_dataset, raw=True)}
    for example in scanshard.read(packed, raw=True):
        np.testing.assert_array_equal(example["image"], plain.pop(example["id"]), strict=True)
        assert example["image"].dtype == np.int16
        assert example["image"].flags.writeable
    assert not plain


def test_it_is_a_sequence_with_the_indexs_columns(packed):
    data = scanshard.read(packed)
    everything = ids(data)
    assert [id.decode() for id in everything] == data.column("id").tolist()
    assert [example["label"] for example in data[3::2]] == data[3::2].column("label").tolist()
    assert ids([data[-1], data[np.int64(2)]]) == [everything[-1], everything[2]]
    assert ids(pickle.loads(pickle.dumps(data[5:9]))) == everything[5:9]
    assert ids(data[::-3].stream(shuffle=False)) == everything[::-3]
    with pytest.raises(IndexError):
        data[len(data)]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"split": "val"}, "has no split 'val'"),
        ({"raw": True, "size": 8}, "takes no size or window"),
        ({"size": (8, 8)}, "Give a whole number"),
    ],
)
def test_mistakes_are_named(packed, arguments, message):
    with pytest.raises(scanshard.ScanshardError, match=message):
        scanshard.read(packed, **arguments)


def test_a_damaged_record_is_named_and_the_others_are_read(packed, tmp_path):
    data = scanshard.read(shutil.copytree(packed, tmp_path / "copy"))
    shard = tmp_path / "copy" / data.column("shard")[0]
    content = bytearray(shard.read_bytes())
    content[200] ^= 1
    shard.write_bytes(content)
    with pytest.raises(scanshard.ScanshardError, match=f"{shard.name} is damaged at byte 0"):
        data[0]
    assert len(ids(data[1:])) == len(data) - 1


def test_a_dataset_that_was_converted_again_is_not_called_damaged(rsna_folder, tmp_path):
    convert("rsna", rsna_folder, tmp_path)
    data = scanshard.read(tmp_path)
    convert("rsna", rsna_folder, tmp_path, encoding="packed", refresh=True)
    with pytest.raises(scanshard.ScanshardError, match="Open it again"):
        data[3]


@settings(max_examples=15)
@given(st.integers(1, 7), st.integers(0, 99), st.booleans(), st.booleans())
def test_ranks_share_each_pass(packed, ranks, seed, shuffle, even):
    data = scanshard.read(packed, raw=True)
    streams = [data.stream(shuffle=shuffle, seed=seed, rank=rank, world_size=ranks, even=even) for rank in range(ranks)]
    first, second = ([ids(stream) for stream in streams] for _ in range(2))
    assert [len(stream) for stream in streams] == list(map(len, first))
    seen = Counter(id for own in first for id in own)
    assert set(seen.values()) == {1}
    assert len(seen) == len(data) - even * (len(data) % ranks)
    assert max(map(len, first)) - min(map(len, first)) <= (not even)
    assert (first != second) == shuffle
    assert list(map(set, first)) == list(map(set, second))  # so ranks in different epochs lose nothing
    streams[0].set_epoch(0)
    assert ids(streams[0]) == first[0]


def test_it_imports_no_tensorflow_and_no_beam(packed):
    script = (
        "import sys, scanshard; data = scanshard.read(sys.argv[1]); data[0]; list(data.stream()); print(*sys.modules)"
    )
    loaded = subprocess.run([sys.executable, "-c", script, packed], capture_output=True, text=True, check=True).stdout
    assert not {"tensorflow", "keras", "jax", "apache_beam", "torch"} & set(loaded.split())


def test_forked_workers_read_a_bucket(gcs, packed):
    storage.copy_folder(str(packed), "gs://bucket/packed")
    data, local = scanshard.read("gs://bucket/packed"), scanshard.read(packed)
    with multiprocessing.get_context("fork").Pool(2) as pool:
        halves = pool.map_async(ids, [data[::2], data[1::2]]).get(120)
    assert halves == [ids(local[::2]), ids(local[1::2])]
    assert ids(data.stream(seed=3)) == ids(local.stream(seed=3))


def test_grain_takes_it_as_a_source(packed):
    import grain

    data = scanshard.read(packed, size=8)
    batches = list(grain.MapDataset.source(data).shuffle(seed=0).batch(4).to_iter_dataset())
    assert batches[0]["image"].shape == (4, 8, 8, 1)
    assert sorted(id for batch in batches for id in batch["id"]) == sorted(ids(data))


def test_several_splits_and_windows_may_be_lists(packed):
    both = scanshard.read(packed, ["validation", "train"], window=["lung", "pe"])
    apart = [id for split in ("validation", "train") for id in ids(scanshard.read(packed, split))]
    assert ids(both) == [id.encode() for id in both.column("id")] == ids(both.stream(shuffle=False)) == apart
    assert both[0]["image"].shape[-1] == 2
    assert sorted(each["id"].numpy() for each in scanshard.load(packed, "validation,train")) == sorted(apart)


def test_a_result_in_place_of_its_folder_is_named(packed):
    with pytest.raises(scanshard.ScanshardError, match="A path was expected, and this is a Manifest"):
        scanshard.read(scanshard.verify(packed))
