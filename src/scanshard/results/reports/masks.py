"""The sections of a prediction's report that show masks: their scores by class, and the worst cases."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from scanshard.results.reports.headcount import group_noun
from scanshard.results.reports.metric_tables import spelled_interval
from scanshard.results.reports.page import Picture, Section
from scanshard.support.messages import counted

_SHOWN = 24


class Gallery:
    """Keeps the pictures of the lowest rank."""

    def __init__(self) -> None:
        self._ranked: list[tuple[float, Picture]] = []

    def add(self, content: bytes, caption: str, rank: float) -> None:
        self._ranked = sorted([*self._ranked, (rank, Picture(content, caption, caption))], key=lambda own: own[0])
        del self._ranked[_SHOWN:]

    def add_scored(self, content: bytes, name: str, dice: float) -> None:
        """A case whose Dice is NaN has no truth, and comes last."""
        self.add(content, name if np.isnan(dice) else f"{name}: Dice {dice:.3f}", np.nan_to_num(dice, nan=2))

    def section(self, heading: str, note: str, metrics: Mapping[str, Any]) -> Section:
        pictures = [picture for _, picture in self._ranked]
        return Section(f"{heading}, the worst first" if metrics else heading, note, pictures=pictures, layout="wide")


def class_table(
    metrics: Mapping[str, Any],
    rows: pa.Table,
    noun: str,
    note: str,
    measures: Mapping[str, str],
    counts: Mapping[str, str],
) -> Iterator[Section]:
    """A row for each class. `measures` and `counts` give the title of each metric that has a column."""
    if not metrics:
        return
    table: list[Sequence[Any]] = [("Class", *measures.values(), *counts.values())]
    for name in metrics["dice_by_class"]:
        cells = (_cell(metrics, measure, name) for measure in measures)
        table.append((name, *cells, *(metrics[f"{count}_by_class"][name] for count in counts)))
    if len(metrics["dice_by_class"]) > 1:
        table.append(("mean", *(_cell(metrics, measure, None) for measure in measures), *("" for _ in counts)))
    scored = f"{counted(metrics['records'], noun)} of {counted(metrics['groups'], group_noun(rows))}"
    yield Section("Metrics", scored + note, table)


def _cell(metrics: Mapping[str, Any], measure: str, name: str | None) -> str:
    value, ends = (
        own.get(measure) if name is None else own.get(f"{measure}_by_class", {}).get(name)
        for own in (metrics, metrics["intervals"])
    )
    return "none" if value is None else f"{value:.3f}\n{spelled_interval(ends)}"
