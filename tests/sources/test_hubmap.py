import json
import shutil
import tracemalloc

import imagecodecs
import numpy as np
import openslide
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st

from scanshard import ScanshardError
from scanshard.commands.synthetic.slides import tissue_field
from scanshard.formats.slides import tiff_pyramid
from scanshard.formats.slides.pyramid import Sampler
from scanshard.support import storage
from tests.support import (
    SerialExecutor,
    convert,
    index,
    manifest,
    naive_rle,
    noise,
    records,
    rejects,
    shard_bytes,
    write_csv,
)

PICTURE, MASK = tissue_field(np.random.default_rng(0), 301, 403)
PLANES = np.moveaxis(PICTURE, 2, 0)


def open_slide(path):
    return tiff_pyramid.tiff_pyramid(str(path), only_rgb=True)


def region(slide, x, y, width, height, scale=1):
    return next(Sampler(slide, (scale, scale), 255, averages=True).row([(x, y, x + width, y + height)]))


def grey_pages(path):
    with tifffile.TiffWriter(path) as tiff:
        for plane in PLANES:
            tiff.write(plane, tile=(64, 64), compression="zlib")


def with_extras(path):
    with tifffile.TiffWriter(path) as tiff:
        tiff.write(np.zeros((150, 201, 3), np.uint8), description="thumbnail", tile=(16, 16))
        tiff.write(PICTURE, tile=(64, 64))
        tiff.write(np.zeros((75, 100, 3), np.uint8), subfiletype=1)
        tiff.write(np.zeros((90, 90, 3), np.uint8), description="label")


def written(pixels=PICTURE, **options):
    return lambda path: tifffile.imwrite(path, pixels, **{"photometric": "rgb"} | options)


LAYOUTS = {
    "plain, one strip": written(rowsperstrip=999),
    "plain strips, planar": written(PLANES, planarconfig="separate", rowsperstrip=7),
    "LZW strips": written(compression="lzw", predictor=True, rowsperstrip=10),
    "one deflate strip": written(compression="zlib", rowsperstrip=999),
    "odd tiles, BigTIFF, big endian": written(tile=(48, 80), bigtiff=True, byteorder=">"),
    "planar tiles": written(PLANES, planarconfig="separate", tile=(32, 32), compression="zlib"),
    "three grey pages": grey_pages,
    "OME, singleton axes": written(PLANES[None, None], photometric="minisblack", ome=True, metadata={"axes": "TZCYX"}),
    "tifffile's singleton axes": written(PLANES[None, None], photometric="minisblack", metadata={"axes": "TZCYX"}),
    "JPEG 2000": written(tile=(128, 128), compression="jpeg2000", compressionargs={"reversible": True}),
    "alpha": written(np.dstack([PICTURE, MASK.astype(np.uint8)]), extrasamples=["unassalpha"]),
    "thumbnail and label": with_extras,
}


def slide_folder(folder, write=LAYOUTS["planar tiles"], mask=MASK):
    write_csv(folder / "train.csv", [("id", "encoding"), ("s", naive_rle(mask))])
    write(folder / "s.tiff")
    return folder


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_slices_of_the_array(tmp_path, layout):
    convert(
        "hubmap",
        slide_folder(tmp_path / "in", LAYOUTS[layout]),
        tmp_path / "out",
        tile=50,
        overlap=10,
        tiles="all",
        shard_mb=0.1,
    )
    found = records(tmp_path / "out").values()
    assert {(tile["x"], tile["y"]) for tile in found} == {(x, y) for x in range(0, 393, 40) for y in range(0, 291, 40)}
    picture, mask = np.pad(PICTURE, ((0, 50), (0, 50), (0, 0)), constant_values=255), np.pad(MASK, (0, 50))
    for tile in found:
        box = np.s_[tile["y"] : tile["y"] + 50, tile["x"] : tile["x"] + 50]
        np.testing.assert_array_equal(tile["pixels"], picture[box])
        assert (tile["mask"], tile["label"], tile["slide"]) == (mask[box].tobytes(), mask[box].any(), b"s")


@pytest.fixture(scope="module")
def slides(tmp_path_factory):
    folder = tmp_path_factory.mktemp("layouts")
    for name, write in LAYOUTS.items():
        write(folder / name)
    return [open_slide(folder / name) for name in LAYOUTS]


@given(
    st.integers(0, len(LAYOUTS) - 1),
    st.floats(0, 0.999),
    st.floats(0, 0.999),
    st.integers(1, 120),
    st.integers(1, 120),
    st.integers(1, 5),
)
def test_any_region_equals_a_naive_decode(slides, layout, across, down, width, height, scale):
    padded = np.pad(PICTURE.astype(float), ((0, -301 % scale), (0, -403 % scale), (0, 0)), constant_values=np.nan)
    small = np.nanmean(padded.reshape(len(padded) // scale, scale, -1, scale, 3), axis=(1, 3))
    x, y = int(across * small.shape[1]), int(down * len(small))
    expected = np.pad(small, ((0, 120), (0, 120), (0, 0)), constant_values=255)[y : y + height, x : x + width]
    np.testing.assert_allclose(region(slides[layout], x, y, width, height, scale), expected, atol=0.99 * (scale > 1))


@pytest.mark.parametrize("nested", [True, False])
def test_the_nearest_pyramid_level_is_used(tmp_path, nested):
    with tifffile.TiffWriter(tmp_path / "s.tiff") as tiff:
        for factor in (1, 2, 4):
            options = {"subfiletype": 1} if factor > 1 else {"subifds": 2 if nested else None}
            tiff.write(np.full((301 // factor, 403 // factor, 3), factor, np.uint8), tile=(32, 32), **options)
    slide = open_slide(tmp_path / "s.tiff")
    for scale, level in {1: 1, 2: 2, 3: 1, 4: 4, 6: 2, 8: 4}.items():
        height, width = -(-301 // scale), -(-403 // scale)
        assert np.unique(region(slide, 0, 0, width, height, scale)).tolist() == [level]


def test_jpeg_and_aperios_ycbcr_jpeg_2000_have_true_colours(tmp_path):
    written(tile=(64, 64), compression="jpeg", compressionargs={"level": 95})(tmp_path / "jpeg")
    from PIL import Image

    stream = imagecodecs.jpeg2k_encode(
        np.asarray(Image.fromarray(PICTURE[:256, :256]).convert("YCbCr")), codecformat="j2k", reversible=True, mct=False
    )
    tifffile.imwrite(
        tmp_path / "aperio",
        iter([bytes(stream)]),
        shape=(256, 256, 3),
        dtype="uint8",
        tile=(256, 256),
        compression=33003,
        description="Aperio",
        metadata=None,
    )
    for name in ("jpeg", "aperio"):
        assert np.abs(region(open_slide(tmp_path / name), 0, 0, 256, 256) - PICTURE[:256, :256].astype(int)).mean() < 3


@pytest.mark.parametrize(
    ("name", "scale"), [("cmu-1-small-region", 1), ("tcga-cr-7395-01a-01-ts1", 1), ("tcga-cr-7395-01a-01-ts1", 2)]
)
def test_real_slides_match_openslide(real, tmp_path, name, scale):
    path = real / "whole-slide" / f"{name}.svs"
    convert("hubmap", path, tmp_path, downscale=scale)
    reader, found = openslide.OpenSlide(path), records(tmp_path).values()
    whole = np.asarray(reader.read_region((0, 0), scale - 1, reader.level_dimensions[scale - 1]))[..., :3]
    assert len(found) >= 10
    for tile in found:
        expected = whole[tile["y"] // scale :, tile["x"] // scale :][:512, :512]
        np.testing.assert_array_equal(tile["pixels"][: len(expected), : expected.shape[1]], expected)


def test_a_real_ndpi_slide_matches_openslide_under_any_name(real, tmp_path):
    (path,) = (real / "slide-formats/ndpi").glob("*.ndpi")
    reader = openslide.OpenSlide(path)
    for name, scale, level in ((path, 1, 0), (shutil.copy(path, tmp_path / "renamed.tif"), 4, 2)):
        out = tmp_path / str(scale)
        convert("hubmap", name, out, downscale=scale, tiles="all")
        whole = np.asarray(reader.read_region((0, 0), level, reader.level_dimensions[level]))[..., :3]
        found = records(out).values()
        assert len(found) == -(-len(whole) // 512) * -(-whole.shape[1] // 512)
        for tile in found:
            expected = whole[tile["y"] // scale :, tile["x"] // scale :][:512, :512]
            np.testing.assert_array_equal(tile["pixels"][: len(expected), : expected.shape[1]], expected)


def without_piece(path, page, number, tags=("ByteCounts", "Offsets")):
    with tifffile.TiffFile(path, mode="r+") as tiff:
        chosen = tiff.pages[page]
        for tag in (chosen.tags[("Tile" if chosen.is_tiled else "Strip") + name] for name in tags):
            tag.overwrite([0 if at == number else value for at, value in enumerate(tag.value)])
    return open_slide(path)


@pytest.mark.parametrize("tags", [["ByteCounts"], ["Offsets"], ["ByteCounts", "Offsets"]], ids=str)
@pytest.mark.parametrize(
    "layout", [{"tile": (32, 32)}, {"rowsperstrip": 8}, {"rowsperstrip": 8, "compression": "zlib"}]
)
def test_an_absent_piece_is_the_finer_levels_tissue_or_else_glass(tmp_path, layout, tags):
    full = PICTURE[:256, :384]
    small = full.reshape(64, 4, 96, 4, 3).mean(axis=(1, 3)).round().astype(np.uint8)
    with tifffile.TiffWriter(tmp_path / "s.tiff") as tiff:
        tiff.write(full, **layout)
        tiff.write(small, subfiletype=1, **layout)
    np.testing.assert_allclose(region(without_piece(tmp_path / "s.tiff", 1, 1, tags), 0, 0, 96, 64, 4), small, atol=1)
    expected = full.copy()
    expected[np.s_[:32, 32:64] if "tile" in layout else np.s_[8:16]] = 255
    np.testing.assert_array_equal(region(without_piece(tmp_path / "s.tiff", 0, 1, tags), 0, 0, 384, 256), expected)


@pytest.mark.parametrize("axes", ["ZYX", "TYX"])
@pytest.mark.parametrize("style", [{"ome": True}, {"imagej": True}, {}], ids=str)
def test_three_focal_planes_are_not_colours(tmp_path, axes, style):
    tifffile.imwrite(tmp_path / "z.tif", PLANES, photometric="minisblack", metadata={"axes": axes}, **style)
    with pytest.raises(ScanshardError, match="focal planes or times, not colours"):
        convert("hubmap", tmp_path / "z.tif", tmp_path / "out")


@pytest.mark.parametrize(("layout", "is_guess"), [("three grey pages", True), ("OME, singleton axes", False)])
def test_colours_that_no_header_declares_are_said_to_be_a_guess(tmp_path, said, layout, is_guess):
    convert("hubmap", slide_folder(tmp_path / "in", LAYOUTS[layout]), tmp_path / "out")
    assert ("taken as red, green and blue in s.tiff" in said()) == is_guess


def big_slide(folder, side):
    folder.mkdir()
    piece = noise((256, 256, 3), high=8, dtype=np.uint8) + 100
    tiles = (piece for _ in range((side // 256) ** 2))
    tifffile.imwrite(folder / "big.tiff", tiles, shape=(side, side, 3), dtype="uint8", tile=(256, 256))
    return folder


def test_memory_follows_the_tile_and_work_is_spread(tmp_path, monkeypatch):
    source, executor, decoded_while, reads = big_slide(tmp_path / "in", 8192), SerialExecutor(), [], []
    decode, read = tiff_pyramid._decoded, storage.read_bytes
    monkeypatch.setattr(
        tiff_pyramid, "_decoded", lambda *arguments: decoded_while.append(executor.stages[-1]) or decode(*arguments)
    )
    monkeypatch.setattr(
        storage, "read_bytes", lambda path, *span: (path.endswith("tiff") and reads.append(span)) or read(path, *span)
    )
    tracemalloc.start()
    convert("hubmap", source, tmp_path / "out", executor, tile=250, shard_mb=10)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100e6
    assert executor.stages.count("write") >= 8
    assert 32 * 32 <= decoded_while.count("write") < 1.25 * 32 * 32
    assert all(span and span[1] < 10e6 for span in reads)


def test_uneven_tissue_still_gives_even_mixed_shards(tmp_path):
    for number in range(3):
        picture = np.full((1200, 1200, 3), 245, np.uint8)
        picture[: 300 * (number + 1), 200 * number :] = noise((300 * (number + 1), 1200 - 200 * number, 3), number, 150)
        (tmp_path / "in").mkdir(exist_ok=True)
        tifffile.imwrite(tmp_path / f"in/s{number}.tif", picture, tile=(16, 16))
    shards = convert("hubmap", tmp_path / "in", tmp_path / "out", tile=32, shard_mb=0.3).shards
    assert len(shards) >= 10
    assert sum(abs(shard.bytes - 3e5) > 3e4 for shard in shards) <= 1
    assert len({(row["shard"], row["slide"]) for row in index(tmp_path / "out")}) > 1.5 * len(shards)


def test_the_sets_of_tiles_and_the_region(tmp_path):
    picture, mask = np.full((32, 192, 3), 240, np.uint8), np.zeros((32, 192), bool)
    picture[:, 32:64] = 3  # unscanned
    picture[:, 64:128] = picture[:, 160:] = (220, 150, 190)
    mask[5, 100] = mask[5, 130] = True  # the second lies on bare glass
    source = slide_folder(tmp_path / "in", written(picture), mask)
    cortex = {"type": "Polygon", "coordinates": [[[0, 0], [97, 0], [97, 32], [0, 32]]]}
    (source / "s-anatomical-structure.json").write_text(
        json.dumps([{"geometry": cortex, "properties": {"classification": {"name": "Cortex"}}}])
    )

    def kept(**options):
        convert("hubmap", source, tmp_path / "out", tile=32, overwrite=True, **options)
        return sorted(row["x"] // 32 for row in index(tmp_path / "out"))

    assert kept() == [2, 3, 4, 5]
    assert kept(tiles="positive") == [3, 4]
    assert kept(tiles="negative") == [2, 5]
    assert kept(tiles="all") == [0, 1, 2, 3, 4, 5]
    assert kept(region="cortex") == [2, 3]
    with pytest.raises(ScanshardError, match=r"no region 'Medulla' \(it has Cortex\)"):
        kept(region="Medulla")


def test_outlines_give_the_same_shards_as_their_rle(tmp_path):
    mask = np.zeros_like(MASK)
    mask[70:200, 80:150] = mask[10:20, 300:390] = True
    mask[100:120, 90:110] = False

    def box(x0, y0, x1, y1):
        return [[x0, y0], [x1, y0], [x1, y1], [x0, y1], [x0, y0]]

    source = slide_folder(tmp_path / "in", mask=mask)
    convert("hubmap", source, tmp_path / "rle", tile=64, downscale=2)
    (source / "train.csv").unlink()
    shape = {
        "type": "MultiPolygon",
        "coordinates": [[box(80, 70, 150, 200), box(90, 100, 110, 120)], [box(300, 10, 390, 20)]],
    }
    (source / "s.json").write_text(json.dumps({"type": "FeatureCollection", "features": [{"geometry": shape}]}))
    convert("hubmap", source, tmp_path / "json", tile=64, downscale=2)
    assert shard_bytes(tmp_path / "rle") == shard_bytes(tmp_path / "json")
    (source / "s.json").unlink()
    regions = [
        f'<Region Type="1" NegativeROA="{cut}"><Vertex X="{x0}" Y="{y0}"/><Vertex X="{x1}" Y="{y1}"/></Region>'
        for cut, x0, y0, x1, y1 in ((0, 80, 70, 150, 200), (1, 90, 100, 110, 120), (0, 300, 10, 390, 20))
    ]
    (source / "s.xml").write_text(f"<Annotations><Annotation>{''.join(regions)}</Annotation></Annotations>")
    convert("hubmap", source, tmp_path / "xml", tile=64, downscale=2)
    assert shard_bytes(tmp_path / "rle") == shard_bytes(tmp_path / "xml")


def test_an_rle_that_does_not_fit_names_the_slide(tmp_path):
    with pytest.raises(
        ScanshardError, match=r"train.csv, slide s: its RLE reaches pixel 121,304, and the image has only 121,303"
    ):
        convert("hubmap", slide_folder(tmp_path / "in", mask=np.ones((301 * 403 + 1, 1))), tmp_path / "out")


@pytest.mark.parametrize("seed", range(3))
def test_splits_go_by_donor(tmp_path, said, seed):
    for id in "abcdeft":
        (tmp_path / "in" / ("test" if id == "t" else "train")).mkdir(parents=True, exist_ok=True)
        written(PICTURE[100:164, 100:164])(tmp_path / "in" / ("test" if id == "t" else "train") / f"{id}.tiff")
    write_csv(tmp_path / "in/train.csv", [("id", "encoding"), *((id, "1 5") for id in "abcdef")])
    donors = zip((f"{id}.tiff" for id in "abcdeft"), (1, 1, 2, 2, 3, 3, 3), strict=True)
    write_csv(tmp_path / "in/HuBMAP-20-dataset_information.csv", [("image_file", "patient_number"), *donors])
    convert("hubmap", tmp_path / "in", tmp_path / "out", tile=64, validation=0.5, seed=seed)
    split = {row["slide"]: row["split"] for row in index(tmp_path / "out")}
    assert (split["a"], split["c"], split["e"], split["t"]) == (split["b"], split["d"], split["f"], "test")
    assert "share a donor" in said()


def test_bad_slides_are_rejected_whole_and_by_name(tmp_path, monkeypatch, said):
    source = slide_folder(tmp_path / "in")
    with open(source / "train.csv", "a") as table:
        table.write("absent,1 1\n")
    (source / "cut.tiff").write_bytes((source / "s.tiff").read_bytes()[:-2000])
    content = bytearray((source / "s.tiff").read_bytes())
    content[-900:-800] = bytes(100)
    (source / "rotten.tiff").write_bytes(content)
    (source / "text.svs").write_text("no")
    written(PICTURE.astype(np.uint16))(source / "deep.tif")
    written(np.stack([PICTURE] * 2))(source / "stack.tif")
    LAYOUTS["one deflate strip"](source / "strip.tif")
    shutil.copy(source / "train.csv", source / "notes.txt")
    monkeypatch.setattr("scanshard.support.limits.MAX_SEGMENT_BYTES", 100_000)

    convert("hubmap", source, tmp_path / "out", tile=16, shard_mb=0.02, max_rejected=1)
    assert {tile["slide"] for tile in records(tmp_path / "out").values()} == {b"s"}
    reasons = {
        "train/absent.tiff": "missing",
        "cut.tiff": "cut short",
        "rotten.tiff": "cannot be decoded",
        "text.svs": "not TIFF",
        "deep.tif": "16 bits",
        "stack.tif": "6 full-size planes",
        "strip.tif": "must be decoded whole",
        "notes.txt": "not a TIFF",
    }
    assert all(reasons[path] in each["reason"] for path, each in rejects(tmp_path / "out").items())
    assert manifest(tmp_path / "out")["inputs"] == {"found": 9, "written": 1, "skipped": 1, "rejected": 7}


def test_a_whole_decode_is_announced(tmp_path, monkeypatch, said):
    monkeypatch.setattr("scanshard.sources.slides.blocks._WHOLE_DECODE_BYTES", 1000)
    convert("hubmap", slide_folder(tmp_path / "in", LAYOUTS["one deflate strip"]), tmp_path / "out", tile=64)
    assert "s.tiff is stored in compressed pieces of 363.9 kB, and each must be decoded whole" in said()
