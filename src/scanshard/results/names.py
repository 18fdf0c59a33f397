"""Names for the files that are written for each record."""

import itertools
import re
from collections.abc import Sequence

_EXTENSION = re.compile(r"\.(nii(\.gz)?|nrrd|dcm|dicom|ima|png|jpe?g|bmp|gif|tiff?|webp)(?=(#\d+)?$)", re.IGNORECASE)
_LONGEST_NAME = 200  # bytes, which leaves room for an ending


def file_stems(ids: Sequence[str]) -> dict[str, str]:
    """A path for each id that keeps its folders, stays below the output's own, and is unique in any case of letters.

    >>> list(file_stems(["a/b.nii.gz", "a/B.nrrd", "ct#1", ".", "../x"]).values())
    ['a/b', 'a/B-2', 'ct_1', 'volume', '_/x']
    """
    found, taken = {}, set[str]()
    for id in ids:
        parts = re.sub(r'[#:*?"<>|\\\x00-\x1f]', "_", _EXTENSION.sub("", id)).split("/") if id != "." else ["volume"]
        short = (part.encode()[-_LONGEST_NAME:].decode(errors="ignore") for part in parts)
        first = "/".join(part if part.strip(".") else "_" for part in short)
        choices = (f"{first}-{number}" if number > 1 else first for number in itertools.count(1))
        stem = next(each for each in choices if each.casefold() not in taken)
        taken.add(stem.casefold())
        found[id] = stem
    return found
