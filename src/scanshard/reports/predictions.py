"""A prediction's `report.html`."""

from collections.abc import Sequence

from scanshard.console import counted
from scanshard.prediction.results import Results
from scanshard.reports.page import Page, Section
from scanshard.reports.training import provenance
from scanshard.shards.dataset import Dataset
from scanshard.training.card import ModelCard


def write_prediction_report(
    path: str, results: Results, cards: Sequence[ModelCard], input_name: str, dataset: Dataset | None
) -> None:
    scores = [(name, f"{value:.4f}") for name, value in results.metrics.items() if isinstance(value, float)]
    Page(
        f"Predictions of {cards[0].model}",
        f"{counted(len(results.rows), 'record')} of {input_name}.",
        [
            Section("Metrics", table=[("Metric", "Value"), *scores] if scores else ()),
            Section("How it was made", table=[("What", "Value"), *provenance(cards[0])]),
        ],
    ).write(path)
