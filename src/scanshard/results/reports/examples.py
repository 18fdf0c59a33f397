"""Shows single records from the shards as the model sees them."""

from collections.abc import Mapping, Sequence
from typing import Any

from scanshard.feeding.preprocessing import Preprocessing
from scanshard.results.reports.page import Picture, Section
from scanshard.shards.dataset import Dataset


def example_section(
    heading: str,
    note: str,
    dataset: Dataset,
    preprocessing: Preprocessing,
    rows: Sequence[dict[str, Any]],
    facts: Sequence[Mapping[str, str]],
) -> Section:
    """Shows images in a gallery and texts in a table, each with the `facts` about it."""
    shown, layout = zip(rows, facts, preprocessing.views(dataset, rows), strict=False), preprocessing.shown_as
    if layout == "table":
        header = ("Id", *map(str.capitalize, facts[0]), "Text")
        return Section(heading, note, [header, *((row["id"], *own.values(), text) for row, own, text in shown)])
    pictures = []
    for row, own, content in shown:
        lines = [short(row["id"], 90), *(f"{name}: {value}" for name, value in own.items())]
        pictures.append(Picture(content, row["id"], ("; " if layout == "wide" else "\n").join(lines)))
    return Section(heading, note, pictures=pictures, layout=layout)


def short(id: str, length: int = 18) -> str:
    """
    >>> short("patient-0042/slice-0007.dcm", 14)
    'patient…07.dcm'
    """
    return id if len(id) <= length else f"{id[: length // 2]}…{id[1 - length // 2 :]}"
