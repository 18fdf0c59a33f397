"""Synthetic slides and annotations, written with other libraries than those that read them where there is one."""

import json
from pathlib import Path

import imagecodecs
import numpy as np
import pydicom
import tifffile
from PIL import Image
from pydicom import uid
from pydicom.dataset import Dataset, FileMetaDataset
from pydicom.encaps import encapsulate

import scanshard
from tests.support import index, read_csv, write_csv


def tissue(height=300, width=400, seed=0, channels=3, dtype=np.uint8, grain=12):
    """Smooth and different everywhere, so that a misplaced pixel shows and resampling changes little."""
    coarse = np.random.default_rng(seed).uniform(40, 190, (channels, height // grain + 2, width // grain + 2))
    planes = [np.asarray(Image.fromarray(each.astype("f")).resize((width, height), Image.BICUBIC)) for each in coarse]
    return (np.stack(planes, axis=2).clip(0, 255) * (1 if dtype == np.uint8 else 16)).astype(dtype)


def write_slide(path, pixels, mpp=0.5, levels=(1,), **more):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with tifffile.TiffWriter(path) as writer:
        for step in levels:
            small = pixels if step == 1 else np.asarray(Image.fromarray(pixels).reduce(step))
            scale = {"resolution": (1e4 / mpp / step,) * 2, "resolutionunit": 3} if mpp else {}
            writer.write(small, **{"tile": (64, 64), "metadata": None, **scale, **more})
    return Path(path)


def square(left, top, right, bottom):
    return [[left, top], [right, top], [right, bottom], [left, bottom], [left, top]]


def write_geojson(path, *shapes):
    """Each shape is a class and its rings."""
    features = [
        {
            "type": "Feature",
            "geometry": {"type": "Polygon", "coordinates": rings},
            "properties": {"classification": {"name": name}} if name else {},
        }
        for name, *rings in shapes
    ]
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(json.dumps({"type": "FeatureCollection", "features": features}))


def write_dicom_level(path, pixels, mpp, series="1.2.3", kind="VOLUME", side=64, form="raw", order=None, patient="P1"):
    """`order` lists the frames that a sparse file keeps. `form` is raw, jpeg, or jpegls without an offset table."""
    height, width, _ = pixels.shape
    padded = np.pad(pixels, ((0, -height % side), (0, -width % side), (0, 0)))
    corners = [(top, left) for top in range(0, height, side) for left in range(0, width, side)]
    corners = corners if order is None else [corners[at] for at in order]
    frames = [np.ascontiguousarray(padded[top : top + side, left : left + side]) for top, left in corners]

    def item(**attributes):
        found = Dataset()
        found.update(attributes)
        return found

    own = item(
        SOPClassUID=uid.VLWholeSlideMicroscopyImageStorage,
        SOPInstanceUID=uid.generate_uid(entropy_srcs=[str(path)]),
        SeriesInstanceUID=series,
        PatientID=patient,
        Modality="SM",
        ImageType=["ORIGINAL", "PRIMARY", kind, "NONE"],
        DimensionOrganizationType="TILED_FULL" if order is None else "TILED_SPARSE",
        TotalPixelMatrixRows=height,
        TotalPixelMatrixColumns=width,
        Rows=side,
        Columns=side,
        NumberOfFrames=len(frames),
        SamplesPerPixel=3,
        PlanarConfiguration=0,
        PhotometricInterpretation="YBR_FULL_422" if form == "jpeg" else "RGB",
        BitsAllocated=8,
        BitsStored=8,
        HighBit=7,
        PixelRepresentation=0,
        SharedFunctionalGroupsSequence=[item(PixelMeasuresSequence=[item(PixelSpacing=[mpp / 1000] * 2)])],
    )
    if order is not None:
        places = [
            item(RowPositionInTotalImagePixelMatrix=top + 1, ColumnPositionInTotalImagePixelMatrix=left + 1)
            for top, left in corners
        ]
        own.PerFrameFunctionalGroupsSequence = [item(PlanePositionSlideSequence=[place]) for place in places]
    own.file_meta = FileMetaDataset()
    syntaxes = {"raw": uid.ExplicitVRLittleEndian, "jpeg": uid.JPEGBaseline8Bit, "jpegls": uid.JPEGLSLossless}
    own.file_meta.TransferSyntaxUID = syntaxes[form]
    if form == "raw":
        own.PixelData = b"".join(frame.tobytes() for frame in frames)
    else:
        encode = imagecodecs.jpeg8_encode if form == "jpeg" else imagecodecs.jpegls_encode
        own.PixelData = encapsulate([bytes(encode(frame)) for frame in frames], has_bot=form == "jpeg")
    own["PixelData"].VR = "OB"
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    pydicom.dcmwrite(path, own, enforce_file_format=True)
    return Path(path)


def mosaic(dataset, slide=None, feature="image"):
    """A slide's stored tiles, put together again. Where there is none it is -1."""
    rows = {row["id"]: row for row in index(dataset) if slide in (None, row["slide"])}
    examples = [
        (rows[example["id"].decode()], example[feature])
        for split in {row["split"] for row in rows.values()}
        for example in scanshard.read(dataset, split, raw=True)
        if example["id"].decode() in rows
    ]
    first, (side, _, channels) = examples[0][0], examples[0][1].shape
    width, height = (
        round(first[f"slide_{name}"] / by) for name, by in zip(("width", "height"), first["scale"], strict=True)
    )
    whole = np.full((height + side, width + side, channels), -1, np.float32)
    for row, values in examples:
        whole[row["top"] : row["top"] + side, row["left"] : row["left"] + side] = values
    return whole[:height, :width]


def write_changed_field(path, folder, density, coarser):
    """The field with its optical density scaled, and with pixels that are `coarser` times as large."""
    pixels = np.rint(255 * (tifffile.imread(path) / 255) ** density).astype(np.uint8)
    write_slide(folder / path.name, np.asarray(Image.fromarray(pixels).reduce(coarser)), 0.5 * coarser)
    features = json.loads(path.with_suffix(".json").read_text())
    features = features["features"] if isinstance(features, dict) else features
    for geometry in (feature["geometry"] for feature in features):
        geometry["coordinates"] = [np.divide(ring, coarser).tolist() for ring in geometry["coordinates"]]
    (folder / f"{path.stem}.json").write_text(json.dumps(features))
    return folder


def write_witness_slides(folder, tile_of, count, side, seed=0):
    """Synthetic slides of 4 x 4 tiles. Every other one is `tumour`, and has the finding in one or two of its tiles.

    `tile_of(random, has_finding, split)` draws a tile. Returns each slide's tiles with the finding, as (left, top).
    """
    random, rows, witnesses = np.random.default_rng(seed), [["slide", "diagnosis", "split"]], {}
    for number in range(count):
        name, split = f"s{number:03d}.tif", "val" if number >= 0.7 * count else "train"
        marked = random.choice(16, random.integers(1, 3) * (number % 2), replace=False)
        tiles = np.array([tile_of(random, at in marked, split) for at in range(16)])
        write_slide(folder / name, tiles.reshape(4, 4, side, side, 3).swapaxes(1, 2).reshape(4 * side, 4 * side, 3))
        rows.append([name, "tumour" if len(marked) else "normal", split])
        witnesses[name] = {(int(at % 4 * side), int(at // 4 * side)) for at in marked}
    write_csv(folder / "labels.csv", rows)
    return witnesses


def photo_tiles(flowers, finding, side):
    """A `tile_of` that cuts real photos, of which one class is the finding. No photo is in both splits."""
    photos = {}
    for at, path in enumerate(sorted(flowers.glob("*/*.jpg"))):
        photos.setdefault((path.parent.name == finding, "val" if at % 10 < 3 else "train"), []).append(path)

    def tile_of(random, has_finding, split):
        photo = Image.open(random.choice(photos[has_finding, split])).convert("RGB")
        length = min(photo.size) * random.uniform(0.8, 1)
        left, top = (random.uniform(0, each - length) for each in photo.size)
        return np.asarray(photo.resize((side, side), box=(left, top, left + length, top + length)))

    return tile_of


def attention_on_witnesses(dataset, predictions, witnesses):
    """Of the slides with the finding: how often the tile with most attention has it, and such tiles' mean share."""
    tiles, slides = {row["id"]: row for row in index(dataset)}, {}
    for row in read_csv(predictions / "attention.csv"):
        tile = tiles[row["id"]]
        if own := witnesses[tile["slide"] + ".tif"]:
            slides.setdefault(tile["slide"], []).append((float(row["attention"]), (tile["left"], tile["top"]) in own))
    shares = [sum(share for share, is_witness in own if is_witness) for own in slides.values()]
    return np.mean([max(own)[1] for own in slides.values()]), np.mean(shares)
