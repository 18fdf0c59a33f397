"""Notices masks whose names do not say that they are masks, which would otherwise be learnt as scans."""

import posixpath
from collections import defaultdict
from collections.abc import Iterable

from scanshard.sources.base import Probe, Reject
from scanshard.sources.volumes.probing import probe_label_image
from scanshard.sources.volumes.scans import Scan
from scanshard.support.errors import ScanshardError
from scanshard.support.storage.files import Files

_SETS_TRIED, _FILES_TRIED, _MOST_LABELS = 3, 6, 16


def refuse_stray_masks(scans: Iterable[Scan], files: Files, probe: Probe) -> None:
    """Looks into a few files that share their folder and their size with another."""
    alike = defaultdict(list)
    for scan in sorted((scan for scan in scans if not scan.header), key=lambda scan: scan.id):
        alike[posixpath.dirname(scan.id), scan.grid.shape].append(scan.id)
    tried = [paths[:_FILES_TRIED] for paths in alike.values() if paths[1:]][:_SETS_TRIED]
    probed = dict(probe.each(probe_label_image, files.only([path for paths in tried for path in paths])))
    counts = {path: len(own["values"]) for path, own in probed.items() if not isinstance(own, Reject)}
    for paths in tried:
        masks = [path for path in paths if 0 < counts.get(path, 0) <= _MOST_LABELS]
        images = [path for path in paths if path not in counts or counts[path] > _MOST_LABELS]
        if masks and images:
            raise ScanshardError(
                f"{masks[0]} holds only a few whole numbers and lies beside {images[0]}, so it seems to be a mask. "
                "End each mask's name in _mask, or move the masks to a folder of their own and name that with --masks."
            )
