"""Reads what planning needs from each DICOM header, and holds it so compactly that ten million fit in memory."""

from collections.abc import Iterator, Mapping
from itertools import compress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from scanshard.formats.dicom_header import frame_count, is_hounsfield, numbers, text
from scanshard.formats.dicom_rules import fits_rule
from scanshard.formats.faults import rejecting
from scanshard.sources.dicom_identifiers import person_in, pseudonyms_in
from scanshard.sources.dicom_records import open_header
from scanshard.sources.dicom_series import description_of
from scanshard.support.lookup import SortedNames

Header = dict[str, Any]

_NO_INSTANCE = bytes(12)  # as long as a pseudonym


def read_header(path: str, where: str | None = None) -> dict[str, Any]:
    """What planning needs. Identifiers are hashed here, so that not even a work file holds them."""
    dataset = open_header(path, whole=bool(where))
    bits = max(numbers(dataset, "BitsAllocated"), default=16) * max(numbers(dataset, "SamplesPerPixel"), default=1)
    with rejecting("its header cannot be read"):
        is_chosen = fits_rule(dataset, where)
    return {
        "chosen": is_chosen,
        "hounsfield": is_hounsfield(dataset),
        "modality": text(dataset, "Modality"),
        "description": description_of(dataset),
        **pseudonyms_in(dataset, "patient", "study", "series", "instance"),
        "person": person_in(dataset),
        "frames": frame_count(dataset),
        "pixels": int(dataset.Rows) * int(dataset.Columns),
        "pixel_bytes": max(bits / 8, 1),
    }


class Headers(Mapping[str, Header]):
    """What `read_header` returned for each path. The files of a series share one copy of all but their `instance`."""

    def __init__(self) -> None:
        self.paths: list[str] = []
        self.common: list[Header] = []  # by row
        self._instances = bytearray()
        self._copies: dict[tuple[Any, ...], Header] = {}
        self._rows = SortedNames(self.paths)

    def add(self, path: str, header: Header) -> None:
        """Paths must be added in their order."""
        self.paths.append(path)
        self._instances += bytes.fromhex(header.pop("instance", "")) or _NO_INSTANCE
        self.common.append(self._copies.setdefault(tuple(header.items()), header))

    def chosen(self) -> "Headers":
        """Returns the headers of the files that fit `--where`."""
        if all(header["chosen"] for header in self._copies.values()):
            return self
        kept, found = np.fromiter((header["chosen"] for header in self.common), bool), Headers()
        found.paths += compress(self.paths, kept)
        found.common += compress(self.common, kept)
        found._instances += self._instance_array()[kept].tobytes()
        return found

    def sharing_an_instance(self) -> list[str]:
        """Returns the files that have the same SOPInstanceUID as another."""
        instances = self._instance_array()
        ordered = np.sort(instances)
        repeated = np.unique(ordered[1:][(ordered[1:] == ordered[:-1]) & (ordered[1:] != b"")])
        if not len(repeated):
            return []
        return list(compress(self.paths, repeated.take(repeated.searchsorted(instances), mode="clip") == instances))

    def __getitem__(self, path: str) -> Header:
        if (row := self._rows.position(path)) < 0:
            raise KeyError(path)
        instance = self._instances[row * len(_NO_INSTANCE) : (row + 1) * len(_NO_INSTANCE)]
        return self.common[row] | ({} if instance == _NO_INSTANCE else {"instance": instance.hex()})

    def __contains__(self, path: object) -> bool:
        return isinstance(path, str) and self._rows.position(path) >= 0

    def __iter__(self) -> Iterator[str]:
        return iter(self.paths)

    def __len__(self) -> int:
        return len(self.paths)

    def _instance_array(self) -> NDArray[np.bytes_]:
        return np.frombuffer(self._instances, f"S{len(_NO_INSTANCE)}")
