"""Looks at a few headers of a DICOM folder, for decisions that must not wait for all of them."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from scanshard.sources.labelling.files import read_folders
from scanshard.support import storage
from scanshard.support.errors import MissingFileError, RejectedInput, SkippedInput
from scanshard.support.storage import FileInfo
from scanshard.support.threads import map_ahead

_FILES, _FOLDERS = 400, 60


def sampled_headers(
    root: str, files: Sequence[FileInfo], read: Callable[[str], dict[str, Any]]
) -> dict[str, dict[str, Any]]:
    """Reads the headers of a few hundred files, taken evenly from the folders that may be classes."""
    paths = [file.path for file in files if file.size > 0]
    folders, members = read_folders(paths)[1], defaultdict(list)
    for path in paths:
        members[folders.get(path)].append(path)
    groups = list(members.values())[:_FOLDERS]
    chosen = [path for own in groups for path in own[:: max(len(own) * len(groups) // _FILES, 1)]]

    def header(path: str) -> dict[str, Any] | None:
        with suppress(MissingFileError, RejectedInput, SkippedInput):
            return read(storage.join(root, path))
        return None

    headers = zip(chosen, map_ahead(header, chosen, storage.requests_ahead(root)), strict=True)
    return {path: found for path, found in headers if found}
