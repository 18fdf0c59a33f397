import shutil

import numpy as np
import pydicom
import pytest

import scanshard
from scanshard import ScanshardError
from scanshard.sources.rsna_tables import EXAM_LABELS
from tests.support import as_jpeg_lossless, convert, index, manifest, read_csv, records, rejects, save, write_csv


@pytest.fixture
def folder(rsna_folder, tmp_path):
    return shutil.copytree(rsna_folder, tmp_path / "rsna")


def path_of(row, split="train"):
    return f"{split}/{row['StudyInstanceUID']}/{row['SeriesInstanceUID']}/{row['SOPInstanceUID']}.dcm"


def rewrite(path, rows):
    write_csv(path, [rows[0].keys(), *(row.values() for row in rows)])


def test_every_label_and_the_geometry_are_kept(rsna_folder, rsna_dataset):
    found, listed = records(rsna_dataset), {row["id"]: row for row in index(rsna_dataset)}
    assert len(EXAM_LABELS) == 13
    for row in read_csv(rsna_folder / "train.csv"):
        record, dataset = found.pop(row["SOPInstanceUID"]), pydicom.dcmread(rsna_folder / path_of(row))
        assert record["label"] == int(row["pe_present_on_image"])
        assert all(record[name] == listed[row["SOPInstanceUID"]][name] == int(row[name]) for name in EXAM_LABELS)
        assert (record["position"], record["orientation"]) == (
            dataset.ImagePositionPatient,
            dataset.ImageOrientationPatient,
        )
        np.testing.assert_array_equal(record["pixels"][..., 0], dataset.pixel_array.astype(int) - 1024)
    assert found.keys() == {row["SOPInstanceUID"] for row in read_csv(rsna_folder / "test.csv")}
    assert all(record["split"] == "test" and "label" not in record for record in found.values())


def test_exams_stay_in_one_split_and_shards_mix_them(rsna_dataset):
    rows = index(rsna_dataset)
    assert len({(row["study"], row["split"]) for row in rows}) == 18
    first = manifest(rsna_dataset)["splits"]["train"]["shards"][0]["path"]
    assert len({row["study"] for row in rows if row["shard"] == first}) >= 8


def test_missing_broken_repeated_and_unlisted_files(folder, tmp_path, said):
    rows = read_csv(folder / "train.csv")
    missing, cut, foreign, twice = map(path_of, rows[:4])
    (folder / missing).unlink()
    (folder / cut).write_bytes((folder / cut).read_bytes()[:1500])
    (folder / foreign).write_text("<html>404</html>")
    copy = rows[3] | {"SeriesInstanceUID": "another"}
    (folder / path_of(copy)).parent.mkdir()
    shutil.copy(folder / twice, folder / path_of(copy))
    shutil.copy(folder / twice, folder / "train/stray.dcm")
    rewrite(folder / "train.csv", [*rows, copy])

    convert("rsna", folder, tmp_path / "out")
    statuses = {path: each["status"] for path, each in rejects(tmp_path / "out").items()}
    assert statuses == dict.fromkeys([missing, cut, foreign], "rejected") | dict.fromkeys(
        [path_of(copy), "train/stray.dcm"], "skipped"
    )
    assert manifest(tmp_path / "out")["inputs"] == {"found": 110, "written": 105, "skipped": 2, "rejected": 3}
    assert f"written once: {rows[3]['SOPInstanceUID']}" in said()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"central_pe": "2"}, "line 3: '2' in column 'central_pe' is not 0 or 1"),
        ({"indeterminate": "1"}, "lines 2 and 3 give exam .* different exam labels"),
        ({"SOPInstanceUID": ""}, "line 3: an id is blank"),
    ],
)
def test_a_wrong_table_is_refused(folder, tmp_path, change, message):
    rows = read_csv(folder / "train.csv")
    rewrite(folder / "train.csv", [rows[0], rows[1] | change, *rows[2:]])
    with pytest.raises(ScanshardError, match=message):
        convert("rsna", folder, tmp_path / "out")


def test_half_a_download(folder, tmp_path, said):
    shutil.rmtree(folder / "train")
    assert list(convert("rsna", folder, tmp_path / "out").splits) == ["test"]
    assert "has no train/ folder" in said()
    with pytest.raises(ScanshardError, match=r"neither train\.csv nor test\.csv"):
        convert("rsna", folder / "test", tmp_path / "other")


def test_real_slices_convert_exactly_into_shards_of_the_target_size(real, tmp_path):
    slices = sorted([*(real / "ct-series").rglob("*.dcm"), *(real / "dicom-labelled").rglob("*.dcm")])
    (template, *_), rows, expected = read_csv(real / "rsna-str-tables/train_first_rows.csv"), [], {}
    for number, path in enumerate(slices):
        dataset = pydicom.dcmread(path)
        # Ids like 00000000e005 would be mangled if read as numbers.
        ids = {
            "StudyInstanceUID": f"{number // 10:012x}",
            "SeriesInstanceUID": "0" * 12,
            "SOPInstanceUID": f"00000000e{number:03d}",
        }
        rows.append(template | ids | {"pe_present_on_image": int(number % 7 == 0)})
        expected[ids["SOPInstanceUID"]] = pydicom.pixels.apply_modality_lut(dataset.pixel_array, dataset)
        if number % 5 == 0:
            as_jpeg_lossless(dataset)
        saved = save(dataset, tmp_path / "rsna" / path_of(rows[-1]))
        if number == 0:  # the test's own encoder is checked by an independent decoder
            np.testing.assert_array_equal(
                pydicom.pixels.pixel_array(saved, decoding_plugin="pylibjpeg"), pydicom.dcmread(path).pixel_array
            )
    rewrite(tmp_path / "rsna/train.csv", rows)

    written = scanshard.convert("rsna", tmp_path / "rsna", tmp_path / "out", shard_mb=3)
    found = records(tmp_path / "out")
    assert len(found) == len(expected) == 223
    for id, pixels in expected.items():
        np.testing.assert_array_equal(found[id]["pixels"][..., 0], pixels)
    sizes = [shard.bytes for shard in written.splits["train"].shards]
    assert len(sizes) >= 10
    assert sum(abs(size - 3e6) > 3e5 for size in sizes) <= 1
