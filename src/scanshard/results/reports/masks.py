"""The sections of a prediction's report that show masks of several classes."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from scanshard.fields.volume import Volume
from scanshard.formats.mask_views import colour_key
from scanshard.prediction.results import STRUCTURES, Results
from scanshard.results.reports.headcount import group_noun
from scanshard.results.reports.metric_tables import spelled_interval
from scanshard.results.reports.page import Picture, Section
from scanshard.support.messages import counted
from scanshard.tasks.mask_scores import MEASURES
from scanshard.training.card import ModelCard, schema_of

_SHOWN = 24


def mask_sections(results: Results, card: ModelCard) -> Iterator[Section]:
    is_volume, metrics = isinstance(schema_of(card).input, Volume), results.metrics
    if metrics:
        unit = "mm" if is_volume else "pixels"
        header = ("Class", "Dice", f"Mean surface distance, {unit}", f"95% Hausdorff distance, {unit}", "Missed")
        rows = [
            (name, *(_cell(metrics, measure, name) for measure in MEASURES), missed)
            for name, missed in metrics["missed_by_class"].items()
        ]
        means = ("mean", *(_cell(metrics, measure, None) for measure in MEASURES), "")
        yield Section(
            "Metrics",
            f"{counted(metrics['records'], 'case')} of {counted(metrics['groups'], group_noun(results.rows))}, on the "
            "source's own grid. Each mean stands over its 95% interval. A structure that was missed has a Dice of 0 "
            f"and no distance, and one that neither mask has is left out. {STRUCTURES} has every case, with its sizes.",
            [header, *rows, *[means] * (len(rows) > 1)],
        )
    ordered = sorted(results.cases, key=lambda case: np.nan_to_num(case.dice, nan=2))[:_SHOWN]
    pictures = [
        Picture(case.picture, case.id, case.id + ("" if np.isnan(case.dice) else f": Dice {case.dice:.3f}"))
        for case in ordered
    ]
    layout = "Axial, coronal and sagittal planes. " * is_volume
    layout += f"The truth is {'above' if is_volume else 'left of'} the prediction. " * bool(metrics)
    yield Section(
        "Cases, the worst first" if metrics else "Cases",
        layout + colour_key(card.classes),
        pictures=pictures,
        layout="wide",
    )


def object_sections(results: Results) -> Iterator[Section]:
    """For masks on slides."""
    if metrics := results.metrics:
        measures = ("dice", "object_precision", "object_recall")
        rows = [
            (name, *(_cell(metrics, measure, name) for measure in measures), metrics["objects_by_class"][name], true)
            for name, true in metrics["true_objects_by_class"].items()
        ]
        means = ("mean", *(_cell(metrics, measure, None) for measure in measures), "", "")
        yield Section(
            "Metrics",
            f"{counted(metrics['records'], 'slide')} of {counted(metrics['groups'], group_noun(results.rows))}. Each "
            "value stands over its 95% interval. An object is found if it shares over half of its union with a true "
            f"one. {STRUCTURES} has every slide, with its areas.",
            [("Class", "Dice", "Precision", "Recall", "Objects", "True objects"), *rows, *[means] * (len(rows) > 1)],
        )


def _cell(metrics: Mapping[str, Any], measure: str, name: str | None) -> str:
    def within(values: Mapping[str, Any]) -> Any:
        return values.get(measure) if name is None else values.get(f"{measure}_by_class", {}).get(name)

    return (
        "none"
        if within(metrics) is None
        else f"{within(metrics):.3f}\n{spelled_interval(within(metrics['intervals']))}"
    )
