"""What the Decathlon's and nnU-Net's `dataset.json` says, and the patients and splits that paths name."""

import json
import posixpath
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from scanshard import storage
from scanshard.imaging.volumes.files import VOLUME_SUFFIX
from scanshard.support.errors import ScanshardError, one_line

DESCRIPTION = "dataset.json"

_OF_A_FILE = re.compile(r"_00\d\d$|[_. -](images?|img|volume|scan)$", re.IGNORECASE)


@dataclass(frozen=True)
class Description:
    """The names of a data set's label values and channels."""

    labels: Mapping[str, str] = field(default_factory=dict)
    channels: tuple[str, ...] = ()


def read_descriptions(root: str, paths: Iterable[str]) -> dict[str, Description]:
    """By the folder that each describes."""
    own = (path for path in paths if posixpath.basename(path) == DESCRIPTION)
    return {posixpath.dirname(path): _read(storage.join(root, path)) for path in own}


def description_for(path: str, descriptions: Mapping[str, Description]) -> Description:
    above = [folder for folder in descriptions if not folder or path.startswith(f"{folder}/")]
    return descriptions[max(above, key=len)] if above else Description()


def _read(path: str) -> Description:
    try:
        content = json.loads(storage.read_bytes(path))
        # The Decathlon lists names by value, and nnU-Net values by name. A list of values is a region, not a label.
        pairs = [
            (str(key), value) if isinstance(value, str) and key.isdecimal() else (str(value), key)
            for key, value in content.get("labels", {}).items()
            if not isinstance(value, list)
        ]
        channels = content.get("channel_names") or content.get("modality") or {}
        ordered = sorted(channels.items(), key=lambda pair: int(pair[0])) if isinstance(channels, dict) else []
        return Description(dict(pairs), tuple(str(name) for _, name in ordered))
    except (AttributeError, TypeError, ValueError) as error:
        raise ScanshardError(f"{path} cannot be read ({one_line(error)}). Correct it, or move it away.") from error


def case_name(path: str) -> str:
    """What a table would call the case.

    >>> case_name("imagesTr/liver_7_0000.nii.gz")
    'liver_7'
    """
    return _OF_A_FILE.sub("", VOLUME_SUFFIX.sub("", posixpath.basename(path)))


def is_held_out(path: str) -> bool:
    return "imagesTs" in path.split("/")[:-1]
