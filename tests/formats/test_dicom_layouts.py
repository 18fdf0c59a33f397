"""Rarer layouts of pixels and lookup tables, against the arrays that they were written from."""

import imagecodecs
import numpy as np
import pytest
from pydicom import uid

from scanshard import RejectedInput
from tests.formats.test_dicom_pixels import frames, item, lut, seen
from tests.support import dicom, encapsulated, noise

RAMP = np.arange(4096, dtype=np.uint16).reshape(64, 64)
SYNTAXES = pytest.mark.parametrize(
    "syntax", [uid.ImplicitVRLittleEndian, uid.ExplicitVRLittleEndian, uid.ExplicitVRBigEndian], ids=["im", "le", "be"]
)


def written_as(dataset, syntax):
    dataset.file_meta.TransferSyntaxUID = syntax
    for element in dataset.iterall() if syntax == uid.ExplicitVRBigEndian else ():
        if element.VR == "OW":
            element.value = np.frombuffer(element.value, "<u2").byteswap().tobytes()
    return dataset


def with_palette(indices, descriptor, tables, prefix=""):
    dataset = dicom(indices, "PALETTE COLOR", Modality="US")
    for colour, table in zip(("Red", "Green", "Blue"), tables, strict=True):
        dataset.add_new(f"{colour}PaletteColorLookupTableDescriptor", "US", descriptor)
        dataset.add_new(f"{prefix}{colour}PaletteColorLookupTableData", "OW", table.tobytes() + bytes(table.nbytes % 2))
    return dataset


@pytest.mark.parametrize("signed", [False, True])
@pytest.mark.parametrize("shift", [4, 0], ids=["true", "misstated"])
def test_a_high_bit_at_the_top_of_the_word(signed, shift):
    values = RAMP.astype(np.int16) - 2048 if signed else RAMP
    (frame,) = frames(dicom(values << shift, Modality="MR", BitsStored=12, HighBit=15))
    np.testing.assert_array_equal(frame.pixels[..., 0], values)


@pytest.mark.parametrize("by_halves", [True, False], ids=["as DCMTK", "whole"])
def test_32_bits_in_big_endian(by_halves):
    values = RAMP.astype(np.uint32) * 70
    content = values.view("<u2").byteswap() if by_halves else values.byteswap()
    dataset = dicom(RAMP, Modality="MR", BitsAllocated=32, BitsStored=32, HighBit=31, PixelData=content.tobytes())
    dataset.file_meta.TransferSyntaxUID = uid.ExplicitVRBigEndian
    np.testing.assert_array_equal(frames(dataset)[0].pixels[..., 0], values)


def test_frames_of_single_bits_that_start_within_a_byte():
    bits = noise((3, 5, 7), high=2, dtype=np.uint8)
    packed = np.packbits(bits, bitorder="little").tobytes()
    found = frames(dicom(bits, bits=1, Modality="OT", BitsAllocated=1, PixelData=packed))
    np.testing.assert_array_equal([frame.pixels[..., 0] for frame in found], bits)


@pytest.mark.parametrize("pixel_pair", [[90, 90, 111, 206], [90, 111, 206] * 2], ids=["subsampled", "whole"])
def test_a_cine_loop_of_uncompressed_ybr_422(pixel_pair):
    dataset = dicom(np.zeros((3, 4, 4, 3), np.uint8), "RGB", Modality="US", PhotometricInterpretation="YBR_FULL_422")
    dataset.PixelData = bytes(pixel_pair * 24)
    np.testing.assert_allclose(
        [frame.pixels for frame in frames(dataset)], np.full((3, 4, 4, 3), [200, 40, 60]), atol=1
    )


def test_adobes_marker_says_that_a_jpeg_holds_chroma():
    red = np.full((16, 16, 3), [200, 40, 60], np.uint8)
    stream = imagecodecs.jpeg8_encode(red, 95, subsampling="444")
    stream = stream[:2] + b"\xff\xee\0\x0eAdobe\0\x64\0\0\0\0\x01" + stream[20:]  # in place of JFIF's
    (frame,) = frames(encapsulated(dicom(red, "RGB", Modality="XC"), uid.JPEGBaseline8Bit, stream))
    np.testing.assert_allclose(frame.pixels, red, atol=3)


def test_deep_ybr_is_refused_by_name():
    with pytest.raises(RejectedInput, match="YBR_FULL in 16 bits, is not supported; convert it to RGB"):
        frames(dicom(noise((4, 4, 3)), "YBR_FULL", Modality="XC"))


@SYNTAXES
@pytest.mark.parametrize("count", [255, 4096])
@pytest.mark.parametrize(
    ("declared", "white", "dtype"), [(8, 255, "u1"), (8, 255, "<u2"), (16, 255, "<u2"), (16, 65535, "<u2")]
)
def test_each_form_of_palette(syntax, count, declared, white, dtype):
    tables = noise((3, count), high=white + 1, dtype=dtype)
    (frame,) = frames(written_as(with_palette(RAMP, [count, 20, declared], tables), syntax))
    np.testing.assert_array_equal(frame.pixels, tables.T[np.clip(RAMP.astype(int) - 20, 0, count - 1)])
    assert frame.display.high == white


@SYNTAXES
@pytest.mark.parametrize(
    ("bits", "dtype", "offset"), [(16, "<u2", [6, 0]), (8, "<u2", [6, 0]), (8, "u1", [3, 0, 0, 0])]
)
def test_a_segmented_palette_with_each_kind_of_segment(syntax, bits, dtype, offset):
    segments = np.array([0, 1, 0, 1, 2, 100, 0, 1, 200, 2, 1, *offset], dtype)
    dataset = with_palette(np.arange(6, dtype=np.uint16)[None], [6, 0, bits], [segments] * 3, "Segmented")
    assert frames(written_as(dataset, syntax))[0].pixels[0, :, 1].tolist() == [0, 50, 100, 200, 150, 100]


@SYNTAXES
def test_a_modality_table_of_packed_bytes(syntax):
    table, entry = noise(4096, high=256, dtype=np.uint8), item()
    entry.add_new("LUTDescriptor", "US", [4096, 0, 8])
    entry.add_new("LUTData", "OW", table.tobytes())
    (frame,) = frames(written_as(dicom(RAMP, Modality="DX", ModalityLUTSequence=[entry]), syntax))
    np.testing.assert_array_equal(frame.pixels[..., 0], table[RAMP])


def test_what_a_model_is_shown(tmp_path):
    signed, line, few = RAMP.astype(np.int16) - 2048, np.arange(4096), (RAMP >> 6).astype(np.uint8)

    def voi(first):
        return {"Modality": "DX", "VOILUTSequence": lut(first % 2**16, line, bits=12)}

    cases = {
        "negative slope": (dicom(4095 - RAMP, RescaleSlope=-1, RescaleIntercept=0, **voi(-4095)), RAMP / 4095),
        "raised by a rescale": (dicom(signed, RescaleSlope=1, RescaleIntercept=42048, **voi(40000)), RAMP / 4095),
        "raised by a table": (dicom(signed, ModalityLUTSequence=lut(63488, line + 40000), **voi(40000)), RAMP / 4095),
        "15 bits of 16": (dicom(RAMP, Modality="DX", VOILUTSequence=lut(0, line * 32767 // 4095)), RAMP / 4095),
        "threshold": (dicom(RAMP, Modality="OT", WindowCenter=2000, WindowWidth=1), RAMP >= 2000),
        "six bits": (dicom(few, bits=6, Modality="OT"), few / 63),
        "one bit": (dicom(few >> 5, bits=1, Modality="OT"), few >> 5),
    }
    images = seen(tmp_path, {name: dataset for name, (dataset, _) in cases.items()})
    for name, (_, expected) in cases.items():
        np.testing.assert_allclose(images[name][..., 0], expected, atol=1e-3, err_msg=name)
