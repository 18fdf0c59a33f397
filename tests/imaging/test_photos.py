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
from scanshard.imaging.photos import open_photo, read_photo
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
    if container != "png" and (channels, dtype) == (2, np.uint16):
        with pytest.raises(RejectedInput, match="save it as a PNG"):
            read_photo(content, "photo.tif", None)
    else:
        np.testing.assert_array_equal(read_photo(content, "photo.tif", None).pixels, expected)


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
