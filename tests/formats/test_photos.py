"""Photos of every depth, against the arrays that they were written from."""

import io
import struct
import zlib

import imagecodecs
import numpy as np
import pytest
import tensorflow as tf
import tifffile
from PIL import Image, ImageOps

from scanshard import RejectedInput
from scanshard.formats.photos import open_photo, read_photo
from tests.support import noise


def as_tiff(pixels, **options):
    content = io.BytesIO()
    tifffile.imwrite(content, pixels, **options)
    return content.getvalue()


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
@pytest.mark.parametrize("channels", [1, 2, 3, 4])
@pytest.mark.parametrize("container", ["png", "tiff", "big-endian tiff", "planar tiff"])
def test_no_depth_loses_a_bit(dtype, channels, container):
    white, colours = np.iinfo(dtype).max, 1 if channels < 3 else 3
    pixels = noise((6, 5, channels), high=min(white, 4095) + 1, dtype=dtype)
    pixels[..., colours:] = white
    pixels[0, 0, colours:] = 0
    expected = pixels[..., :colours].copy()
    expected[0, 0] = white if channels > colours else expected[0, 0]
    if container == "png":
        content = imagecodecs.png_encode(pixels.squeeze())
    else:
        is_planar = container == "planar tiff" and channels > 1
        content = as_tiff(
            np.moveaxis(pixels, 2, 0) if is_planar else pixels.squeeze(),
            photometric="rgb" if colours == 3 else "minisblack",
            planarconfig="separate" if is_planar else "contig" if channels > 1 else None,
            extrasamples=["unassalpha"] * (channels - colours) or None,
            byteorder=">" if "big" in container else "<",
        )
    np.testing.assert_array_equal(read_photo(content, "photo.tif", None).pixels, expected)


@pytest.mark.parametrize("dtype", ["u1", "u2", "u4", "i1", "i2", "i4", "f2", "f4", "f8"])
@pytest.mark.parametrize("shape", [(6, 5), (6, 5, 3)], ids=["grey", "rgb"])
@pytest.mark.parametrize(
    "layout", [{}, {"byteorder": ">", "compression": "lzw"}, {"byteorder": ">", "bigtiff": True}], ids=str
)
def test_every_type_of_tiff_sample_keeps_its_value(dtype, shape, layout):
    pixels = (
        np.random.default_rng(0).normal(size=shape).astype(dtype) if "f" in dtype else noise(shape, 0, 2**32, dtype)
    )
    content = as_tiff(pixels, **layout)
    assert open_photo(content, "a.tif").size == (5, 6)
    np.testing.assert_array_equal(read_photo(content, "a.tif", None).pixels, np.atleast_3d(pixels))


@pytest.mark.parametrize(
    ("pixel", "dtype", "options", "expected"),
    [
        ([1000, 2000, 0, 13107], "u2", {"photometric": "rgb", "extrasamples": [1]}, [53428, 54428, 52428]),
        ([10, 51], "u1", {"photometric": "minisblack", "extrasamples": [1]}, [214]),
        ([1, 65535, 65530, 0], "u2", {"photometric": "separated"}, [65534, 0, 5]),
        ([0.25], "f4", {"photometric": "miniswhite"}, [-0.25]),
        ([1], "u1", {"colormap": np.full((3, 256), 200, np.uint16)}, [200] * 3),
        ([1], "u1", {"colormap": np.tile(np.arange(256, dtype=np.uint16) * 16, (3, 1))}, [16] * 3),
    ],
    ids=["premultiplied", "premultiplied grey", "cmyk", "float white", "8-bit map", "12-bit map"],
)
def test_other_colour_models_of_tiff(pixel, dtype, options, expected):
    content = as_tiff(np.full((6, 5, len(pixel)), pixel, dtype).squeeze(), **options)
    assert read_photo(content, "a.tif", None).pixels[0, 0].tolist() == expected


def test_a_tiff_that_would_be_read_in_part_is_refused():
    pixels = noise((3, 6, 5))
    sparse = io.BytesIO(as_tiff(pixels[0], rowsperstrip=3))
    with tifffile.TiffFile(sparse) as file:
        file.pages[0].tags["StripOffsets"].overwrite((file.pages[0].dataoffsets[0], 0))
    raw = io.BytesIO()
    with tifffile.TiffWriter(raw) as file:
        file.write(pixels[0, :2, :2], subfiletype=1, subifds=1)
        file.write(pixels[0])
    for message, content in {
        "3 planes of grey": as_tiff(pixels, photometric="minisblack", planarconfig="separate", compression="lzw"),
        "several frames": as_tiff(pixels, imagej=True, truncate=True),
        "strips or tiles are absent": sparse.getvalue(),
        "only a preview": raw.getvalue(),
        "CIELAB, 3 samples of uint16": as_tiff(noise((6, 5, 3)), photometric="cielab"),
    }.items():
        with pytest.raises(RejectedInput, match=message):
            read_photo(content, "a.tif", None)


@pytest.mark.parametrize(
    ("depth", "row", "expected"),
    [(2, b"\x18", [0, 255, 170]), (4, b"\x01\x20", [0, 255, 34]), (16, b"\0\0\0\1\0\2", [0, 65535, 2])],
)
def test_the_transparent_shade_of_a_grey_png(depth, row, expected):
    header = struct.pack(">IIBBxxx", 3, 1, depth, 0)
    chunks = b"IHDR" + header, b"tRNS\0\1", b"IDAT" + zlib.compress(b"\0" + row), b"IEND"
    content = b"\x89PNG\r\n\x1a\n" + b"".join((len(c) - 4).to_bytes(4) + c + zlib.crc32(c).to_bytes(4) for c in chunks)
    assert read_photo(content, "a.png", None).pixels.ravel().tolist() == expected


def test_a_jpeg_that_tensorflow_cannot_decode_is_not_stored_as_one():
    pixels = noise((6, 5, 3), high=256, dtype=np.uint8)
    photo = read_photo(imagecodecs.jpeg8_encode(pixels, lossless=True), "a.jpg", None)
    assert photo.jpeg is None
    np.testing.assert_array_equal(photo.pixels, pixels)
    with pytest.raises(RejectedInput, match="JPEG of 12 bits"):
        read_photo(imagecodecs.jpeg8_encode(noise(), bitspersample=12), "a.jpg", None)


@pytest.mark.parametrize("ending", [b"\xff\xd9", bytes(9000)], ids=["end marker", "zeros"])
def test_the_missing_half_of_a_jpeg_is_not_invented(ending):
    content = imagecodecs.jpeg8_encode(noise((64, 64, 3), high=256, dtype=np.uint8))
    with pytest.raises(RejectedInput, match="truncated"):
        read_photo(content[: len(content) // 2] + ending, "a.jpg", None)


@pytest.mark.parametrize(
    "options", [{}, {"optimize": True}, {"progressive": True}, {"restart_marker_rows": 1}], ids=str
)
def test_a_jpeg_that_is_truly_grey_is_kept(options):
    content = io.BytesIO()
    Image.new("RGB", (400, 400), (128, 128, 128)).save(content, "JPEG", **options)
    assert read_photo(content.getvalue(), "a.jpg", None).jpeg == content.getvalue()


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_white_as_zero_is_turned_round(dtype):
    pixels = noise((6, 5), high=256, dtype=dtype)
    found = read_photo(as_tiff(pixels, photometric="miniswhite"), "photo", None).pixels
    np.testing.assert_array_equal(found[..., 0], np.iinfo(dtype).max - pixels)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_deep_pictures_are_turned_as_others_are(orientation):
    pixels, turned = noise((6, 5, 3), high=256), [(274, "H", 1, orientation, True)]
    shallow = ImageOps.exif_transpose(Image.open(io.BytesIO(as_tiff(pixels.astype(np.uint8), extratags=turned))))
    np.testing.assert_array_equal(read_photo(as_tiff(pixels, extratags=turned), "photo", None).pixels, shallow)


def test_a_png_with_a_large_colour_profile():
    pixels = noise((6, 5, 3), high=256, dtype=np.uint8)
    plain, chunk = imagecodecs.png_encode(pixels), b"iCCPname\0\0" + zlib.compress(bytes(1_600_000))
    content = plain[:33] + struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) + plain[33:]
    np.testing.assert_array_equal(read_photo(content, "a.png", None).pixels, pixels)


def test_what_is_stored_of_a_jpeg_without_its_end_can_be_decoded():
    content = imagecodecs.jpeg8_encode(np.full((32, 32, 3), 90, np.uint8))[:-2] + bytes(range(1, 200))
    np.testing.assert_allclose(tf.io.decode_jpeg(read_photo(content, "a.jpg", None).jpeg), 90, atol=2)


def test_the_stated_limit_applies_and_pillows_own_is_left_as_it_was():
    before, content = Image.MAX_IMAGE_PIXELS, imagecodecs.png_encode(np.zeros((14_200, 14_200), np.uint8), 1)
    assert open_photo(content, "a.png").size == (14_200, 14_200)
    assert before == Image.MAX_IMAGE_PIXELS
