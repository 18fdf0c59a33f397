"""Reads the `dataset.json` of the Decathlon and nnU-Net, which names a data set's labels and channels."""

import json
import posixpath
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from scanshard.support import storage
from scanshard.support.config.options import ConvertOptions
from scanshard.support.errors import ScanshardError, one_line, some_of
from scanshard.support.messages import log

DESCRIPTION = "dataset.json"

SPLIT_FOLDERS = {"imagesTr": "train", "imagesVa": "validation", "imagesVal": "validation", "imagesTs": "test"}


@dataclass(frozen=True)
class Description:
    """The names of a data set's label values and channels."""

    labels: Mapping[str, str] = field(default_factory=dict)
    channels: tuple[str, ...] = ()
    regions: tuple[str, ...] = ()  # nnU-Net's names for several values at once
    path: str = ""


def description_above(root: str) -> str | None:
    """If the source is a folder such as `imagesTs`, its description lies one folder up."""
    return storage.join(storage.parent(root), DESCRIPTION) if posixpath.basename(root) in SPLIT_FOLDERS else None


def read_descriptions(root: str, paths: Iterable[str]) -> dict[str, Description]:
    """Reads each `dataset.json`, and returns it under the folder that it describes."""
    paths = (path for path in paths if posixpath.basename(path) == DESCRIPTION)
    own = {posixpath.dirname(path): storage.join(root, path) for path in paths}
    if (above := description_above(root)) and storage.stat(above):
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
            log.info(
                "The regions in %s overlap (%s), so each value is a class instead. Name them with --classes.",
                *(own.path, some_of(own.regions)),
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
