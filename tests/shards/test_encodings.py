"""`--encoding`: what is stored decodes to the source's pixels, in stock libraries too."""

import io

import imagecodecs
import numpy as np
import PIL.ExifTags
import PIL.Image
import PIL.ImageOps
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import scanshard
from scanshard import ScanshardError
from scanshard.commands.synthetic.slides import tissue_field
from scanshard.formats.packing import pack, unpack
from scanshard.formats.records.example import decode_example
from scanshard.shards.dataset import Dataset
from scanshard.support.config.file import read_config
from tests.support import (
    assert_read_equals_load,
    convert,
    dicom,
    index,
    manifest,
    naive_rle,
    noise,
    save,
    write_csv,
    write_photos,
)


def stored(folder):
    return {
        example["id"].decode(): example
        for split in manifest(folder)["splits"]
        for example in scanshard.read(folder, split, raw=True)
    }


def image_bytes(folder):
    data = Dataset.open(folder)
    return {row["id"]: decode_example(data.payload(row))["image"][0] for row in index(folder)}


def assert_same_pixels(first, second):
    first, second = stored(first), stored(second)
    assert first.keys() == second.keys()
    for id, example in first.items():
        np.testing.assert_array_equal(example["image"], second[id]["image"], strict=True, err_msg=id)


INTEGERS = arrays.integer_dtypes() | arrays.unsigned_integer_dtypes()


@given(arrays.arrays(INTEGERS, arrays.array_shapes(min_dims=3, max_dims=4, max_side=20)), st.booleans())
def test_packing_loses_nothing_and_is_the_documented_format(pixels, is_flipped):
    pixels = pixels[..., ::-1, :] if is_flipped else pixels
    content = pack(pixels)
    np.testing.assert_array_equal(unpack(content, pixels.dtype, pixels.shape), pixels)
    planes = np.frombuffer(content, np.int8).reshape(-1, *pixels.shape).astype(object)
    sums = sum(plane * 256**number for number, plane in enumerate(planes)).cumsum(axis=-3)
    assert not ((sums - pixels.astype(object)) % 256**pixels.itemsize).any()


def test_packed_equals_raw_on_every_conformance_file(real, tmp_path):
    for encoding in ("raw", "packed"):
        convert(
            "dicom", real / "dicom-conformance", tmp_path / encoding, encoding=encoding, max_rejected=1, task="none"
        )
    assert_same_pixels(tmp_path / "raw", tmp_path / "packed")
    assert all(row["encoding"] == "packed" for row in index(tmp_path / "packed") if "int" in row["dtype"])
    assert_read_equals_load(tmp_path / "packed", "test", size=48)


def test_a_fractional_rescale_is_packed_exactly(tmp_path):
    for name, slope, high in (("tenth", "0.1", 4000), ("half", "0.5", 4000), ("wide", "0.1", 65_000), ("one", 1, 99)):
        save(
            dicom(noise(high=high), Modality="PT", RescaleSlope=slope, RescaleIntercept=-3), tmp_path / f"in/{name}.dcm"
        )
    convert("dicom", tmp_path / "in", tmp_path / "raw")
    convert("dicom", tmp_path / "in", tmp_path / "packed", encoding="packed")
    assert_same_pixels(tmp_path / "raw", tmp_path / "packed")
    assert {row["id"][:-4]: (row["encoding"], row["dtype"]) for row in index(tmp_path / "packed")} == {
        "tenth": ("packed", "float64"),
        "half": ("packed", "float32"),
        "wide": ("raw", "float64"),
        "one": ("packed", "int16"),
    }
    assert_read_equals_load(tmp_path / "packed", "test")
    assert scanshard.inspect(tmp_path / "packed", id="tenth.dcm")["rescale"] == [0.1, -3]


def test_a_model_knows_its_records_in_another_encoding(rsna_folder, rsna_dataset, tmp_path):
    convert("rsna", rsna_folder, tmp_path, encoding="packed")
    digests = [{row["id"]: row["digest"] for row in index(folder)} for folder in (rsna_dataset, tmp_path)]
    assert digests[0] == digests[1]


def test_photos_keep_their_own_jpeg_and_deep_ones_lose_nothing(tmp_path, said):
    picture, folder = tissue_field(np.random.default_rng(0), 64, 80, margin=0)[0], tmp_path / "in"
    folder.mkdir()
    for name, pixels in (("own.jpg", picture), ("plain.png", picture), ("deep.png", noise(high=60_000))):
        imagecodecs.imwrite(folder / name, pixels)
    convert("images", folder, tmp_path / "out", encoding="jpeg", quality=95)
    assert "1 of 3 records are stored without loss" in said()
    assert image_bytes(tmp_path / "out")["own.jpg"] == (folder / "own.jpg").read_bytes()
    found = stored(tmp_path / "out")
    assert 0 < np.abs(found["plain.png"]["image"].astype(int) - picture).mean() < 6
    np.testing.assert_array_equal(found["deep.png"]["image"][..., 0], noise(high=60_000))


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("rsna", {"encoding": "jpeg"}, "Use --encoding packed"),
        ("dicom", {"encoding": "jpeg"}, "Use --encoding packed"),
        ("dicom", {"quality": 50}, "Add --encoding jpeg"),
        ("text", {"encoding": "packed"}, "--encoding is for"),
    ],
)
def test_an_encoding_that_cannot_apply_is_refused(rsna_folder, tmp_path, kind, options, message):
    with pytest.raises(ScanshardError, match=message):
        convert(kind, rsna_folder, tmp_path, **options)


def test_a_jpeg_that_is_turned_or_resized_loses_only_what_was_asked_for(tmp_path):
    picture, exif = PIL.Image.fromarray(tissue_field(np.random.default_rng(0), 64, 80, margin=0)[0]), PIL.Image.Exif()
    exif[PIL.ExifTags.Base.Orientation] = 6
    (tmp_path / "in").mkdir()
    picture.save(tmp_path / "in/turned.jpg", exif=exif)
    PIL.ImageOps.exif_transpose(PIL.Image.open(tmp_path / "in/turned.jpg")).save(tmp_path / "in/same.png")
    for number, options in enumerate(
        [{"encoding": "packed"}, {"encoding": "raw", "size": 32}, {"encoding": "jpeg", "quality": 20}]
    ):
        convert("images", tmp_path / "in", tmp_path / str(number), **options)
        found = stored(tmp_path / str(number))
        np.testing.assert_array_equal(found["turned.jpg"]["image"], found["same.png"]["image"])


LOSSLESS_JPEG = {
    "compression": "jpeg",
    "compressionargs": {"lossless": True, "outcolorspace": "rgb"},
    "subsampling": (1, 1),
}


def test_lossless_jpeg_tiles_are_not_copied_since_tensorflow_cannot_read_them(tmp_path):
    write_slide(tmp_path / "in", **LOSSLESS_JPEG)
    convert("hubmap", tmp_path / "in", tmp_path / "out", tile=64, encoding="jpeg", quality=98)
    assert_read_equals_load(tmp_path / "out", "train")


def write_slide(folder, **how):
    pixels, mask = tissue_field(np.random.default_rng(0), 200, 280, margin=0)
    folder.mkdir(exist_ok=True)
    tifffile.imwrite(folder / "a.tiff", pixels, tile=(64, 64), photometric="rgb", **how)
    write_csv(folder / "train.csv", [("id", "encoding"), ("a", naive_rle(mask))])


@pytest.mark.parametrize("colours", ["ycbcr", "rgb"])
def test_a_slides_own_tiles_are_copied_where_the_grids_agree(tmp_path, colours):
    import tensorflow as tf

    write_slide(tmp_path / "in", compression="jpeg", compressionargs={"outcolorspace": colours})
    for name, options in {"raw": {}, "jpeg": {"encoding": "jpeg"}}.items():
        convert("hubmap", tmp_path / "in", tmp_path / name, tile=64, tiles="all", validation=0, **options)
    raw, jpegs, source = stored(tmp_path / "raw"), image_bytes(tmp_path / "jpeg"), (tmp_path / "in/a.tiff").read_bytes()
    for id, example in stored(tmp_path / "jpeg").items():
        x, y = map(int, id.removeprefix("a/").split("_"))
        is_inside = x + 64 <= 280 and y + 64 <= 200
        assert (jpegs[id][jpegs[id].index(b"\xff\xda") :] in source) == is_inside
        np.testing.assert_array_equal(example["mask"], raw[id]["mask"])
        by_tensorflow = tf.io.decode_jpeg(jpegs[id], dct_method="INTEGER_ACCURATE")
        for decoded in (example["image"], by_tensorflow, PIL.Image.open(io.BytesIO(jpegs[id]))):
            assert np.abs(np.array(decoded, int) - raw[id]["image"]).mean() <= (0 if is_inside else 6)


def test_aperios_tiles_are_copied_with_their_shared_tables(real, tmp_path):
    import openslide

    path = next(path for path in sorted(real.rglob("*.svs")) if tifffile.TiffFile(path).pages[0].compression == 7)
    side = tifffile.TiffFile(path).pages[0].tilewidth
    convert("hubmap", path, tmp_path, tile=side, encoding="jpeg")
    slide, jpegs, source = openslide.OpenSlide(path), image_bytes(tmp_path), path.read_bytes()
    inside = [
        row
        for row in index(tmp_path)
        if row["x"] + side <= row["slide_width"] and row["y"] + side <= row["slide_height"]
    ]
    assert inside
    for row in inside[:20]:
        jpeg, expected = jpegs[row["id"]], slide.read_region((row["x"], row["y"]), 0, (side, side)).convert("RGB")
        assert jpeg[jpeg.index(b"\xff\xda") :] in source
        np.testing.assert_array_equal(PIL.Image.open(io.BytesIO(jpeg)), expected)


def test_init_chooses_jpeg_only_for_what_is_lossy_already(rsna_folder, tmp_path):
    write_slide(tmp_path / "lossy", compression="jpeg")
    write_slide(tmp_path / "lossless", compression="zlib")
    write_slide(tmp_path / "lossless-jpeg", **LOSSLESS_JPEG)
    write_photos(tmp_path / "photos")
    expected = {
        tmp_path / "lossy": "jpeg",
        tmp_path / "lossless": "packed",
        tmp_path / "lossless-jpeg": "packed",
        rsna_folder: "packed",
        tmp_path / "photos": None,
    }
    for source, encoding in expected.items():
        scanshard.init(source, tmp_path / "c.yaml", overwrite=True)
        assert read_config(tmp_path / "c.yaml").convert.encoding == encoding
