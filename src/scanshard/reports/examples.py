"""Single records as the model sees them, fetched from the shards."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from scanshard.feeding.preprocessing import ImagePreprocessing, Stored
from scanshard.shards.dataset import Dataset
from scanshard.support.quiet import import_tensorflow


class Viewer:
    def __init__(self, dataset: Dataset, preprocessing: ImagePreprocessing) -> None:
        self._dataset, self._preprocessing, self._stored = dataset, preprocessing, Stored.of(dataset)

    def view(self, row: dict[str, Any]) -> tuple[NDArray[np.uint8], NDArray[Any] | None]:
        """An RGB picture, and its mask if it has one. CT shows its first window, of the middle slice."""
        tf = import_tensorflow()
        from scanshard.feeding.decoding import decode
        from scanshard.feeding.presentation import present

        target = self._preprocessing
        example = decode(self._dataset.payload(row), target, self._stored)
        seen = np.rint(present(example["inputs"], tf).numpy() * 255).astype(np.uint8)
        if not target.colour or row.get("hounsfield"):
            middle = 0 if target.colour else target.planes // 2 * (target.channels // target.planes)
            seen = np.repeat(seen[..., middle : middle + 1], 3, axis=2)
        return seen, example["mask"].numpy()[..., 0] if row.get("mask_pixels") is not None else None


def excerpt(dataset: Dataset, row: dict[str, Any], length: int = 240) -> str:
    text = " ".join(dataset.record(row)["text"][0].decode().split())
    return text if len(text) <= length else text[:length] + "..."


def short(id: str, length: int = 18) -> str:
    """
    >>> short("patient-0042/slice-0007.dcm", 14)
    'patient…07.dcm'
    """
    return id if len(id) <= length else f"{id[: length // 2]}…{id[1 - length // 2 :]}"
