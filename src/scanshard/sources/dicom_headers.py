"""Reads what planning needs from each DICOM header, and holds it so compactly that ten million fit in memory."""

from array import array
from typing import Any

import numpy as np
from numpy.typing import NDArray

from scanshard.formats.dicom_header import frame_count, is_hounsfield, numbers, text
from scanshard.formats.dicom_rules import fits_rule
from scanshard.formats.faults import rejecting
from scanshard.sources.base import Probe, Reject
from scanshard.sources.dicom_identifiers import identifiers_in
from scanshard.sources.dicom_records import open_header
from scanshard.sources.dicom_series import description_of
from scanshard.sources.rows import Header, Probed
from scanshard.support.columns import ByPath
from scanshard.support.errors import some_of
from scanshard.support.messages import counted, log
from scanshard.support.storage.files import Files

_NO_INSTANCE = bytes(12)  # as long as a pseudonym


def read_header(path: str, where: str | None = None) -> dict[str, Any]:
    dataset = open_header(path, whole=bool(where))
    bits = max(numbers(dataset, "BitsAllocated"), default=16) * max(numbers(dataset, "SamplesPerPixel"), default=1)
    with rejecting("its header cannot be read"):
        is_chosen = fits_rule(dataset, where)
    return {
        "chosen": is_chosen,
        "hounsfield": is_hounsfield(dataset),
        "modality": text(dataset, "Modality"),
        "description": description_of(dataset),
        **identifiers_in(dataset),
        "frames": frame_count(dataset),
        "pixels": int(dataset.Rows) * int(dataset.Columns),
        "pixel_bytes": max(bits / 8, 1),
    }


def read_headers(files: Files, probe: Probe, where: str | None) -> Probed:
    """The files of a series share one header, which leaves out their `instance`."""
    known, codes, packed, rejects = dict[tuple[Any, ...], int](), array("i"), bytearray(), []
    for _, header in probe.each(read_header, files, where=where):
        if isinstance(header, Reject):
            rejects.append(header)
            codes.append(-1)
        else:
            packed += bytes.fromhex(header.pop("instance", "")) or _NO_INSTANCE
            codes.append(known.setdefault(tuple(header.items()), len(known)))
    each, instances = np.array(codes, np.int32), np.frombuffer(packed, f"S{len(_NO_INSTANCE)}")
    headers = ByPath[Header](files.paths.take(each >= 0), list(map(dict, known)), each[each >= 0])
    return Probed(_with_shared_instances(headers, instances), rejects, instances)


def _with_shared_instances(headers: ByPath[Header], instances: NDArray[np.bytes_]) -> ByPath[Header]:
    """Notes the `instance` of each file that has the same SOPInstanceUID as another."""
    chosen = headers.column(lambda header: header["chosen"], bool) & (instances != b"")
    ordered = instances[chosen]
    ordered.sort()
    repeated = np.unique(ordered[1:][ordered[1:] == ordered[:-1]])
    if not len(repeated):
        return headers
    nearest = repeated.searchsorted(instances).clip(max=len(repeated) - 1)
    is_shared = chosen & (repeated[nearest] == instances)
    log.warning(
        "%s share a SOPInstanceUID with another: %s. They may be copies, so all are kept and "
        "those that share one go to the same split.",
        *(counted(int(is_shared.sum()), "file"), some_of(headers.paths.take(is_shared))),
    )
    return headers.divided(
        np.where(is_shared, nearest, -1), lambda own, at: own if at < 0 else {**own, "instance": repeated[at].hex()}
    )
