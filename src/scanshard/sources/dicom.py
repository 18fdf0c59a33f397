"""Any folder of DICOM images."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from scanshard import storage
from scanshard.config.options import ConvertOptions
from scanshard.imaging.dicom_codecs import require_decoders
from scanshard.imaging.dicom_header import frame_count, numbers, text
from scanshard.sources.base import Catalog, Item, Probe, Record
from scanshard.sources.dicom_records import dicom_records, open_dicom, open_header
from scanshard.sources.labels import Labels, join_labels, require_table
from scanshard.storage import FileInfo
from scanshard.support.console import counted, log
from scanshard.support.errors import some_of
from scanshard.support.hashing import pseudonym

_IDENTIFIERS = {
    "patient": "PatientID",
    "study": "StudyInstanceUID",
    "series": "SeriesInstanceUID",
    "instance": "SOPInstanceUID",
}


def read_header(path: str) -> dict[str, Any]:
    """What planning needs. Identifiers are hashed here, so that not even a work file holds them."""
    dataset = open_header(path)
    identifiers = {key: text(dataset, keyword) for key, keyword in _IDENTIFIERS.items()}
    bits = max(numbers(dataset, "BitsAllocated"), default=16) * max(numbers(dataset, "SamplesPerPixel"), default=1)
    return {
        **{key: pseudonym(key, value) for key, value in identifiers.items() if value},
        "frames": frame_count(dataset),
        "pixels": int(dataset.Rows) * int(dataset.Columns),
        "pixel_bytes": max(bits / 8, 1),
    }


class DicomSource:
    def __init__(self, root: str, options: ConvertOptions) -> None:
        require_decoders()
        self._root, self._options = root, options

    def catalog(self, files: Sequence[FileInfo], probe: Probe) -> Catalog:
        options = self._options
        require_table(options)
        headers, rejects = probe(read_header, files)
        catalog, labels = Catalog(rejects=rejects), Labels([])
        if options.labels and headers:
            labels = join_labels(options, self._root, headers, rejects)
            catalog = Catalog(rejects=labels.with_rejects(rejects), classes=labels.classes)
            catalog.facts |= labels.report(options.labels, list(headers))

        shared = _shared_instances(headers)
        catalog.facts["files_sharing_a_uid"] = len(shared)
        # An anonymiser that calls everybody the same must not undo the table's groups.
        trust_headers = not options.group_column and len({each.get("patient") for each in headers.values()}) > 1
        for path, header in headers.items():
            own_group = header.get("patient") or header.get("study") or pseudonym("file", path)
            group = labels.group.get(path, own_group)
            links = [header["instance"]] if path in shared else []
            links += [own_group] if group != own_group and trust_headers else []
            pixels = options.size**2 if options.size else header["pixels"]
            catalog.items.append(
                Item(
                    path,
                    group,
                    label=labels.label.get(path),
                    split=None if path in labels.label else "test",
                    weight=header["frames"] * (pixels * header["pixel_bytes"] + 600),  # the rest of an Example
                    records=header["frames"],
                    links=tuple(links),
                    details={"study": header.get("study"), "series": header.get("series")},
                )
            )
        return catalog

    def read(self, item: Item) -> Iterator[Record]:
        dataset = open_dicom(storage.join(self._root, item.path))
        for record in dicom_records(dataset, item.path, self._options.size):
            record.columns |= item.details
            yield record


def _shared_instances(headers: Mapping[str, Mapping[str, Any]]) -> set[str]:
    """The files whose SOPInstanceUID is not theirs alone."""
    paths = defaultdict(list)
    for path, header in headers.items():
        if "instance" in header:
            paths[header["instance"]].append(path)
    shared = [path for sharers in paths.values() if len(sharers) > 1 for path in sharers]
    if shared:
        log.warning(
            "%s share a SOPInstanceUID with another: %s. They may be copies, so all are kept and "
            "those that share one go to the same split.",
            counted(len(shared), "file"),
            some_of(shared),
        )
    return set(shared)
