import csv
import gzip
import io

import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from scanshard import ScanshardError
from scanshard.formats.tables import clean, read_table, write_table

CLEAN = "file,label\n007,1\ncafé,0\n"
SAVED_AS = {
    "semicolons": CLEAN.replace(",", ";").encode(),
    "tabs": CLEAN.replace(",", "\t").encode(),
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "utf-16 without bom": CLEAN.encode("utf-16-le"),
    "windows": CLEAN.replace("\n", "\r\n").encode("cp1252"),
    "old mac line ends": CLEAN.replace("\n", "\r").encode(),
    "header case and spaces": CLEAN.replace("file,label", " File , LABEL ").encode(),
    "blank rows": ("\n,\n" + CLEAN.replace("\n", "\n\n,\n")).encode(),
    "title": ("Study 12, exported today\n\n" + CLEAN).encode(),
    "excel's separator line": ("sep=;\n" + CLEAN.replace(",", ";")).encode(),
    "trailing separators": CLEAN.replace("\n", ",,\n").encode(),
    "repeated header": CLEAN.replace("café", "file,label\ncafé").encode(),
    "guarded id": CLEAN.replace("007", '"=""007"""').encode(),
    "space before a quote": CLEAN.replace(",1", ', "1"').encode(),
    "decomposed accent": CLEAN.replace("é", "e\u0301").encode(),
    "gzip": gzip.compress(CLEAN.encode()),
}


def read(path, encoding=None):
    table = read_table(str(path), ["file", "label"], encoding)
    return [(clean(cells[table.require("file")]), clean(cells[table.require("label")])) for _, cells in table.rows()]


@pytest.mark.parametrize("variant", SAVED_AS)
def test_a_table_as_people_save_it(tmp_path, variant):
    (tmp_path / "t.csv").write_bytes(SAVED_AS[variant])
    assert read(tmp_path / "t.csv") == [("007", "1"), ("café", "0")]


def test_a_workbook(tmp_path):
    workbook = openpyxl.Workbook()
    for row in (["Labels"], [], ["file", "label"], ["007", 1], ["café", 0]):
        workbook.active.append(row)
    workbook.save(tmp_path / "t.xlsx")
    assert read(tmp_path / "t.xlsx") == [("007", "1"), ("café", "0")]
    workbook.create_sheet("older").append(["file", "label"])
    workbook.save(tmp_path / "t.xlsx")
    with pytest.raises(ScanshardError, match="several filled sheets"):
        read(tmp_path / "t.xlsx")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"file,label\na,1\nb\n", "line 3: 1 cells under a header of 2"),
        (b"file,label\na,b,1\n", "line 2: 3 cells"),
        (b'file,label\n"a,1\nb,0\n', "line 2: its quotes do not pair up"),
        pytest.param(bytes(range(256)), "not text in the encoding utf-8", id="binary"),
        (b"file,label,label\na,1,0\n", "several columns called 'label'"),
        (b"\xd0\xcf\x11\xe0", "old or encrypted Excel"),
        (b"PK\x03\x04junk", "not a readable .xlsx"),
    ],
)
def test_a_doubtful_table_is_refused(tmp_path, content, message):
    (tmp_path / "t.csv").write_bytes(content)
    with pytest.raises(ScanshardError, match=f"t.csv.*{message}"):
        read(tmp_path / "t.csv")


@given(
    st.lists(st.text(st.characters(exclude_characters="\0", exclude_categories=["Cs"])), min_size=1),
    st.sampled_from(",;\t"),
)
def test_any_text_survives(tmp_path_factory, cells, delimiter):
    cells = [*cells, "NA", 'one, "two"\nthree', "1 2 " * 40_000]
    text, path = io.StringIO(), tmp_path_factory.getbasetemp() / "text.csv"
    csv.writer(text, delimiter=delimiter).writerows([("id", "text"), *enumerate(cells)])
    path.write_bytes(text.getvalue().encode())
    assert [row[1] for _, row in read_table(str(path), ["id", "text"]).rows()] == cells


@given(
    st.lists(
        st.sampled_from(
            [b"file", b"label", b",", b";", b'"', b"\n", b"\r", b"\0", b"\xff\xfe", b"\xe9", b"1", b"\x1f\x8b"]
        )
    ).map(b"".join)
)
def test_any_bytes_are_read_or_refused_plainly(tmp_path_factory, content):
    path = tmp_path_factory.getbasetemp() / "fuzz.csv"
    path.write_bytes(content)
    try:
        outcome = read(path)
    except ScanshardError as error:
        outcome = str(error)
    assert isinstance(outcome, list) or "fuzz.csv" in outcome


def test_written_cells_cannot_be_formulas(tmp_path):
    write_table(str(tmp_path / "t.csv"), ["id"], [["=cmd()"], ["@x"], ["-1"], ["-1+2"], ["a=b"]])
    assert (tmp_path / "t.csv").read_text().split() == ["id", "'=cmd()", "'@x", "-1", "'-1+2", "a=b"]


@pytest.mark.parametrize(
    ("encoding", "cells"),
    [
        ("cp1251", ["Спасибо за статью", "перелом левой руки", "без патологии"]),
        ("cp1253", ["Ευχαριστώ για το άρθρο", "κάταγμα στο χέρι", "χωρίς ευρήματα"]),
        ("cp1252", ["bénin", "fêlure du cœur"]),
        ("cp1250", ["kočka", "těžký"]),
        ("cp1250", ["fractură şi", "sănătos"]),
        ("cp1254", ["sağ", "kırık", "şüpheli"]),
        ("cp1257", ["katė", "šuo", "plaučiai", "krūtinės"]),
        ("cp874", ["ผู้ป่วยมีอาการเจ็บหน้าอก", "ไม่พบความผิดปกติ"]),
        ("mac_roman", ["fêlure", "côté gauche"]),
        ("cp932", ["ありがとうございます", "左腕の骨折があります", "異常なし"]),
        ("gb18030", ["谢谢你的文章", "左臂骨折，需要进一步检查", "未见明显异常"]),
    ],
)
def test_other_code_pages_are_read_and_the_guess_is_shown(tmp_path, said, encoding, cells):
    (tmp_path / "t.csv").write_bytes(("file,label\n" + "".join(f"a,{cell}\n" for cell in cells)).encode(encoding))
    assert [label for _, label in read(tmp_path / "t.csv")] == cells
    assert f"is read as {encoding.replace('_', '-')}" in said()


@pytest.mark.parametrize(
    ("encoding", "label"), [("cp1250", "tüdő"), ("cp1257", "kaķis"), ("cp1251", "да"), ("mac_roman", "niño")]
)
def test_a_guessed_encoding_is_named_without_quoting_a_cell_and_can_be_overruled(tmp_path, said, encoding, label):
    (tmp_path / "t.csv").write_bytes(f"file,label\na,{label}\n".encode(encoding))
    assert read(tmp_path / "t.csv", encoding) == [("a", label)]
    assert not said()
    ((_, guessed),) = read(tmp_path / "t.csv")
    assert "is not UTF-8, and is read as" in said()
    assert guessed not in said()


@pytest.mark.parametrize("encoding", ["utf-8", "klingon", "base64"])
def test_an_encoding_that_does_not_fit_is_refused(tmp_path, encoding):
    (tmp_path / "t.csv").write_bytes("file,label\na,bénin\n".encode("cp1252"))
    with pytest.raises(ScanshardError, match=f"t.csv is not text in the encoding {encoding}"):
        read(tmp_path / "t.csv", encoding)


def test_a_quotation_mark_in_unquoted_tabs_swallows_no_row(tmp_path):
    cells = ["one", '"Open here', "three", 'close here"', "five"]
    (tmp_path / "t.tsv").write_text("file\tlabel\n" + "".join(f"a\t{cell}\n" for cell in cells))
    assert [label for _, label in read(tmp_path / "t.tsv")] == cells


def test_utf_16_that_ends_in_the_byte_of_an_end_mark(tmp_path):
    (tmp_path / "t.csv").write_bytes("file,label\na,К".encode("utf-16-be"))
    assert read(tmp_path / "t.csv") == [("a", "К")]


def test_a_carriage_return_in_a_written_cell_starts_no_row(tmp_path):
    write_table(str(tmp_path / "t.csv"), ["id", "label"], [["a\r=1+1", 0]])
    assert (tmp_path / "t.csv").read_bytes() == b'id,label\n"a\r=1+1",0\n'


def test_a_formatted_cell_in_the_last_row_of_a_workbook(tmp_path):
    workbook = openpyxl.Workbook()
    for row in (["file", "label"], ["a", 0]):
        workbook.active.append(row)
    workbook.active.cell(1_048_576, 16_384).number_format = "0.00"
    workbook.save(tmp_path / "t.xlsx")
    assert read(tmp_path / "t.xlsx") == [("a", "0")]


def test_a_small_gzip_of_gigabytes_is_refused(tmp_path):
    (tmp_path / "t.csv.gz").write_bytes(gzip.compress(b"a,1\n" * 2**22) * 190)
    with pytest.raises(ScanshardError, match="inflates past the limit"):
        read(tmp_path / "t.csv.gz")
