"""`export`: a dataset's stored images and true masks, as files that any viewer opens."""

import io
from collections.abc import Iterator
from typing import Any

import imagecodecs
import numpy as np
import tifffile
from numpy.typing import NDArray

from scanshard.fields.image import Image
from scanshard.fields.mask import stored_mask
from scanshard.fields.volume import Volume
from scanshard.formats.tables import write_table
from scanshard.formats.volumes.files import as_nifti
from scanshard.results.exports.names import file_stems
from scanshard.shards.dataset import Dataset
from scanshard.shards.volumes import stored_cases
from scanshard.support import storage
from scanshard.support.errors import ScanshardError
from scanshard.support.host import process_settings
from scanshard.support.messages import counted, log
from scanshard.support.progress import progress

CASES = "cases.csv"
Files = dict[str, tuple[str, bytes]]  # the ending and the content of a case's image, and of its mask if it has one


@process_settings()
def export(dataset: storage.AnyPath, out: storage.AnyPath, *, split: str | None = None) -> int:
    """Write the stored images and masks of one split or of all: NIfTI for volumes, else PNG or TIFF.

    `cases.csv` in `out` lists them. Returns how many cases there are.
    """
    data, out = Dataset.open(dataset), storage.absolute(out)
    splits = list(data.manifest.splits) if split in (None, "all") else [str(split)]
    data.require_whole(splits)
    if not isinstance(data.schema.input, Image | Volume):
        raise ScanshardError(f"{data.folder} holds no images. Read its records with `scanshard.read`.")
    if storage.holds_anything(out):
        raise ScanshardError(f"{out} is not empty. Choose a new folder, so that no earlier file can pass for these.")
    stems, rows = file_stems(data.examples(["id"], splits)["id"].to_pylist()), []
    cases = _volumes(data, splits) if isinstance(data.schema.input, Volume) else _images(data, splits)
    with progress("Exporting", len(stems), "cases") as show:
        for row, files in cases:
            paths = {name: f"{name}s/{stems[row['id']]}{ending}" for name, (ending, _) in files.items()}
            for name, (_, content) in files.items():
                storage.write_bytes(storage.join(out, paths[name]), content)
            rows.append((row["id"], paths["image"], paths.get("mask", ""), row["split"]))
            show(len(rows))
    write_table(storage.join(out, CASES), ("id", "image", "mask", "split"), sorted(rows))
    log.info("Wrote %s to %s, and listed them in %s.", counted(len(rows), "case"), out, CASES)
    return len(rows)


def _volumes(dataset: Dataset, splits: list[str]) -> Iterator[tuple[dict[str, Any], Files]]:
    for case in stored_cases(dataset, splits):
        whole = case.whole()
        arrays = {"image": whole.values, "mask": whole.mask}
        yield (
            case.rows[0],
            {name: (".nii.gz", as_nifti(own, case.grid)) for name, own in arrays.items() if own is not None},
        )


def _images(dataset: Dataset, splits: list[str]) -> Iterator[tuple[dict[str, Any], Files]]:
    for row in dataset.index(["id", "split", "shard", "offset", "length"], splits).to_pylist():
        record = dataset.record(row)
        mask = {"mask": _picture(stored_mask(record))} if "mask" in record else {}
        yield row, {"image": _picture(Image().decode(record))} | mask


def _picture(pixels: NDArray[Any]) -> tuple[str, bytes]:
    """Both formats keep every value, and PNG is used where it can hold them."""
    plain = np.ascontiguousarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
    if pixels.shape[2] in (1, 3) and pixels.dtype in (np.uint8, np.uint16):
        return ".png", bytes(imagecodecs.png_encode(plain, 3))
    content = io.BytesIO()
    tifffile.imwrite(content, plain, photometric="minisblack", planarconfig="contig", compression="zlib")
    return ".tiff", content.getvalue()
