"""Shows single records from the shards as the model sees them."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from scanshard.feeding.arrays import presented_image, presented_mask
from scanshard.feeding.preprocessing import ImagePreprocessing, Preprocessing, Stored
from scanshard.feeding.volume_preprocessing import VolumePreprocessing
from scanshard.fields.label_map import LabelMap
from scanshard.formats.drawing import TRUE, encoded, outlined
from scanshard.formats.mask_views import image_view, volume_view
from scanshard.results.reports.page import Picture, Section
from scanshard.shards.dataset import Dataset
from scanshard.shards.volumes import stored_cases

_VOLUMES_SHOWN = 8


class Viewer:
    """Turns rows of the index into pictures."""

    def __init__(self, dataset: Dataset, preprocessing: ImagePreprocessing) -> None:
        self._dataset, self._preprocessing, self._stored = dataset, preprocessing, Stored.of(dataset)

    def view(self, row: dict[str, Any]) -> tuple[NDArray[np.uint8], NDArray[Any] | None]:
        """An RGB picture, and its mask if it has one. CT shows its first window, of the middle slice."""
        target, record = self._preprocessing, self._dataset.record(row)
        seen = np.rint(presented_image(record, target, self._stored) * 255).astype(np.uint8)
        if not target.colour or row.get("hounsfield"):
            seen = seen[..., [target.shown_channel] * 3]
        return seen, presented_mask(record, target, self._stored)[..., 0] if row.get(
            "mask_pixels"
        ) is not None else None


def example_section(
    heading: str,
    note: str,
    dataset: Dataset,
    preprocessing: Preprocessing,
    rows: Sequence[dict[str, Any]],
    facts: Sequence[Mapping[str, str]],
) -> Section:
    """Shows images in a gallery and texts in a table, each with the `facts` about it."""
    pairs = list(zip(rows, facts, strict=True))
    if isinstance(preprocessing, VolumePreprocessing):
        return Section(heading, note, pictures=list(_volume_pictures(dataset, pairs[:_VOLUMES_SHOWN])), layout="wide")
    if not isinstance(preprocessing, ImagePreprocessing):
        header = ("Id", *map(str.capitalize, facts[0]), "Text")
        return Section(
            heading, table=[header, *((row["id"], *own.values(), _excerpt(dataset, row)) for row, own in pairs)]
        )
    viewer, pictures = Viewer(dataset, preprocessing), []
    for row, own in pairs:
        picture, mask = viewer.view(row)
        caption = "\n".join([short(row["id"], 90), *(f"{name}: {value}" for name, value in own.items())])
        if mask is not None and isinstance(dataset.schema.target, LabelMap):
            content = image_view(picture / 255, mask, None, row["width"] / row["height"])
        else:
            content = encoded(picture if mask is None else outlined(picture, mask, TRUE), longest_side=320)
        pictures.append(Picture(content, row["id"], caption))
    return Section(heading, note, pictures=pictures, layout="gallery")


def _volume_pictures(dataset: Dataset, pairs: Sequence[tuple[dict[str, Any], Mapping[str, str]]]) -> Iterator[Picture]:
    cases = {case.id: case for case in stored_cases(dataset, list(dataset.manifest.splits))}
    for row, facts in pairs:
        case = cases[row["id"]]
        whole, caption = case.whole(), "; ".join([case.id, *(f"{name}: {value}" for name, value in facts.items())])
        yield Picture(volume_view(whole.values[..., 0], case.grid.spacing, whole.mask, None), case.id, caption)


def _excerpt(dataset: Dataset, row: dict[str, Any], length: int = 240) -> str:
    text = " ".join(dataset.record(row)["text"][0].decode().split())
    return text if len(text) <= length else text[:length] + "..."


def short(id: str, length: int = 18) -> str:
    """
    >>> short("patient-0042/slice-0007.dcm", 14)
    'patient…07.dcm'
    """
    return id if len(id) <= length else f"{id[: length // 2]}…{id[1 - length // 2 :]}"
