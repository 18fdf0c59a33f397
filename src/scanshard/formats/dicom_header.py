"""Recognises DICOM files by their content and reads their attributes."""

import io
import math
import struct
import zlib
from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any, BinaryIO, cast

import pydicom
from pydicom import uid
from pydicom.datadict import dictionary_VR
from pydicom.dataelem import RawDataElement
from pydicom.dataset import Dataset
from pydicom.multival import MultiValue
from pydicom.tag import BaseTag, Tag

from scanshard.formats.dicom_sifting import shared_tag, sifted
from scanshard.support import identifiers, limits, storage
from scanshard.support.errors import MissingFileError, RejectedInput, SkippedInput, rejecting
from scanshard.support.storage.local import explained

NOT_DICOM = "not a DICOM file"
_DICOM_SUFFIXES = (".dcm", ".dicom", ".ima")
_SOP_CLASS_TAG = 0x00080016
_LARGE_ELEMENT = 2**20
_HEADER_BYTES = 2**15  # holds nearly every header, and lies within the first request to a bucket
_HOUNSFIELD_TYPES = ("", "HU", "US")  # the last is "unspecified"
SCREENS = ("SCREEN SAVE", "DOSE REPORT", "CT_SOM5 PROT", "DOSE_INFO")  # values of Image Type
_NOT_SLICES = {"LOCALIZER", *SCREENS}
_MODALITIES = {"CT Image": "CT", "MR Image": "MR", "PET Image": "PT", "Positron Emission": "PT"}
_NOT_PICTURES = {"RTDOSE": "a dose grid", "SEG": "a segmentation"}  # they have pixels, but are not scans
_as_uid = lru_cache(maxsize=64)(uid.UID)


def open_dicom(path: str) -> Dataset:
    try:
        return read_dicom(storage.read_bytes(path), path)
    except MissingFileError as error:
        raise RejectedInput("the file is missing; download it again") from error


def read_dicom(content: bytes, name: str) -> Dataset:
    """Parses an image with its pixels. The result may have only the attributes that `dicom_sifting` keeps."""
    return require_image(sifted(content, pixels=True) or parse_dicom(io.BytesIO(content), name, pixels=True))


def open_header(path: str, *, whole: bool = False) -> Dataset:
    """Reads an image's header. Without `whole`, it may have only the attributes that `dicom_sifting` keeps."""
    return require_image(open_any_header(path, None if whole else bool))


def open_any_header(
    path: str, is_enough: Callable[[Dataset], bool] | None = None, also: frozenset[int] = frozenset()
) -> Dataset:
    """Reads any object's header. With `is_enough`, it first tries only the sifted attributes and the tags in `also`."""
    with explained("read", path), storage.open_read(path) as file:
        if is_enough and (kept := sifted(file.read(_HEADER_BYTES), pixels=False, also=also)) and is_enough(kept):
            return kept
        file.seek(0)
        return parse_dicom(file, path, pixels=False)


def parse_dicom(file: BinaryIO, name: str, *, pixels: bool) -> Dataset:
    """Parses any DICOM object, even one without an image. Raises the reason to skip or reject the file."""
    head = file.read(132)
    if not looks_like_dicom(head):
        base = name.rpartition("/")[2].lower()
        if base.endswith(_DICOM_SUFFIXES) and not base.startswith("._"):  # macOS leaves ._ twins behind
            problem = "its content is not DICOM" if head else "the file is empty"
            raise RejectedInput(f"{problem}; export or download it again")
        raise SkippedInput(NOT_DICOM)
    file.seek(0)
    with rejecting("its header cannot be read"):
        _limit_inflation(file)
        bounded = file if isinstance(file, io.BytesIO) else cast(BinaryIO, _BoundedReads(file))
        return pydicom.dcmread(bounded, force=True, stop_before_pixels=not pixels)


class _BoundedReads:
    """Wraps a file so that a read takes memory only for the bytes that exist, whatever length an element declares."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self.seek, self.tell = file, file.seek, file.tell

    def read(self, length: int = -1) -> bytes:
        if length > _LARGE_ELEMENT:
            position = self.tell()
            length = min(length, self.seek(0, io.SEEK_END) - position)
            self.seek(position)
        return self._file.read(length)


def _limit_inflation(file: BinaryIO) -> None:
    """Rejects a deflated file that is too large. pydicom would inflate it whole before reading any of the header."""
    head = file.read(1024)
    if uid.DeflatedExplicitVRLittleEndian.encode() in head and head[128:136] == b"DICM\2\0\0\0":
        file.seek(144 + int.from_bytes(head[140:144], "little"))
        inflater, size = zlib.decompressobj(-zlib.MAX_WBITS), 0
        while size <= limits.MAX_INFLATED_BYTES and not inflater.eof and (part := file.read(2**14)):
            size += len(inflater.decompress(part))
        if size > limits.MAX_INFLATED_BYTES:
            raise RejectedInput(f"it inflates past the limit of {limits.MAX_INFLATED_BYTES:,} bytes; check the file")
    file.seek(0)


def looks_like_dicom(head: bytes) -> bool:
    """True for the Part 10 magic, or for a bare data set that opens with a plausible element."""
    if head[128:132] == b"DICM" or head[:4] == b"DICM":
        return True
    if len(head) < 8:
        return False
    explicit = head[4:6] in (b"UL", b"UI", b"CS", b"OB", b"SH", b"LO", b"DA", b"UN")
    for order in "<>":
        group, element, length = struct.unpack(order + "HHI", head[:8])
        if group in (0x0002, 0x0008) and element <= 0x0070 and (explicit or 0 < length <= 256):
            return True
    return False


@rejecting("its header cannot be read")
def require_image(dataset: Dataset) -> Dataset:
    modality = text(dataset, "Modality")
    if modality in _NOT_PICTURES:
        raise SkippedInput(f"{_NOT_PICTURES[modality]}, not a scan")
    classes = [_as_uid(text(dataset.file_meta, "MediaStorageSOPClassUID")), _as_uid(text(dataset, "SOPClassUID"))]
    if uid.VLWholeSlideMicroscopyImageStorage in classes:  # one of its images shows the label, which can name a patient
        raise SkippedInput("part of a whole slide, not a scan; use `convert slides`")
    is_empty_object = not _value(dataset, "Rows") and any(each and "Image Storage" not in each.name for each in classes)
    is_spectrum = has(dataset, "SpectroscopyData") or uid.MRSpectroscopyStorage in classes
    if not has(dataset, "Rows") or is_empty_object or is_spectrum:
        if "SOPClassUID" not in dataset and any(tag > _SOP_CLASS_TAG for tag in dataset.keys()):  # noqa: SIM118
            raise SkippedInput("a fragment of DICOM with no SOP class and no image")
        names = [sop_class.name for sop_class in classes if sop_class]
        if any("Image Storage" in name for name in names) or not (names or len(dataset)):
            raise RejectedInput("its header ends before the image; export or download the file again")
        raise SkippedInput(f"a DICOM object without an image ({names[0] if names else 'no SOP class'})")
    height, width, frames = int(dataset.Rows), int(dataset.Columns), frame_count(dataset)
    if not 0 < height * width <= limits.MAX_IMAGE_PIXELS or not 0 < frames <= limits.MAX_FRAMES:
        raise RejectedInput(
            f"it declares {frames:,} frames of {width} x {height}, outside the limits of "
            f"{limits.MAX_FRAMES:,} frames and {limits.MAX_IMAGE_PIXELS:,} pixels; check the file"
        )
    return dataset


def modality_of(dataset: Dataset) -> str:
    """An anonymiser may remove Modality, and the SOP class then tells it."""
    if modality := text(dataset, "Modality"):
        return modality
    meta = getattr(dataset, "file_meta", Dataset())
    sop_class = _as_uid(text(dataset, "SOPClassUID")) or _as_uid(text(meta, "MediaStorageSOPClassUID"))
    return next((code for words, code in _MODALITIES.items() if sop_class and words in sop_class.name), "")


def secrets_in(dataset: Dataset) -> frozenset[str]:
    """The words of the patient's name, birth date and record number."""
    return identifiers.of_patient(*(text(dataset, key) for key in ("PatientName", "PatientBirthDate", "PatientID")))


def side_of(dataset: Dataset) -> str:
    """L or R for an image of one breast, eye or limb, and otherwise nothing."""
    of_frame = text(frame_attributes(dataset, 0, "FrameAnatomySequence"), "FrameLaterality")
    side = (text(dataset, "ImageLaterality") or of_frame or text(dataset, "Laterality")).upper()
    return side[0] if side in ("L", "R", "LEFT", "RIGHT") else ""


def is_hounsfield(dataset: Dataset, frame: int = 0) -> bool:
    """Whether a frame is in Hounsfield units. A CT scanner also writes localisers, dose screens and other maps."""
    if modality_of(dataset) != "CT" or _NOT_SLICES & set(text(dataset, "ImageType").upper().split("\\")):
        return False
    unit = text(frame_attributes(dataset, frame, "PixelValueTransformationSequence"), "RescaleType").upper()
    return unit in _HOUNSFIELD_TYPES or unit.startswith(("HU", "HOUNS"))


def frame_count(dataset: Dataset) -> int:
    return int(dataset.NumberOfFrames or 1) if has(dataset, "NumberOfFrames") else 1


def has(dataset: Dataset, keyword: str) -> bool:
    return _tag_and_vr(keyword)[0] in dataset.keys()  # noqa: SIM118 - several times quicker than asking the dataset


@cache
def _tag_and_vr(keyword: str) -> tuple[BaseTag, str]:
    return shared_tag(int(Tag(keyword))), dictionary_VR(keyword)


def _value(dataset: Dataset, keyword: str) -> Any:
    """Returns an attribute's value. Numbers and codes are decoded here, which is ten times faster than in pydicom."""
    tag, vr = _tag_and_vr(keyword)
    element = dataset._dict.get(tag)  # as stored, without pydicom's slow lookup
    if not isinstance(element, RawDataElement):
        return None if element is None else element.value
    if element.value and vr in ("DS", "IS", "CS"):
        spelled = element.value.decode("ascii").strip(" \0")
        return spelled if vr == "CS" else spelled.split("\\")
    if vr == "US or SS" and element.VR in ("US", "SS") and element.length == 2:
        return int.from_bytes(
            element.value or b"", "little" if element.is_little_endian else "big", signed=element.VR == "SS"
        )
    return dataset[tag].value


def text(dataset: Dataset, keyword: str) -> str:
    """A descriptive attribute; blank if absent or malformed, since that is no reason to lose an image."""
    try:
        value = _value(dataset, keyword)
    except Exception:
        return ""
    if isinstance(value, MultiValue):
        value = "\\".join(map(str, value))
    return "" if value is None else str(value).strip(" \0")


def numbers(dataset: Dataset, keyword: str) -> list[float]:
    """The values of a descriptive numeric attribute; none if absent or malformed."""
    try:
        if (value := _value(dataset, keyword)) is None:
            return []
        values = [float(each) for each in (value if isinstance(value, MultiValue | list) else [value])]
    except Exception:
        return []
    return values if all(map(math.isfinite, values)) else []


def frame_attributes(dataset: Dataset, frame: int, macro: str) -> Any:
    """Where a frame's attributes live: its own functional group, the shared one, or the top (PS3.3 C.7.6.16)."""
    for keyword, position in (("PerFrameFunctionalGroupsSequence", frame), ("SharedFunctionalGroupsSequence", 0)):
        groups = _value(dataset, keyword)
        if groups and position < len(groups) and groups[position].get(macro):
            return groups[position].get(macro)[0]
    return dataset
