"""Guesses the kind of data in a folder, from a sample of its files."""

import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress

from scanshard.cases.kinds import pictures
from scanshard.cases.kinds.slides import pair_annotations
from scanshard.cases.kinds.volumes import has_drawings
from scanshard.cases.pairing import PICTURE_SUFFIX, pair
from scanshard.cases.rle import open_rle_table
from scanshard.formats.dicom_header import looks_like_dicom
from scanshard.formats.records.framing import is_record_header
from scanshard.formats.slides.tiff_pyramid import tiff_pyramid
from scanshard.formats.tables import TABLE_NAME
from scanshard.formats.volumes.files import VOLUME_SUFFIX
from scanshard.sources.base import is_litter
from scanshard.sources.slides.annotations import OUTLINES_SUFFIX, probe_outlines
from scanshard.sources.slides.slides import SLIDE_NAME
from scanshard.support import storage
from scanshard.support.config.options import ConvertOptions
from scanshard.support.errors import RejectedInput, ScanshardError, SkippedInput
from scanshard.support.storage import FileInfo
from scanshard.support.storage.files import Files, is_utf8

_FILES_TRIED, _OUTLINES_TRIED = 60, 8
_SLIDE_BYTES = 20e6  # a smaller TIFF with no mask beside it is more likely a photo
_SLIDE_SIDE = 1024
_WHOLE_SLIDE = b"1.2.840.10008.5.1.4.1.1.77.1.6"  # the SOP class
_RSNA_SLICE = re.compile(r"(train|test)/\w+/\w+/\w+\.dcm")


def listed(source: str) -> tuple[str, Files]:
    """The folder that holds a source's files, and those files. The source may be one file."""
    single = storage.stat(source)
    root, files = (storage.parent(source), [single]) if single else (source, storage.list_files(source))
    return root, Files.of(file for file in files if not is_litter(file.path) and is_utf8(file.path))


def recognised_kind(source: str, listing: tuple[str, Files] | None = None) -> str:
    if kind := recognise(*(listing or listed(source))):
        return kind
    raise ScanshardError(
        f"{source} holds no DICOM, volumes, slides, photos, TFRecords or tables of text. Check the path."
    )


def lacks_labels(kind: str, source: str) -> bool:
    """Whether a folder of DICOM has neither masks nor class folders, so that only a table could label it."""
    return kind == "dicom" and bool((found := listed(source))[1]) and not pictures.has_own_labels(*found)


def recognise(root: str, files: Sequence[FileInfo]) -> str | None:
    files = [file for file in files if file.size > 0]
    paths = {file.path for file in files}
    volumes = sum(file.size for file in files if VOLUME_SUFFIX.search(file.path))
    has_label_images = volumes and pair(paths, root, None, suffix=VOLUME_SUFFIX).masks
    if has_label_images or volumes > sum(file.size for file in files) / 2:
        return "volumes"
    if any(path.lower().endswith(".mrxs") for path in paths) or _has_outlined_fields(root, paths):
        return "slides"
    has_slides = any(map(SLIDE_NAME.search, paths))
    pairing = pair_annotations(paths, root, None) if has_slides else pair(paths, root, None, suffix=PICTURE_SUFFIX)
    pairs = {images[0]: masks for images, masks in pairing.masks_of.items()}
    masks = {mask for own in pairs.values() for mask in own}
    files = [file for file in files if file.path not in masks]
    tried = files[:: max(len(files) // _FILES_TRIED, 1)]
    votes = Counter(_kind_of_file(root, file, paths, file.path in pairs) for file in tried)
    kind = next((kind for kind, _ in votes.most_common() if kind), None)
    has_rsna_names = paths & {"train.csv", "test.csv"} and any(_RSNA_SLICE.fullmatch(file.path) for file in tried)
    if kind == "dicom" and has_rsna_names:
        return "rsna"
    if kind == "dicom" and has_drawings(root, files):
        return "volumes"
    if kind == "slides" and any(path.lower() == "train.csv" and _has_runs(storage.join(root, path)) for path in paths):
        return "hubmap"
    return kind or ("text" if any(map(TABLE_NAME.search, paths)) else None)


def _has_outlined_fields(root: str, paths: set[str]) -> bool:
    """Whether photos have files of outlines. Those are opened, since JSON and XML beside photos may be anything."""
    if any(map(SLIDE_NAME.search, paths)) or not any(map(OUTLINES_SUFFIX.search, paths)):
        return False
    paired = (path for masks in pair_annotations(paths, root, None).masks_of.values() for path in masks)
    for path in sorted(filter(OUTLINES_SUFFIX.search, paired))[:_OUTLINES_TRIED]:
        with suppress(RejectedInput, SkippedInput):
            if probe_outlines(storage.join(root, path))["outlines"]:
                return True
    return False


def _has_runs(table: str) -> bool:
    with suppress(ScanshardError):
        return open_rle_table(table, ConvertOptions()) is not None
    return False


def _is_a_slide(path: str, size: int, paths: set[str]) -> bool:
    if size > _SLIDE_BYTES or "train.csv" in paths or not path.lower().endswith((".tif", ".tiff")):
        return True
    with suppress(RejectedInput, SkippedInput):
        own = tiff_pyramid(path)
        return bool(own.levels[1:] or (own.mpp and max(own.height, own.width) > _SLIDE_SIDE))
    return False


def _kind_of_file(root: str, file: FileInfo, paths: set[str], is_paired: bool) -> str | None:
    head = storage.read_bytes(storage.join(root, file.path), 0, 132)
    if looks_like_dicom(head):
        return "slides" if _WHOLE_SLIDE in storage.read_bytes(storage.join(root, file.path), 0, 1024) else "dicom"
    if is_record_header(head) or ".tfrec" in file.path:
        return "tfrecords"
    if SLIDE_NAME.search(file.path):
        return "slides" if is_paired or _is_a_slide(storage.join(root, file.path), file.size, paths) else "images"
    return "images" if head.startswith((b"\xff\xd8", b"\x89PNG")) else None
