"""Builds the benchmarks' input once: from real images if there are any, else synthetic."""

import io
import itertools
from collections.abc import Sequence
from pathlib import Path

import imagecodecs
import numpy as np
import pydicom
import tifffile
from pydicom.encaps import encapsulate

from scanshard.commands.synthetic.ct import chest_slice, ct_file
from scanshard.formats.tables import write_table
from scanshard.sources.rsna_tables import EXAM_LABELS, ID_COLUMNS, SLICE_LABEL
from tests.volume_support import affine_of, series, write_nifti, write_series

SLICES_PER_EXAM = 250
JPEG_EVERY = 15  # exams; 6.6% of RSNA's training slices are JPEG Lossless


def ct_files(data: Path | None) -> list[bytes]:
    if data:
        paths = sorted([*(data / "ct-series").rglob("*.dcm"), *(data / "dicom-labelled").rglob("*.dcm")])
        return [path.read_bytes() for path in paths]
    random = np.random.default_rng(0)
    return [ct_file(chest_slice(random, 512), "1", "1", str(number), number) for number in range(60)]


def slices(folder: Path, data: Path | None, count: int) -> Path:
    """An RSNA-shaped tree of 512 x 512 slices."""
    if (folder / "train.csv").exists():
        return folder
    plain = ct_files(data)
    rows = []
    for number in range(count):
        exam = number // SLICES_PER_EXAM
        ids = f"{exam:012x}", f"{exam + 2**40:012x}", f"{number + 2**44:012x}"
        path = folder / "train" / ids[0] / ids[1] / f"{ids[2]}.dcm"
        path.parent.mkdir(parents=True, exist_ok=True)
        content = numbered(plain[number % len(plain)], number)
        path.write_bytes(_as_jpeg_lossless(content) if exam % JPEG_EVERY == 7 else content)
        rows.append([*ids, int(exam % 3 == 0 and number % 6 == 0), *[0] * len(EXAM_LABELS)])
    write_table(str(folder / "train.csv"), (*ID_COLUMNS, SLICE_LABEL, *EXAM_LABELS), rows)
    return folder


def numbered(content: bytes, number: int) -> bytes:
    """Writes the number into the first pixels, since a conversion drops the copies of a slice that is held out."""
    dataset, saved = pydicom.dcmread(io.BytesIO(content)), io.BytesIO()
    digits = np.frombuffer(number.to_bytes(4), np.uint8).astype("<u2").tobytes()
    dataset.PixelData = digits + dataset.PixelData[len(digits) :]
    dataset.save_as(saved)
    return saved.getvalue()


def _as_jpeg_lossless(content: bytes) -> bytes:
    dataset, saved = pydicom.dcmread(io.BytesIO(content)), io.BytesIO()
    stream = imagecodecs.jpeg8_encode(dataset.pixel_array.view(np.uint16), lossless=True, predictor=1, bitspersample=16)
    dataset.PixelData = encapsulate([bytes(stream)])
    dataset["PixelData"].VR, dataset["PixelData"].is_undefined_length = "OB", True
    dataset.file_meta.TransferSyntaxUID = pydicom.uid.JPEGLosslessSV1
    dataset.save_as(saved)
    return saved.getvalue()


def ct_volumes(folder: Path, data: Path | None, depths: Sequence[int], *, as_dicom: bool) -> Path:
    """A folder for each CT of 512 x 512, with a mask of two structures. Nearly all differ in their spacing."""
    if (folder / "README").exists():
        return folder
    if data:
        datasets = map(pydicom.dcmread, sorted((data / "ct-series").rglob("*.dcm")))
        planes = np.stack(
            [(each.pixel_array * each.RescaleSlope + each.RescaleIntercept).astype("i2") for each in datasets]
        )
    else:
        planes = np.stack([chest_slice(np.random.default_rng(seed), 512) for seed in range(60)])
    for number, depth in enumerate(depths):
        values, case = planes[(np.arange(depth) + 17 * number) % len(planes)], folder / f"ct{number}"
        side, thickness = 0.66 + 0.02 * number, (1.25, 1.5, 2.0)[number % 3]
        affine, (z, y, x) = affine_of(np.diag([side, side, thickness])), np.ogrid[-1 : 1 : depth * 1j, :512, :512]
        reach = (2.5 * z).astype("f") ** 2 + ((y - 240) / 110).astype("f") ** 2 + ((x - 180) / 120).astype("f") ** 2
        write_nifti(case / "mask.nii.gz", np.add(reach < 1, reach < 0.04, dtype=np.uint8).T, affine)
        if as_dicom:
            write_series(case / "dicom", series(values.T, affine, f"P{number}"))
        else:
            write_nifti(case / "image.nii.gz", values.T, affine)
    (folder / "README").write_text("Made for the benchmarks.")
    return folder


def slides(folder: Path, data: Path | None, count: int, width: int, height: int) -> Path:
    """A HuBMAP-shaped folder of tiled, uncompressed BigTIFF mosaics, with their RLE."""
    if (folder / "train.csv").exists():
        return folder
    (folder / "train").mkdir(parents=True, exist_ok=True)
    pairs = fields(data)
    rows = []
    for number in range(count):
        picks = np.random.default_rng(number).integers(0, len(pairs), (height // 960 + 1, width // 1920 + 1))
        tiles = (
            pairs[picks[y // 960, x // 1920]][0][y % 960 :, x % 1920 :][:240, :240]
            for y, x in itertools.product(range(0, height, 240), range(0, width, 240))
        )
        path = folder / "train" / f"slide{number}.tiff"
        tifffile.imwrite(
            path, tiles, shape=(height, width, 3), dtype="uint8", tile=(240, 240), bigtiff=True, photometric="rgb"
        )
        runs = []
        for column in range(picks.shape[1]):
            strip = np.vstack([pairs[pick][1] for pick in picks[:, column]])[:height, : width - column * 1920]
            edges = np.flatnonzero(np.diff(strip.T.ravel(), prepend=False, append=False)).reshape(-1, 2)
            runs += [f"{start + 1 + column * 1920 * height} {end - start}" for start, end in edges]
        rows.append((path.stem, " ".join(runs)))
    write_table(str(folder / "train.csv"), ("id", "encoding"), rows)
    return folder


def scanner_slides(folder: Path, data: Path | None, count: int, side: int, glass: float = 0) -> Path:
    """Pyramidal SVS mosaics as an Aperio scanner writes them: 240-pixel JPEG tiles of quality 80."""
    folder.mkdir(parents=True, exist_ok=True)
    for number in range(count):
        if (path := folder / f"slide{number}.svs").exists():
            continue
        pictures = [pixels for pixels, _ in fields(data)]
        picks = np.random.default_rng(number).integers(0, len(pictures), (side // 960 + 1, side // 1920 + 1))
        whole = np.empty((side, side, 3), np.uint8)
        for top, row in zip(range(0, side, len(pictures[0])), picks, strict=False):
            whole[top : top + len(pictures[0])] = np.hstack([pictures[pick] for pick in row])[: side - top, :side]
        if glass:
            _keep_a_disc(whole, 1 - glass)
        with tifffile.TiffWriter(draft := folder.with_suffix(".draft")) as writer:
            for step in (1, 4, 16):
                writer.write(
                    whole[::step, ::step],
                    tile=(240, 240),
                    compression="jpeg",
                    compressionargs={"level": 80},
                    description="Aperio Image Library|AppMag = 20|MPP = 0.5",
                    metadata=None,
                )
        draft.rename(path)
    return folder


def _keep_a_disc(picture: np.ndarray, share: float) -> None:
    """Everything outside it becomes glass, with a sensor's noise."""
    side = len(picture)
    noise = np.random.default_rng(0).normal((242, 242, 244), 2, (97, side, 3)).astype(np.uint8)
    for y, row in enumerate(picture):
        reach = int(max(share * side**2 / np.pi - (y - side / 2) ** 2, 0) ** 0.5)
        for outside in (slice(0, side // 2 - reach), slice(side // 2 + reach, side)):
            row[outside] = noise[y % len(noise), outside]


def small_photos(folder: Path, count: int) -> Path:
    """Synthetic PNG files of 32 x 32, in two class folders."""
    if not (folder / "1" / f"{count - 1}.png").exists():
        random = np.random.default_rng(0)
        for number in range(count):
            (folder / str(number % 2)).mkdir(parents=True, exist_ok=True)
            pixels = random.integers(0, 64, (32, 32, 3), np.uint8)
            (folder / str(number % 2) / f"{number}.png").write_bytes(imagecodecs.png_encode(pixels))
    return folder


def fields(data: Path | None) -> list[tuple[np.ndarray, np.ndarray]]:
    """Pictures of 1920 x 960 with their masks."""
    if data is None:
        from scanshard.commands.synthetic.slides import tissue_field

        return [tissue_field(np.random.default_rng(seed), 960, 1920, margin=0) for seed in range(5)]
    folder = data / "histology/glomeruli-ihc"
    pairs = zip(sorted(folder.glob("*.jpg")), sorted(folder.glob("*_mask.png")), strict=True)
    return [(imagecodecs.imread(image)[:960], imagecodecs.imread(mask)[:960] > 0) for image, mask in pairs]
