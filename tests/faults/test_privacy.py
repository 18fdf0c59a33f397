"""What a file says about its patient stays out of a dataset, and a user's own files and terminal are left alone."""

import io
import json
import re

import numpy as np
import pytest
from PIL import ExifTags, Image

import scanshard
from scanshard import ScanshardError
from scanshard.shards.dataset import Dataset
from tests.support import cli, convert, noise, records, write_csv, write_photos

NAME = b"Quixote"


def segment(marker, content):
    return bytes([0xFF, marker]) + (len(content) + 2).to_bytes(2) + content


@pytest.mark.parametrize("mode", ["L", "RGB"])
@pytest.mark.parametrize("coding", [{}, {"progressive": True}, {"restart_marker_blocks": 1}, {"keep_rgb": True}])
def test_a_jpeg_loses_its_notes_and_keeps_its_pixels(tmp_path, mode, coding):
    exif, saved = Image.Exif(), io.BytesIO()
    exif[ExifTags.Base.Artist] = NAME.decode()
    exif.get_ifd(ExifTags.IFD.GPSInfo)[ExifTags.GPS.GPSMapDatum] = NAME.decode()
    picture = Image.fromarray(noise((40, 56, 3), high=256, dtype=np.uint8)).convert(mode)
    picture.save(saved, "JPEG", exif=exif, comment=NAME, xmp=NAME, icc_profile=NAME, **coding)
    content = saved.getvalue()
    last_scan = content.rindex(b"\xff\xda")
    thumbnail = segment(0xE0, b"JFXX\0\x10\xff\xd8" + NAME + b"\xff\xd9")
    (tmp_path / "in").mkdir()
    (tmp_path / "in/a.jpg").write_bytes(
        content[:2] + thumbnail + content[2:last_scan] + segment(0xFE, NAME) + content[last_scan:] + NAME
    )
    convert("images", tmp_path / "in", tmp_path / "d")
    stored = records(tmp_path / "d")["a.jpg"]["image"]
    assert NAME not in stored
    assert stored.endswith(content[last_scan:])
    np.testing.assert_array_equal(Image.open(io.BytesIO(stored)), Image.open(saved))


def test_control_characters_in_a_name_do_not_reach_the_terminal(tmp_path):
    write_photos(tmp_path / "in", each=2)
    (tmp_path / "in/\x1b[2Jnotes\r.txt").write_text("hello")
    said = cli("convert", "images", tmp_path / "in", tmp_path / "d").stderr
    assert "\\x1b[2Jnotes\\x0d.txt" in said
    assert "\x1b" not in said


def test_a_report_replaces_only_a_report(tmp_path):
    write_photos(tmp_path / "in", each=2)
    convert("images", tmp_path / "in", tmp_path / "d")
    (own := tmp_path / "dataset.html").write_text("<!doctype html><p>My notes")
    with pytest.raises(ScanshardError, match=r"dataset\.html is not one of Scanshard's reports"):
        scanshard.inspect(tmp_path / "d", html=own)
    assert own.read_text() == "<!doctype html><p>My notes"
    for _ in range(2):
        scanshard.inspect(tmp_path / "d", html=tmp_path / "report.html")


def test_a_fitted_vocabulary_has_no_word_that_only_one_patient_has(tmp_path):
    rows = [
        (
            f"r{at}",
            7741100 + at // 6,
            f"Patient Name{'abcdefgh'[at // 6]}, MRN {7741100 + at // 6}. Exam {at}",
            at // 6 % 2,
        )
        for at in range(48)
    ]
    write_csv(tmp_path / "reports/reports.csv", [("id", "MRN", "text", "label"), *rows])
    convert("text", tmp_path / "reports", tmp_path / "dataset", tokenizer="fit")
    vocabulary = json.loads(Dataset.open(tmp_path / "dataset").attachment("tokenizer.json"))["model"]["vocab"]
    assert "Patient" in vocabulary
    assert not [word for word in vocabulary if re.fullmatch(r"Name\w|77411\d\d", word)]
