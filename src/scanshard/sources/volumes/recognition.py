"""Tells `init` whether a folder of DICOM has masks drawn on its series."""

import posixpath
from collections import defaultdict
from collections.abc import Sequence

from pydicom import uid

from scanshard.support import storage
from scanshard.support.storage import FileInfo
from scanshard.support.threads import map_ahead

_FOLDERS_TRIED = 300
_LABEL_MAP_STORAGE = "1.2.840.10008.5.1.4.1.1.66.7"
_DRAWINGS = (uid.RTStructureSetStorage, uid.SegmentationStorage, _LABEL_MAP_STORAGE)


def dicom_drawings(root: str, files: Sequence[FileInfo]) -> bool:
    """Whether the folder seems to hold an RTSTRUCT or a SEG.

    Such a file has a folder of its own, or differs from the slices in name or size. So only the first, last, smallest
    and largest files of each folder are opened.
    """
    folders = defaultdict(list)
    for file in (file for file in files if file.size > 0):
        folders[posixpath.dirname(file.path)].append(file)
    tried = {
        pick(own, key=key).path
        for own in list(folders.values())[:_FOLDERS_TRIED]
        for pick in (min, max)
        for key in (lambda file: file.path, lambda file: file.size)
    }
    heads = map_ahead(
        lambda path: storage.read_bytes(storage.join(root, path), 0, 1024), tried, storage.requests_ahead(root)
    )
    return any(each.encode() in head for head in heads for each in _DRAWINGS)
