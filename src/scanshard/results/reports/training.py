"""A model's `report.html`."""

from collections.abc import Mapping, Sequence

from scanshard.results.reports.page import Page, Section, settings
from scanshard.results.reports.summaries import headcount
from scanshard.shards.dataset import Dataset
from scanshard.sources import options_of_other_kinds
from scanshard.support.messages import counted
from scanshard.training.card import ModelCard, PoolingCard
from scanshard.training.checkpoints import Progress

_NOTABLE_WAIT = 0.05

History = Sequence[Mapping[str, float]]


def provenance(card: ModelCard) -> Section:
    table = [
        ("What", "Value"),
        ("Model", f"{card.model}, {card.steps:,} steps on {', '.join(card.trained_on)}"),
        ("Training data", f"{card.kind}, fingerprint {card.dataset_fingerprint}"),
        ("Conversion", settings(card.dataset_options, options_of_other_kinds(card.kind))),
        ("Preprocessing", settings(card.preprocessing.model_dump())),
        ("Training", settings(card.options)),
        ("Versions", settings(card.versions)),
    ]
    return Section("How it was made", table=table)


def write_training_report(
    path: str, card: ModelCard, dataset: Dataset, history: History, pooled: tuple[PoolingCard, Progress] | None = None
) -> None:
    from scanshard.results.reports.charts import curves  # here, since `provenance` needs no Matplotlib

    pace = curves("Examples a second", history, {"images_per_second": "pace"})
    if any(row.get("input_wait", 0) > _NOTABLE_WAIT for row in history):
        pace += curves("Share of time waiting for input", history, {"input_wait": "share"})
    sections = _learning("Saved model", "Learning", card.metrics, history)
    if pooled:
        pooling, progress = pooled
        sections = [
            *_learning(f"Pooling by {pooling.unit}", "Learning to pool", pooling.metrics, progress.history),
            *_learning("The model of single records", "Learning from single records", card.metrics, history),
        ]
    Page(
        f"Training of {card.model}",
        f"The saved model is that of epoch {card.metrics['epoch']:.0f} of {len(history)}. {_whom(card, dataset)}",
        [*sections, Section("Throughput", pictures=pace), provenance(card)],
        [] if card.validated_on else ["There was no validation split, so nothing here shows overfitting."],
    ).write(path)


def _whom(card: ModelCard, dataset: Dataset) -> str:
    def count(splits: Sequence[str]) -> str:
        rows = dataset.examples(["group", "person"], splits)
        return f"{counted(len(rows), 'example')} from {headcount(rows, dataset.manifest.reading.get('Groups'))}"

    validation = f", and was validated on {count([card.validated_on])}" if card.validated_on else ""
    return f"It learnt from {count(card.trained_on)}{validation}."


def _learning(of_scores: str, of_curves: str, metrics: Mapping[str, float], history: History) -> list[Section]:
    from scanshard.results.reports.charts import curves

    scores = {name: value for name, value in metrics.items() if name != "epoch"}
    validated = [name.removeprefix("val_") for name in scores if name.startswith("val_") and name != "val_loss"]
    pictures = [
        *curves("Loss", history, {"loss": "training", "val_loss": "validation"}),
        *(picture for name in validated for picture in curves(f"Validation {name}", history, {f"val_{name}": name})),
        *curves("Learning rate", history, {"learning_rate": "rate"}),
    ]
    return [
        Section(of_scores, table=[list(scores), [f"{value:.4f}" for value in scores.values()]]),
        Section(of_curves, pictures=pictures),
    ]
