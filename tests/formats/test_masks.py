import json

import numpy as np
import pytest
import shapely
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from PIL import Image

import scanshard
from scanshard import ScanshardError
from scanshard.formats.polygons import Outline, as_geojson, rasterise, read_outlines
from scanshard.formats.runs import Runs
from scanshard.formats.tables import read_table
from scanshard.sources.hubmap import read_masks
from tests.support import naive_mask, naive_rle, write_csv

MASKS = arrays(bool, st.tuples(st.integers(1, 14), st.integers(1, 14)))


def test_runs_count_from_one_down_the_columns():
    assert Runs.parse("2 2").mask(2, 3).tolist() == [[0, 1, 0], [1, 0, 0]]
    assert Runs.of_columns(np.array([[0, 1, 0], [1, 0, 0]], bool).T).text() == "2 2"


@given(MASKS, st.tuples(*[st.integers(0, 15)] * 2), st.integers(1, 6), st.integers(1, 3))
def test_a_region_equals_a_slice_of_the_whole_mask(mask, corner, side, scale):
    (x, y), full = corner, side * scale
    expected = (
        np.pad(mask, (0, 40))[y : y + full, x : x + full].reshape(side, scale, side, scale).mean(axis=(1, 3)) >= 0.5
    )
    runs = Runs.parse(naive_rle(mask))
    assert runs.text() == naive_rle(mask)
    np.testing.assert_array_equal(runs.crop(len(mask), x, y, full, full).mask(full, full, scale), expected)


@given(st.text("0123456789 -.e\n٣", max_size=30))
def test_any_text_is_decoded_naively_or_refused(text):
    try:
        runs = Runs.parse(text)
    except ValueError:
        return
    assert runs.area == sum(map(int, text.split()[1::2]))
    assert Runs.parse(runs.text()).text() == runs.text()


@pytest.mark.parametrize(
    ("rle", "cause"),
    [
        ("1 2 3", "odd count"),
        ("0 2", "counted from 1"),
        ("1 5 3 1", "overlap"),
        ("1 2.5", "'.5' is not"),
        ("9" * 30 + " 1", "is not a pixel"),
    ],
)
def test_a_wrong_rle_names_its_slide(tmp_path, rle, cause):
    with pytest.raises(ScanshardError, match=f"line 2: the RLE of slide abc is wrong: .*{cause}"):
        read_masks(str(write_csv(tmp_path / "t.csv", [("id", "encoding"), ("abc", rle)])))


def test_too_many_runs_are_refused_before_parsing(monkeypatch):
    monkeypatch.setattr("scanshard.support.limits.MAX_RLE_RUNS", 2)
    with pytest.raises(ValueError, match="limit of 2 runs"):
        Runs.parse("1 1 3 1 5 1")


def test_the_true_rles(real):
    path = str(real / "histology/hubmap-kidney/train.csv")
    masks, texts = read_masks(path), dict(cells for _, cells in read_table(path).rows())
    assert {id: runs.area for id, runs in masks.items()} == {"2f6ecfcdf": 8_030_180, "8242609fa": 32_572_435}
    height, width, bands = 31278, 25794, []
    for x in range(0, width, 1024):  # decoded to pixels band by band, and encoded again
        band = masks["2f6ecfcdf"].crop(height, x, 0, 1024, height).mask(height, 1024)
        bands.append(Runs.of_columns(band.T.astype(bool), x * height))
    assert Runs.union(bands).text() == texts["2f6ecfcdf"]


@given(st.integers(0, 9999))
def test_polygons_with_holes_agree_with_shapely(seed):
    random = np.random.default_rng(seed)
    blobs = shapely.buffer(shapely.points(random.uniform(-3, 33, (9, 2))), random.uniform(1, 9, 9), quad_segs=3)
    shape = shapely.difference(shapely.union_all(blobs[:6]), shapely.union_all(shapely.buffer(blobs[4:], -2.5)))
    outlines = read_outlines(json.dumps([{"geometry": json.loads(shapely.to_geojson(shape))}]).encode())
    y, x = np.mgrid[:25, :30] + 0.5
    np.testing.assert_array_equal(rasterise(outlines, 25, 30).mask(25, 30), shapely.contains_xy(shape, x, y))


@given(MASKS)
def test_written_outlines_are_valid_and_exact(mask):
    text = as_geojson(Runs.of_columns(mask.T), *mask.shape, "x")
    features = json.loads(text)["features"]
    assert all(
        shapely.geometry.shape(each["geometry"]).is_valid and each["properties"]["objectType"] == "annotation"
        for each in features
    )
    assert rasterise(read_outlines(text.encode()), *mask.shape).text() == naive_rle(mask)


def test_a_polygon_nested_too_deep_and_overlapping_outlines():
    square = [[0, 0], [2, 0], [2, 2], [0, 2]]
    (outline,) = read_outlines(json.dumps([{"geometry": {"type": "Polygon", "coordinates": [[square]]}}]).encode())
    assert rasterise([outline, Outline("", [np.array(square) + 1.0])], 3, 3).mask(3, 3).tolist() == [
        [1, 1, 0],
        [1, 1, 1],
        [0, 1, 1],
    ]


def test_real_outlines(real):
    for path in (real / "histology/glomeruli-ihc").glob("*.json"):
        drawn = Runs.of_columns(np.asarray(Image.open(path.with_name(path.stem + "_mask.png"))).T > 0)
        ours = rasterise(read_outlines(path.read_bytes()), 1018, 1920)
        assert 2 * ours.overlap(drawn) / (ours.area + drawn.area) > 0.98
    exports = [
        read_outlines(path.read_bytes()) for path in (real / "histology/hubmap-kidney/extra-polygons").glob("*.json")
    ]
    assert sum(not outline.rings for outlines in exports for outline in outlines) == 1
    for outlines in exports:
        shapes = [shapely.make_valid(shapely.Polygon(each.rings[0], each.rings[1:])) for each in outlines if each.rings]
        assert rasterise(outlines, 60_000, 60_000).area == pytest.approx(shapely.union_all(shapes).area, rel=0.002)


def test_score_is_the_mean_dice_of_slides(tmp_path):
    true, given = (
        [naive_rle(np.random.default_rng(seed + n).random((9, 7)) < 0.4) for n in range(2)] for seed in (0, 5)
    )
    truth = write_csv(tmp_path / "t.csv", [("id", "encoding"), ("a", true[0]), ("b", true[1]), ("empty", "")])
    rows = [("img", "pixels"), ("b", given[1]), ("empty", ""), ("a", given[0])]
    pairs = [(naive_mask(one, 9, 7), naive_mask(other, 9, 7)) for one, other in zip(true, given, strict=True)]
    expected = [2 * (one & other).sum() / (one.sum() + other.sum()) for one, other in pairs]
    scored = scanshard.score("hubmap", truth, write_csv(tmp_path / "s.csv", rows))
    assert scored["dice"] == pytest.approx((sum(expected) + 1) / 3)
    with pytest.raises(ScanshardError, match="no row for a"):
        scanshard.score("hubmap", truth, write_csv(tmp_path / "s.csv", rows[:3]))
    assert scanshard.score("hubmap", truth, tmp_path / "s.csv", partial=True)["dice_per_slide"] == {
        "b": expected[1],
        "empty": 1,
    }
