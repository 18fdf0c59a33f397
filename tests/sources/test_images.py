import io
import shutil

import numpy as np
import pytest
from PIL import Image

import scanshard
from tests.support import convert, index, manifest, noise, read_csv, records, rejects, write_csv, write_photos


def test_every_form_of_picture_reaches_the_model_upright_and_true(tmp_path):
    picture = np.zeros((32, 48, 3), np.uint8)
    picture[:16, :, 0] = picture[16:, :, 2] = 220
    image, source = Image.fromarray(picture), tmp_path / "in"
    source.mkdir()
    exif = Image.Exif()
    exif[0x0112] = 6
    image.save(source / "plain.jpg", quality=95, subsampling=0)
    image.save(source / "png-called.jpg", "PNG")
    image.convert("CMYK").save(source / "cmyk.jpg", quality=95)
    image.convert("P", palette=Image.Palette.ADAPTIVE).save(source / "palette.png")
    image.rotate(90, expand=True).save(source / "turned.jpg", exif=exif, quality=95, subsampling=0)
    Image.new("L", (48, 32), 100).save(source / "grey.jpg")
    Image.new("RGBA", (48, 32), (9, 9, 9, 0)).save(source / "clear.png")
    Image.fromarray(noise((32, 48), high=65536)).save(source / "deep.png")
    (source / "cut.jpg").write_bytes((source / "plain.jpg").read_bytes()[:-60])
    (source / "notes.txt").write_text("hello")

    convert("images", source, tmp_path / "out", max_rejected=0.2)
    stored = records(tmp_path / "out")
    assert all(stored[name]["image"] == (source / name).read_bytes() for name in ("plain.jpg", "grey.jpg"))
    np.testing.assert_array_equal(stored["deep.png"]["pixels"][..., 0], noise((32, 48), high=65536))
    assert {path: each["status"] for path, each in rejects(tmp_path / "out").items()} == {
        "cut.jpg": "rejected",
        "notes.txt": "skipped",
    }
    seen = {
        each["id"].decode(): each["image"] * 255
        for each in scanshard.load(tmp_path / "out", "test").as_numpy_iterator()
    }
    expected = dict.fromkeys(["plain.jpg", "png-called.jpg", "cmyk.jpg", "palette.png", "turned.jpg"], picture) | {
        "grey.jpg": 100,
        "clear.png": 255,
    }
    for name, pixels in expected.items():
        assert np.abs(seen[name] - pixels).max() < 6, name


def test_size_resizes_and_keeps_jpeg(tmp_path):
    convert("images", write_photos(tmp_path / "in", 2), tmp_path / "out", size=10)
    assert {Image.open(io.BytesIO(record["image"])).size for record in records(tmp_path / "out").values()} == {(10, 10)}


def test_given_splits_are_kept_and_copies_stay_together(tmp_path):
    write_photos(tmp_path / "in/train", 3)
    for name in ("val/red/v.jpg", "test/t.jpg"):
        (tmp_path / "in" / name).parent.mkdir(parents=True)
        shutil.copy(tmp_path / "in/train/red/0.jpg", tmp_path / "in" / name)
    convert("images", tmp_path / "in", tmp_path / "out")
    rows = {row["id"]: (row["split"], row["label"]) for row in index(tmp_path / "out")}
    assert manifest(tmp_path / "out")["classes"] == ["blue", "green", "red"]
    assert [rows[id] for id in ("train/green/1.jpg", "val/red/v.jpg", "train/red/0.jpg", "test/t.jpg")] == [
        ("train", 1),
        ("validation", 2),
        ("validation", 2),
        ("test", None),
    ]


def test_a_table_of_labels_trains_and_scores(tmp_path):
    source = write_photos(tmp_path / "in")
    truth = write_csv(
        tmp_path / "t.csv",
        [
            ("id", "label"),
            *((f"{path.parent.name}/{path.name}", path.parent.name.upper()) for path in source.glob("*/*")),
        ],
    )
    convert("images", source, tmp_path / "d", labels=truth, validation=0.25)
    scanshard.train(tmp_path / "d", tmp_path / "m", epochs=15, size=16)
    metrics = scanshard.predict(tmp_path / "m", tmp_path / "d", tmp_path / "p")
    assert metrics["macro_f1"] == metrics["macro_precision"] == metrics["macro_recall"] == 1
    assert metrics["confusion_matrix"] == [[2, 0, 0], [0, 2, 0], [0, 0, 2]]
    assert list(read_csv(tmp_path / "p/submission.csv")[0].items())[1] == ("label", "0")
    assert scanshard.score("images", truth, tmp_path / "p/submission.csv", partial=True)["macro_f1"] == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "least"),
    [
        ({"model": "cnn", "size": 64, "epochs": 30}, 0.55),
        pytest.param(
            {"model": "hf://timm/resnet18.a1_in1k", "size": 224, "epochs": 5, "freeze": True},
            0.8,
            marks=pytest.mark.hub,
        ),
    ],
    ids=["cnn", "resnet18"],
)
def test_the_real_flowers(real, tmp_path, options, least):
    convert("images", real / "flowers", tmp_path / "d")
    scanshard.train(tmp_path / "d", tmp_path / "m", **options)
    assert scanshard.predict(tmp_path / "m", tmp_path / "d", tmp_path / "p")["macro_f1"] >= least


def test_a_photo_with_damaged_exif_tags_is_rejected_and_the_rest_are_written(tmp_path):
    source = write_photos(tmp_path / "in", 3)
    good = len(list(source.rglob("*.*")))
    damaged = next(source.rglob("*.*")).with_name("damaged.jpg")
    # Without a resolution of its own, Pillow reads the tags on opening and hides the fault.
    Image.new("RGB", (32, 32)).save(damaged, exif=b"Exif\0\0no tags here", dpi=(72, 72))
    convert("images", source, tmp_path / "out", max_rejected=1)
    reject = rejects(tmp_path / "out")[damaged.relative_to(source).as_posix()]
    assert (reject["status"], len(index(tmp_path / "out"))) == ("rejected", good)
    assert "EXIF tags cannot be read" in reject["reason"]
