"""Picks the elements that we read out of an ordinary DICOM file, and gives pydicom only those.

A scanner writes hundreds of others, and parsing them all costs more than compressing the pixels.
"""

import struct
from functools import lru_cache
from typing import Any

from pydicom import uid
from pydicom.datadict import dictionary_has_tag, dictionary_VR, tag_for_keyword
from pydicom.dataelem import DataElement, RawDataElement, convert_raw_data_element
from pydicom.dataset import Dataset, FileMetaDataset
from pydicom.tag import BaseTag

_KEPT_GROUPS = (0x0028, 0x5200)  # all that describes the pixels, and an enhanced image's functional groups
_KEPT_KEYWORDS = (
    *("SpecificCharacterSet", "SOPClassUID", "SOPInstanceUID", "Modality", "Manufacturer", "ImageType"),
    *("PatientID", "PatientName", "PatientBirthDate", "StudyInstanceUID", "SeriesInstanceUID", "SeriesDescription"),
    *("SliceThickness", "ImagerPixelSpacing", "PresentationLUTShape", "Laterality", "ImageLaterality"),
    *("InstanceNumber", "ImagePositionPatient", "ImageOrientationPatient"),
)
_KEPT_TAGS = frozenset(map(tag_for_keyword, _KEPT_KEYWORDS))
_PIXEL_GROUP, _ITEM_GROUP, _ITEM, _UNDEFINED = 0x7FE0, 0xFFFE, 0xE000, 0xFFFFFFFF
_PIXEL_DATA, _SOP_CLASS, _COLOUR_MODEL = 0x7FE00010, 0x00080016, 0x00280004
_LONGEST_SHARED = 96  # bytes of an element
_LONG_VRS = frozenset(b"OB OD OF OL OV OW SQ SV UC UR UT UV".split())
_SHORT_VRS = frozenset(b"AE AS AT CS DA DS DT FD FL IS LO LT PN SH SL SS ST TM UI UL US".split())
_IMPLICIT, _EXPLICIT, _LENGTH = struct.Struct("<HHI"), struct.Struct("<HH2sH"), struct.Struct("<I")
_META_START = b"DICM\x02\x00\x00\x00UL\x04\x00"


@lru_cache(maxsize=1024)
def shared_tag(number: int) -> BaseTag:
    """Returns the same object for every use of a tag, since equal tags that are different objects compare slowly."""
    return BaseTag(number)


def sifted(content: bytes, *, pixels: bool, also: frozenset[int] = frozenset()) -> Dataset | None:
    """Parses a file's kept elements, or returns None if anything about the file is unusual.

    Without `pixels`, the start of the file is enough.

    `also` are more tags to keep. Datasets share their commonest elements, so none may be changed.
    """
    if content[128:140] != _META_START:
        return None
    try:
        start = 144 + _LENGTH.unpack_from(content, 140)[0]
        meta, is_explicit = _file_meta(_kept_meta(content, start))
        elements, position = _kept(content, start, is_explicit, _KEPT_TAGS | also if also else _KEPT_TAGS)
        if pixels:
            elements[shared_tag(_PIXEL_DATA)] = _pixel_data(content, position, is_explicit)
    except Exception:  # pydicom then reads the whole file, and says what is wrong with it
        return None
    dataset = Dataset(elements)
    dataset.file_meta = meta
    dataset.set_original_encoding(not is_explicit, True)
    return dataset


def _kept_meta(content: bytes, end: int) -> tuple[bytes, ...]:
    """The SOP class and the transfer syntax."""
    kept, position = [], 144
    while position < end:
        group, element, _ = _IMPLICIT.unpack_from(content, position)
        start, position = position, _end_of_element(content, position, explicit=True)
        if group != 2 or position > end:
            raise ValueError
        if element in (0x0002, 0x0010):
            kept.append(content[start:position])
    return tuple(kept)


@lru_cache(maxsize=64)
def _file_meta(kept: tuple[bytes, ...]) -> tuple[FileMetaDataset, bool]:
    """Returns the file's meta information, and whether the file states each element's VR."""
    meta = FileMetaDataset()
    for stored in kept:
        meta.add(convert_raw_data_element(_raw(stored, explicit=True)))
    syntax = meta.TransferSyntaxUID
    if syntax not in uid.AllTransferSyntaxes or not syntax.is_little_endian or syntax.is_deflated:
        raise ValueError
    return meta, not syntax.is_implicit_VR


def _kept(content: bytes, position: int, explicit: bool, tags: frozenset[Any]) -> tuple[dict[BaseTag, Any], int]:
    """The elements before the pixels, and where those begin."""
    kept: dict[BaseTag, Any] = {}
    previous = 0x0007FFFF
    while True:
        group, number, vr, length = _EXPLICIT.unpack_from(content, position)
        if group == _PIXEL_GROUP and number:  # element 0 is only the length of the group
            return kept, position
        is_short = explicit and vr in _SHORT_VRS  # as nearly all are, which saves a call
        tag = group << 16 | number
        end = position + 8 + length if is_short else _end_of_element(content, position, explicit)
        if tag <= previous or group == 0x5600:  # out of step with the file, or spectroscopy
            raise ValueError
        if group in _KEPT_GROUPS or tag in tags:
            element = (_shared if end - position <= _LONGEST_SHARED else _raw)(content[position:end], explicit)
            kept[element.tag] = element
        previous, position = tag, end


@lru_cache(maxsize=1024)
def _shared(stored: bytes, explicit: bool) -> RawDataElement | DataElement:
    """Makes a short element once for all files, since most are the same in every slice of a series."""
    raw = _raw(stored, explicit)
    is_count = dictionary_has_tag(raw.tag) and dictionary_VR(raw.tag) == "US" and raw.VR in (None, "US")
    return convert_raw_data_element(raw) if is_count or raw.tag in (_SOP_CLASS, _COLOUR_MODEL) else raw


def _raw(stored: bytes, explicit: bool) -> RawDataElement:
    group, number, vr, _ = _EXPLICIT.unpack_from(stored)
    start = 12 if explicit and vr not in _SHORT_VRS else 8
    if (start == 12 or not explicit) and _LENGTH.unpack_from(stored, start - 4)[0] == _UNDEFINED:
        raise ValueError  # pydicom can parse such a sequence only from a file
    value, name = stored[start:], vr.decode() if explicit else None
    return RawDataElement(shared_tag(group << 16 | number), name, len(value), value, 0, not explicit, True)


def _pixel_data(content: bytes, position: int, explicit: bool) -> DataElement:
    group, number, vr, _ = _EXPLICIT.unpack_from(content, position)
    start, end = position + (12 if explicit else 8), _end_of_element(content, position, explicit)
    is_pixel_data = group << 16 | number == _PIXEL_DATA and (not explicit or vr in (b"OB", b"OW"))
    if not (is_pixel_data and start < end <= len(content)):
        raise ValueError
    is_encapsulated = _LENGTH.unpack_from(content, start - 4)[0] == _UNDEFINED
    value = content[start : end - 8] if is_encapsulated else memoryview(content)[start:end]  # without the delimiter
    tag, name = shared_tag(_PIXEL_DATA), vr.decode() if explicit else "OW"
    return DataElement(tag, name, value, is_undefined_length=is_encapsulated, already_converted=True)


def _end_of_element(content: bytes, position: int, explicit: bool) -> int:
    """Returns the position just after the element that starts at `position` (PS3.5 section 7)."""
    if not explicit:
        length, position = _LENGTH.unpack_from(content, position + 4)[0], position + 8
    else:
        _, _, vr, length = _EXPLICIT.unpack_from(content, position)
        if vr in _SHORT_VRS:
            return position + 8 + length
        length, position = _LENGTH.unpack_from(content, position + 8)[0], position + 12
        if vr not in _LONG_VRS and (vr != b"UN" or length == _UNDEFINED):
            raise ValueError
    if length != _UNDEFINED:
        return position + length
    while True:  # a sequence's items, up to its delimiter
        group, element, length = _IMPLICIT.unpack_from(content, position)
        position += 8
        if group != _ITEM_GROUP:
            raise ValueError
        if element != _ITEM:
            return position
        if length != _UNDEFINED:
            position += length
            continue
        while _IMPLICIT.unpack_from(content, position)[0] != _ITEM_GROUP:
            position = _end_of_element(content, position, explicit)
        position += 8
