import base64
import re

import numpy as np
import pytest

import scanshard
from scanshard.synthetic.slides import write_hubmap
from tests.support import convert, dicom, noise, save, stand_ins, write_csv, write_photos

PLANTED = {
    "Identical records are in two splits": lambda number: {"pixels": noise()},
    "has no example of class 2": lambda number: {"label": 2} if number == 0 else {},
    "Blank": lambda number: {"pixels": np.zeros((16, 16), np.uint16)} if number < 9 else {},
    "burned-in text": lambda number: {"BurnedInAnnotation": "YES" if number == 3 else "NO"},
    "make alone predicts": lambda number: {"Manufacturer": "AB"[number % 2]},
    "thickness alone predicts": lambda number: {"SliceThickness": 1 + number % 2},
    None: lambda number: {},
}


@pytest.mark.parametrize("warning", PLANTED)
def test_each_planted_problem_gets_its_warning_and_no_other(tmp_path, warning):
    rows = [("file", "label")]
    for number in range(24):
        attributes = {
            "pixels": noise(seed=number),
            "Manufacturer": "AB"[number // 12],
            "SliceThickness": 1 + number % 3,
        } | PLANTED[warning](number)
        rows.append((f"f{number}", attributes.pop("label", number % 2)))
        save(dicom(**attributes, PatientID=f"P{number}"), tmp_path / f"in/f{number}")
    convert("dicom", tmp_path / "in", tmp_path / "d", labels=write_csv(tmp_path / "l.csv", rows))
    found = scanshard.inspect(tmp_path / "d")["warnings"]
    assert [warning in each for each in found] == [True] * bool(warning)


def test_pages_hold_everything_and_users_text_stays_text(tmp_path):
    attack = '<script>alert("$x_$")</script>'
    convert(
        "text",
        write_csv(tmp_path / "t.csv", [("id", "text", "label"), (attack, attack, attack), ("b", "fine", "fine")]),
        tmp_path / "text",
        tokenizer="fit",
    )
    convert("images", write_photos(tmp_path / "photos", 2), tmp_path / "images")
    write_hubmap(str(tmp_path / "slides"), slides=2, height=200, width=200)
    convert("hubmap", tmp_path / "slides", tmp_path / "tiles", tile=50)
    for name, expected in (("text", "&lt;script&gt;"), ("images", "What the model sees"), ("tiles", "Kept tiles")):
        scanshard.inspect(tmp_path / name, html=tmp_path / "page.html")
        page = (tmp_path / "page.html").read_text()
        assert expected in page
        assert "<script" not in page
        assert set(re.findall(r'(?:src|href)="(\w+):', page)) == {"data"}


def test_the_prediction_report(rsna_model, rsna_dataset, tmp_path):
    metrics = scanshard.predict(rsna_model, rsna_dataset, tmp_path, split="all")
    page = (tmp_path / "report.html").read_text()
    assert re.search(rf"<td>auc</td><td>{metrics['auc']:.3f}</td><td>\S+ to \S+</td><td>0.500</td>", page)
    for part in (
        "rsna_loss",
        "ROC",
        "Calibration",
        "Most wrong",
        scanshard.inspect(rsna_dataset)["fingerprint"],
        "keras",
    ):
        assert part in page


@pytest.mark.filterwarnings("error:Glyph")
def test_class_names_in_any_script_are_drawn(tmp_path):
    stand_ins(tmp_path / "in", [f"{name}/{number}.png" for name in ("肺炎", "正常") for number in range(4)])
    convert("images", tmp_path / "in", tmp_path / "d")
    scanshard.inspect(tmp_path / "d", html=tmp_path / "d.html")
    charts = re.findall(r"data:image/svg\+xml;base64,([^\"]+)", (tmp_path / "d.html").read_text())
    assert any("肺炎</text>" in base64.b64decode(chart).decode() for chart in charts)
