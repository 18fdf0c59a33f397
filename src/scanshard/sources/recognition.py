"""Guesses the kind of data in a folder, from a sample of its files."""

import re
from collections import Counter
from collections.abc import Sequence

from scanshard import storage
from scanshard.imaging.dicom_header import looks_like_dicom
from scanshard.imaging.slide_layout import SLIDE_SUFFIX
from scanshard.imaging.volumes.files import VOLUME_SUFFIX
from scanshard.records.framing import is_record_header
from scanshard.sources.mask_pairs import mask_pairs
from scanshard.sources.masks.pairing import pair
from scanshard.sources.volumes.recognition import dicom_drawings
from scanshard.storage import FileInfo
from scanshard.tables import TABLE_NAME

_FILES_TRIED = 60
_SLIDE_BYTES = 20e6  # a smaller TIFF with no mask beside it is more likely a photo
_RSNA_SLICE = re.compile(r"(train|test)/\w+/\w+/\w+\.dcm")


def recognise(root: str, files: Sequence[FileInfo]) -> str | None:
    files = [file for file in files if file.size > 0]
    paths = {file.path for file in files}
    volumes = sum(file.size for file in files if VOLUME_SUFFIX.search(file.path))
    has_label_images = volumes and pair(paths, root, None, suffix=VOLUME_SUFFIX).masks
    if has_label_images or volumes > sum(file.size for file in files) / 2:
        return "volumes"
    pairs = mask_pairs(paths)
    masks = set(pairs.values())
    files = [file for file in files if file.path not in masks]
    tried = files[:: max(len(files) // _FILES_TRIED, 1)]
    votes = Counter(_kind_of_file(root, file, paths, file.path in pairs) for file in tried)
    kind = next((kind for kind, _ in votes.most_common() if kind), None)
    if (
        kind == "dicom"
        and paths & {"train.csv", "test.csv"}
        and any(_RSNA_SLICE.fullmatch(file.path) for file in tried)
    ):
        return "rsna"
    if kind == "dicom" and dicom_drawings(root, files):
        return "volumes"
    return kind or ("text" if any(map(TABLE_NAME.search, paths)) else None)


def _kind_of_file(root: str, file: FileInfo, paths: set[str], is_paired: bool) -> str | None:
    head = storage.read_bytes(storage.join(root, file.path), 0, 132)
    if looks_like_dicom(head):
        return "dicom"
    if is_record_header(head) or ".tfrec" in file.path:
        return "tfrecords"
    if SLIDE_SUFFIX.search(file.path):
        has_mask = paths & {"train.csv", *(SLIDE_SUFFIX.sub(ending, file.path) for ending in (".json", ".geojson"))}
        return (
            "hubmap"
            if is_paired or has_mask or file.size > _SLIDE_BYTES or file.path.endswith((".svs", ".ndpi"))
            else "images"
        )
    return "images" if head.startswith((b"\xff\xd8", b"\x89PNG")) else None
