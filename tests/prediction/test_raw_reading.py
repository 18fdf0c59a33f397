"""Raw input gives the same results from worker processes as from this one."""

import pytest

import scanshard
from scanshard.prediction import raw_reading
from scanshard.support import processes
from tests.slide_support import square, tissue, write_geojson, write_slide
from tests.support import convert, write_scans

RESULTS = (".csv", ".jsonl", ".geojson")


def scans(folder):
    labels = write_scans(folder / "in", patients=12, each=5)
    convert("dicom", folder / "in", folder / "d", labels=labels)
    (damaged := folder / "in/p3/scan3-1.dcm").write_bytes(damaged.read_bytes()[:-100])
    return {"labels": labels, "max_rejected": 0.1}


def slides(folder):
    for number in range(3):
        write_slide(folder / "in" / f"s{number}.tiff", tissue(seed=number))
        write_geojson(folder / "in" / f"s{number}.geojson", ("tumour", square(40, 50, 200, 180)))
    convert("slides", folder / "in", folder / "d", tile=64, validation=0.34)
    return {}


@pytest.mark.parametrize("study", [scans, slides])
def test_the_same_results_and_rejects(tmp_path, monkeypatch, study):
    options = study(tmp_path)
    scanshard.train(tmp_path / "d", tmp_path / "m", epochs=1, size=12)
    here = scanshard.predict(tmp_path / "m", tmp_path / "in", tmp_path / "here", **options)
    calls, call = [], processes.Workers.call
    monkeypatch.setattr(processes.Workers, "call", lambda self, *own: calls.append(own[0].func) or call(self, *own))
    monkeypatch.setattr(raw_reading, "usable_cores", lambda: 2)
    for name, value in {"_FILES_WORTH_WORKERS": 1, "_BYTES_WORTH_WORKERS": 1, "_FILES_A_CALL": 7}.items():
        monkeypatch.setattr(raw_reading, name, value)
    assert scanshard.predict(tmp_path / "m", tmp_path / "in", tmp_path / "there", **options) == here
    assert set(calls) == {raw_reading._probed, raw_reading._prepared}
    ours, theirs = (
        {path.relative_to(out): path.read_bytes() for path in out.rglob("[!.]*.*") if path.suffix in RESULTS}
        for out in (tmp_path / "here", tmp_path / "there")
    )
    assert ours == theirs != {}
    assert study is slides or b"scan3-1.dcm" in (tmp_path / "there/rejects.jsonl").read_bytes()
