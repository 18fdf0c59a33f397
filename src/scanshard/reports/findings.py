"""What ruins studies, as far as a dataset's index can show it."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from scanshard.shards.manifest import Manifest
from scanshard.support.console import counted
from scanshard.support.errors import some_of

_SHORTCUTS = {"manufacturer": "The scanner's make", "slice_thickness": "The slice thickness"}
_SHORTCUT_AUC, _SHORTCUT_CHANCE = 0.7, 0.01

COLUMNS = ("id", "group", "split", "label", "digest", "blank", "burned_in_annotation", *_SHORTCUTS)


def find_problems(manifest: Manifest, index: pa.Table) -> list[str]:
    return [*_copies(index), *_missing_classes(manifest), *_flagged(index), *_shortcuts(index)]


def _copies(index: pa.Table) -> Iterator[str]:
    if "digest" not in index.column_names:
        return
    if "blank" in index.column_names:  # blanks are alike by nature, and have their own warning
        index = index.filter(~pc.field("blank"))
    spread = (
        index.group_by("digest").aggregate([("split", "count_distinct")]).filter(pc.field("split_count_distinct") > 1)
    )
    copies = index.filter(pc.is_in(index["digest"], spread["digest"])).sort_by(
        [("digest", "ascending"), ("id", "ascending")]
    )
    if len(copies):
        names = [
            f"{id} ({split})" for id, split in zip(copies["id"].to_pylist(), copies["split"].to_pylist(), strict=True)
        ]
        yield f"Identical records are in two splits, which flatters metrics: {some_of(names, 4)}. Remove the copies."


def _missing_classes(manifest: Manifest) -> Iterator[str]:
    for name, split in manifest.splits.items():
        absent = [label for label, count in zip(manifest.classes, split.class_counts, strict=True) if not count]
        if absent and name != "test":
            yield f"The split {name} has no example of class {some_of(absent)}, so it is not learnt or measured there."


def _flagged(index: pa.Table) -> Iterator[str]:
    meanings = {
        "blank": "Blank, with one value in every pixel",
        "burned_in_annotation": "Flagged as having burned-in text, which may name the patient or give away the label",
    }
    for column, meaning in meanings.items():
        if column in index.column_names and (ids := index.filter(pc.field(column))["id"].to_pylist()):
            yield f"{meaning}: {counted(len(ids), 'image')}, such as {some_of(ids, 3)}."


def _shortcuts(index: pa.Table) -> Iterator[str]:
    for column, name in _SHORTCUTS.items():
        if column not in index.column_names:
            continue
        # A row for each group, since a patient's slices are not independent. Any positive slice makes it positive.
        groups = index.filter(pc.field("label").is_valid()).group_by(["group", column]).aggregate([("label", "max")])
        values = np.unique([str(each) for each in groups[column].to_pylist()], return_inverse=True)[1]
        if auc := _predictiveness(values, np.unique(groups["label_max"].to_numpy(), return_inverse=True)[1]):
            yield (
                f"{name} alone predicts the label (AUC {auc:.2f} between groups), so a model may learn the scanner "
                "instead of the finding. Validate on other scanners."
            )


def _predictiveness(values: NDArray[Any], labels: NDArray[Any]) -> float | None:
    """The AUC of each value's share of the classes, if it is high and not by chance."""
    if not len(values) or not values.max() or not labels.max():
        return None
    from scipy.stats import chi2_contingency

    from scanshard.tasks.metrics import area_under_roc

    table = np.zeros((values.max() + 1, labels.max() + 1))
    np.add.at(table, (values, labels), 1)
    auc = area_under_roc(labels, (table / table.sum(axis=1, keepdims=True))[values])
    return auc if auc and auc >= _SHORTCUT_AUC and chi2_contingency(table).pvalue < _SHORTCUT_CHANCE else None
