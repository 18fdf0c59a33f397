"""Checks a dataset's index for leaks, missing classes and shortcuts."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from scanshard.fields.base import Target
from scanshard.shards.manifest import Manifest
from scanshard.support.errors import some_of
from scanshard.support.messages import counted
from scanshard.tasks.metrics import Finding, mean_of_known

_SHORTCUTS = {"manufacturer": "The scanner's make", "slice_thickness": "The slice thickness"}
_SHORTCUT_AUC, _SHORTCUT_CHANCE = 0.7, 0.01

COLUMNS = ("id", "group", "split", "label", "digest", "blank", "burned_in_annotation", *_SHORTCUTS)


def find_problems(manifest: Manifest, index: pa.Table) -> list[str]:
    return [*_copies(index), *_missing_classes(manifest), *_flagged(index), *_shortcuts(manifest.target, index)]


def _copies(index: pa.Table) -> Iterator[str]:
    if "digest" not in index.column_names:
        return
    if "blank" in index.column_names:  # blanks are alike by nature, and have their own warning
        index = index.filter(~pc.field("blank") & pc.field("digest").is_valid())
    counts = index.group_by("digest").aggregate([("split", "count_distinct")])
    shared = counts.filter(pc.field("split_count_distinct") > 1)["digest"]
    copies = index.filter(pc.is_in(index["digest"], shared)).sort_by([("digest", "ascending"), ("id", "ascending")])
    if names := [f"{row['id']} ({row['split']})" for row in copies.select(["id", "split"]).to_pylist()]:
        yield f"Identical records are in two splits, which flatters metrics: {some_of(names, 4)}. Remove the copies."


def _missing_classes(manifest: Manifest) -> Iterator[str]:
    for name, split in manifest.splits.items():
        absent = [label for label, count in zip(manifest.classes, split.class_counts, strict=True) if not count]
        if absent and name != "test":
            lacking = f"{manifest.target.lacking} {some_of(absent)}"
            yield f"The split {name} has no {lacking}, so it is not learnt or measured there."


def _flagged(index: pa.Table) -> Iterator[str]:
    meanings = {
        "blank": "Blank, with one value in every pixel",
        "burned_in_annotation": "Flagged as having burned-in text, which may name the patient or give away the label",
    }
    for column, meaning in meanings.items():
        if column in index.column_names and (ids := index.filter(pc.field(column))["id"].to_pylist()):
            yield f"{meaning}: {counted(len(ids), 'image')}, such as {some_of(ids, 3)}."


def _shortcuts(target: Target, index: pa.Table) -> Iterator[str]:
    for column, name in _SHORTCUTS.items():
        if column not in index.column_names:
            continue
        # One row for each group and value, since a patient's slices are not independent.
        labelled = index.filter(pc.field("label").is_valid())
        pairs = list(zip(labelled["group"].to_pylist(), map(str, labelled[column].to_pylist()), strict=True))
        number = {pair: at for at, pair in enumerate(dict.fromkeys(pairs))}
        if not pairs:
            return
        values = np.unique([value for _, value in number], return_inverse=True)[1]
        contrasts = target.contrasts(target.stacked(labelled["label"].to_pylist()))
        for what, classes in contrasts.items():
            highest = np.full(len(number), -1)  # any positive slice makes its group positive
            np.maximum.at(highest, [number[pair] for pair in pairs], classes)
            known = highest >= 0
            if auc := _predictiveness(*(np.unique(each[known], return_inverse=True)[1] for each in (values, highest))):
                yield (
                    f"{name} alone predicts {what} (AUC {auc:.2f} between groups), so a model may learn the scanner "
                    "instead of the finding. Validate on other scanners."
                )


def _predictiveness(values: NDArray[Any], labels: NDArray[Any]) -> float | None:
    """The AUC of each value's share of the classes, if it is high and not by chance."""
    if not len(values) or not values.max() or not labels.max():
        return None
    from scipy.stats import chi2_contingency

    table = np.zeros((values.max() + 1, labels.max() + 1))
    np.add.at(table, (values, labels), 1)
    shares, ones = (table / table.sum(axis=1, keepdims=True))[values], np.ones(len(labels))
    auc = mean_of_known(Finding(labels == at, own, own > 0.5).auc(ones) for at, own in enumerate(shares.T))
    return auc if auc >= _SHORTCUT_AUC and chi2_contingency(table).pvalue < _SHORTCUT_CHANCE else None
