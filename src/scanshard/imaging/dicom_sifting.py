"""Cuts a DICOM file down to the elements that we read, before pydicom sees it.

A scanner writes hundreds of others, and parsing them costs as much as compressing the pixels.
"""

import struct

from pydicom.datadict import tag_for_keyword

_KEPT_GROUPS = (0x0028, 0x5200)  # all that describes the pixels, and an enhanced image's functional groups
_KEPT_KEYWORDS = (
    *("SpecificCharacterSet", "SOPClassUID", "SOPInstanceUID", "Modality", "Manufacturer", "PatientID"),
    *(
        "SliceThickness",
        "ImagerPixelSpacing",
        "ImageType",
        "PresentationLUTShape",
        "StudyInstanceUID",
        "SeriesInstanceUID",
        "InstanceNumber",
    ),
    *("ImagePositionPatient", "ImageOrientationPatient"),
)
_KEPT_TAGS = frozenset(map(tag_for_keyword, _KEPT_KEYWORDS))
_PIXEL_GROUP, _ITEM_GROUP, _ITEM, _UNDEFINED = 0x7FE0, 0xFFFE, 0xE000, 0xFFFFFFFF
_LONG_VRS = frozenset(b"OB OD OF OL OV OW SQ SV UC UR UT UV".split())
_SHORT_VRS = frozenset(b"AE AS AT CS DA DS DT FD FL IS LO LT PN SH SL SS ST TM UI UL US".split())
_IMPLICIT, _EXPLICIT, _LENGTH = struct.Struct("<HHI"), struct.Struct("<HH2sH"), struct.Struct("<I")
_META_START = b"DICM\x02\x00\x00\x00UL\x04\x00"


def sifted(content: bytes) -> bytes:
    """The smaller file; or the same one, if anything about it is unusual."""
    if content[128:140] != _META_START:
        return content
    try:
        start = 144 + _LENGTH.unpack_from(content, 140)[0]
        meta = content[144:start]
        if b"1.2.840.10008.1.2.2" in meta or b"1.2.840.10008.1.2.1.99" in meta:  # big endian, and deflated
            return content
        return b"".join(
            [
                content[:140],
                _kept_meta(content, start),
                *_kept(content, start, explicit=b"1.2.840.10008.1.2\0" not in meta),
            ]
        )
    except (struct.error, ValueError, RecursionError):
        return content


def _kept_meta(content: bytes, end: int) -> bytes:
    """The SOP class and the transfer syntax, after their new length."""
    kept, position = b"", 144
    while position < end:
        group, element, _ = _IMPLICIT.unpack_from(content, position)
        start, position = position, _end_of_element(content, position, explicit=True)
        if group != 2 or position > end:
            raise ValueError
        kept += content[start:position] if element in (0x0002, 0x0010) else b""
    return _LENGTH.pack(len(kept)) + kept


def _kept(content: bytes, position: int, explicit: bool) -> list[bytes | memoryview]:
    kept: list[bytes | memoryview] = []
    previous = 0x0007FFFF
    while True:
        group, element, vr, length = _EXPLICIT.unpack_from(content, position)
        if group == _PIXEL_GROUP:
            return [*kept, memoryview(content)[position:]]
        is_short = explicit and vr in _SHORT_VRS  # as nearly all are, which saves a call
        tag, end = (
            group << 16 | element,
            position + 8 + length if is_short else _end_of_element(content, position, explicit),
        )
        if tag <= previous or group == 0x5600:  # out of step with the file, or spectroscopy
            raise ValueError
        if group in _KEPT_GROUPS or tag in _KEPT_TAGS:
            kept.append(content[position:end])
        previous, position = tag, end


def _end_of_element(content: bytes, position: int, explicit: bool) -> int:
    """PS3.5 section 7."""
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
