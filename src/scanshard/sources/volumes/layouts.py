"""Reads the conventions of the Decathlon and nnU-Net: `dataset.json`, and the cases and splits that paths name."""

import json
import posixpath
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field

from scanshard.formats.volumes.files import VOLUME_SUFFIX
from scanshard.support import storage
from scanshard.support.config.options import ConvertOptions
from scanshard.support.errors import ScanshardError, one_line, some_of
from scanshard.support.messages import log

DESCRIPTION = "dataset.json"

_SPLITS = {"imagesTr": "train", "imagesVa": "validation", "imagesVal": "validation", "imagesTs": "test"}
_OF_A_FILE = re.compile(r"_00\d\d$|[_. -](images?|img|volume|scan)$", re.IGNORECASE)


@dataclass(frozen=True)
class Description:
    """The names of a data set's label values and channels."""

    labels: Mapping[str, str] = field(default_factory=dict)
    channels: tuple[str, ...] = ()
    regions: tuple[str, ...] = ()  # nnU-Net's names for several values at once
    path: str = ""


def read_descriptions(root: str, paths: Iterable[str]) -> dict[str, Description]:
    """Reads each `dataset.json`, and returns it under the folder that it describes.

    If the source is a folder such as `imagesTs`, its description lies one folder up.
    """
    own = {
        posixpath.dirname(path): storage.join(root, path) for path in paths if posixpath.basename(path) == DESCRIPTION
    }
    if posixpath.basename(root) in _SPLITS and storage.stat(above := storage.join(storage.parent(root), DESCRIPTION)):
        own.setdefault("", above)
    return {folder: _read(path) for folder, path in own.items()}


def require_plain_labels(descriptions: Iterable[Description], options: ConvertOptions) -> None:
    if options.classes or options.hints:
        return
    for own in descriptions:
        if "ignore" in own.labels.values():
            raise ScanshardError(
                f"{own.path} has an `ignore` label, and voxels cannot be left out of a volume's loss. "
                "To learn them as background, name the other labels with --classes."
            )
        if own.regions:
            log.warning(
                "The regions in %s overlap (%s), so each value is a class instead. Name them with --classes.",
                own.path,
                some_of(own.regions),
            )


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
        regions = tuple(name for name, value in content.get("labels", {}).items() if isinstance(value, list))
        return Description(dict(pairs), tuple(str(name) for _, name in ordered), regions, path)
    except (AttributeError, TypeError, ValueError) as error:
        raise ScanshardError(f"{path} cannot be read ({one_line(error)}). Correct it, or move it away.") from error


def case_name(path: str) -> str:
    """What a table would call the case.

    >>> case_name("imagesTr/liver_7_0000.nii.gz")
    'liver_7'
    """
    return _OF_A_FILE.sub("", VOLUME_SUFFIX.sub("", posixpath.basename(path)))


def given_splits(paths: Iterable[str], labelled: Collection[str]) -> dict[str, str]:
    """Returns the splits that folders such as `imagesTs` give.

    `imagesTr` is fixed as the training split only if there is an `imagesVa` with labels. Otherwise the planner draws
    the validation cases from it.
    """
    found = {path: _SPLITS[name] for path in paths for name in path.split("/")[:-1] if name in _SPLITS}
    has_validation = any(found.get(path) == "validation" for path in labelled)
    return {path: split for path, split in found.items() if split == "test" or (has_validation and path in labelled)}
