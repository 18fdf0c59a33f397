"""Cells that look like classes and are not, and classes that look like something else."""

import os
import shutil

import pytest

import scanshard
from scanshard import ScanshardError
from tests.support import convert, index, labels_of, manifest, rejects, stand_ins, write_csv


def labelled(folder, cells, header=("file", "label"), **options):
    names = [f"{number}.png" for number in range(len(cells))]
    table = write_csv(folder / "t.csv", [*[header] * bool(header), *zip(names, cells, strict=True)])
    convert("images", stand_ins(folder / "in", names), folder / "d", labels=table, validation=0, **options)
    return [labels_of(folder / "d")[name] for name in names]


def test_letters_that_could_mean_no_and_true_are_three_classes(tmp_path):
    assert labelled(tmp_path, ["N", "F", "T"]) == ["N", "F", "T"]


@pytest.mark.parametrize("gap", ["nan", "#N/A"])
def test_a_gap_among_words_is_no_class(tmp_path, gap):
    assert labelled(tmp_path, ["cat", gap, "dog"]) == ["cat", None, "dog"]


def test_a_spreadsheets_error_among_fractions_is_named_by_its_line(tmp_path):
    with pytest.raises(ScanshardError, match=r"line 3: '#DIV/0!'"):
        labelled(tmp_path, ["0.25", "#DIV/0!", "0.5"])


def test_a_column_of_rle_is_not_taken_for_classes(tmp_path):
    labelled(tmp_path, ["1 2 7 3 12 1", "-1", "2 2 9 1 14 2"])
    assert manifest(tmp_path / "d")["schema"]["target"]["task"] == "labelmap"


def test_a_table_without_a_header_loses_no_row(tmp_path):
    with pytest.raises(ScanshardError, match="header"):
        labelled(tmp_path, ["1", "0", "1"], header=None)


def test_the_real_table_without_a_header_loses_no_row(real, tmp_path):
    (table,) = (real / "siim-pneumothorax").glob("*.csv")
    convert("dicom", table.parent, tmp_path, labels=table, size=64)
    assert [row["split"] == "test" for row in index(tmp_path)] == [False] * 10


def test_a_folder_whose_name_is_not_utf_8_is_rejected_by_name(tmp_path):
    source = stand_ins(tmp_path / "in", [f"{name}/{number}.png" for name in ("a", "b", "c") for number in (1, 2)])
    os.rename(source / "c", os.fsencode(source) + b"/caf\xe9")
    with pytest.raises(ScanshardError, match="2 of 6 inputs were rejected"):
        convert("images", source, tmp_path / "d")
    assert {each["reason"] for each in rejects(tmp_path / "d").values()} == {"its name is not valid UTF-8; rename it"}
    convert("images", source, tmp_path / "d", max_rejected=0.5)
    assert manifest(tmp_path / "d")["classes"] == ["a", "b"]


def test_a_command_below_such_a_folder_works_or_names_it(tmp_path):
    folder = tmp_path / os.fsdecode(b"caf\xe9")
    table = write_csv(folder / "t.csv", [("file", "label"), ("1.png", "a"), ("2.png", "b")])
    convert("images", stand_ins(folder / "in", ["1.png", "2.png"]), tmp_path / "d", labels=table)
    assert manifest(tmp_path / "d")["classes"] == ["a", "b"]
    for command in (
        lambda: scanshard.convert("images", folder / "in", folder / "new"),
        lambda: scanshard.init(folder / "in", tmp_path / "c.yaml"),
        lambda: scanshard.load(shutil.copytree(tmp_path / "d", folder / "d")),
    ):
        with pytest.raises(ScanshardError, match=r"caf\\xe9/\w+ is not valid UTF-8\. Rename"):
            command()


def test_findings_joined_by_a_bar_are_labels_and_ages_are_doubted(tmp_path):
    assert labelled(tmp_path / "bar", ["a|b", "a", "b"]) == [[1, 1], [1, 0], [0, 1]]
    with pytest.raises(ScanshardError, match="--task regression"):
        labelled(tmp_path / "ages", ["12", "156", "84"])


def test_a_column_of_empty_texts_is_refused(tmp_path):
    write_csv(tmp_path / "t.csv", [("id", "text", "label"), (1, "", 0), (2, " ", 1)])
    with pytest.raises(ScanshardError, match="column 'text' is empty"):
        convert("text", tmp_path / "t.csv", tmp_path / "d", tokenizer="fit")
