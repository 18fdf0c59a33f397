"""A package's `card.html`: what the model is for, what it accepts, what it learnt from, and how well it does."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from scanshard.models import is_custom, recipe_of_trained
from scanshard.prediction.ensemble import Member, name_of
from scanshard.prediction.package import PackageCard
from scanshard.results.about import about
from scanshard.results.files import METRICS, PREDICTIONS, REPORT
from scanshard.results.reports.page import Page, Section, settings
from scanshard.results.reports.predictions import spelled_interval, spelled_number
from scanshard.results.reports.training import provenance
from scanshard.support import storage
from scanshard.support.errors import ScanshardError
from scanshard.support.messages import counted, figure

_FILES = {
    "dicom": "DICOM images",
    "rsna": "CT slices in DICOM, laid out as in RSNA's competition",
    "images": "pictures, such as PNG and JPEG",
    "volumes": "volumes, as NIfTI, NRRD or DICOM series",
    "slides": "whole slides",
    "hubmap": "slides, laid out as in HuBMAP's competition",
    "text": "a table of texts",
}
_GROUPS = "A group is a patient, or whatever else had to stay in one split. Intervals resample whole groups."
_IN_TRAINING = (
    "These are from training, where masks are scored in patches and at the model's own size. For the scores of whole "
    "scans, run `scanshard predict`, and give its folder to `scanshard package` with --predictions."
)
_MOST_NAMES = 100

Table = list[Sequence[Any]]


def scores_in(members: Sequence[Member], predictions: storage.AnyPath | None) -> dict[str, Any]:
    """The metrics in a folder of these models' predictions. If none is named, one beside the models is looked for."""
    above = storage.parent(members[0].folder)
    places = [storage.join(own, "predictions") for own in (above, storage.parent(above))]
    for folder in [storage.absolute(predictions)] if predictions else places:
        is_scored = all(storage.exists(storage.join(folder, name)) for name in (METRICS, REPORT))
        if is_scored and about(storage.join(folder, PREDICTIONS)).model == name_of(members):
            return dict(json.loads(storage.read_bytes(storage.join(folder, METRICS))))
    if predictions:
        raise ScanshardError(
            f"{storage.absolute(predictions)} holds no scores of {name_of(members)}. Run `scanshard predict` with "
            "this model on labelled data, or leave out --predictions."
        )
    return {}


def model_card(members: Sequence[Member], package: PackageCard, metrics: Mapping[str, Any]) -> Page:
    first = members[0]
    column = f", as in the column '{own}'" if (own := first.card.dataset_options.get("label_column")) else ""
    averaged = f" It averages {len(members)} models." if members[1:] else ""
    pooled = f" It also gives one answer for each {first.pooling.unit}." if first.pooling else ""
    return Page(
        f"Model card of {package.name}",
        f"Its answer is {first.schema.target.describe()}{column}.{pooled}{averaged} "
        "To use it, run: scanshard predict PACKAGE SCANS OUT. "
        "It has been scored only on the data below, so check it on your own before you rely on it.",
        [
            Section("What it accepts", "Input that is unlike the training data is left out, by name.", _input(first)),
            Section("What it answers", table=_answers(members)),
            Section("What it learnt from", _GROUPS, _cohort(members)),
            *_prediction_scores(metrics, "Scores on data that it has not seen"),
            Section("Scores on the validation split", _IN_TRAINING, [] if metrics else _validation_scores(members)),
            replace(provenance(first.card), heading=f"How {'the first model' if members[1:] else 'it'} was made"),
            Section(
                "The package",
                table=[
                    ("What", "Value"),
                    (
                        "Largest difference from the Keras model, on synthetic input",
                        f"{package.largest_difference:.1e}",
                    ),
                    ("Versions", settings(package.versions)),
                ],
            ),
        ],
        [] if metrics or any(each.card.validated_on for each in members) else ["This model has never been scored."],
    )


def _input(member: Member) -> Table:
    card = member.card
    rows: Table = [("What", "Value"), ("Files", _FILES.get(card.kind, f"those of the kind {card.kind}"))]
    rows += [("Only those that fit", rule)] if (rule := card.dataset_options.get("where")) else []
    for name, seen in member.saw.items():
        rows.append(
            (name.capitalize(), ", ".join(seen) if isinstance(seen[0], str) else " to ".join(map(figure, seen)))
        )
    return [*rows, *card.preprocessing.facts(member.schema).items()]


def _answers(members: Sequence[Member]) -> Table:
    """Several models share the mean of their statistics, as they do of their thresholds."""
    target, tasks = members[0].schema.target, [member.unit_task for member in members]
    columns = {
        "shares": "Share of the training examples that have it",
        "mean": "Mean in training",
        "deviation": "Deviation",
    }
    values = {title: [own.task.statistics.get(name, []) for own in members] for name, title in columns.items()}
    values["Counts from a probability of"] = [member.task.thresholds for member in members]
    if pooling := members[0].pooling:
        values[f"For a {pooling.unit}, from"] = [own.thresholds for own in tasks]
    cells = {
        title: [""] * (len(target.names) - len(each[0]))
        + [f"{sum(own) / len(own):.3g}" for own in zip(*each, strict=True)]
        for title, each in values.items()
        if all(each) and len(each[0]) <= len(target.names)
    }
    return [("Name", *cells), *zip(target.names[:_MOST_NAMES], *cells.values(), strict=False)] if target.names else []


def _cohort(members: Sequence[Member]) -> Table:
    rows: Table = [("Model", "Started from", "Trained on", "Scored on")]
    for number, member in enumerate(members):
        card = member.card
        splits = {"training": ", ".join(card.trained_on), "validation": card.validated_on or "nothing"}
        for use, (examples, groups) in card.cohort.items():
            splits[use] += f": {counted(examples, 'example')} in {counted(groups, 'group')}"
        recipe = recipe_of_trained(card.model, card.transformer, member.schema.input)
        is_pretrained = recipe.pretrained and card.options.get("weights") != "none"
        start = card.started_from or (f"pretrained {card.model}" if is_pretrained else "random weights")
        rows.append(
            (
                number,
                "its maker's own code" if is_custom(card.model) and not card.started_from else start,
                *splits.values(),
            )
        )
    return rows


def _prediction_scores(metrics: Mapping[str, Any], heading: str) -> Iterator[Section]:
    for own in (metrics.get("units", {}), metrics):
        if scores := {name: value for name, value in own.items() if isinstance(value, float) and name != "threshold"}:
            rows = [
                (name, *_with_interval(value, own.get("intervals", {}).get(name))) for name, value in scores.items()
            ]
            note = f"{counted(own['records'], own.get('by', 'example'))} in {counted(own['groups'], 'group')}."
            note += f" The positive class is {own['positive_class']}." if "positive_class" in own else ""
            if own.get("threshold_source") == "given":
                note += f" These were decided at --threshold {own.get('threshold', '')}, and not at the model's own."
            by = f", by {own['by']}" if "by" in own else ""
            yield Section(heading + by, note, [("Metric", "Score", "95% interval"), *rows])
    for name in metrics.keys() & {"folds", "validation"}:
        yield from _prediction_scores(metrics[name], f"Scores on the {name}")


def _validation_scores(members: Sequence[Member]) -> Table:
    rows: Table = []
    for number, member in enumerate(members):
        stages = {member.pooling.unit: member.pooling} if member.pooling else {"exam": member.exams}
        for unit, card in (stages | {"example": member.card}).items():
            for name, value in card.metrics.items() if card else ():
                if name.startswith("val_") and name != "val_loss":
                    interval = getattr(card, "intervals", {}).get(name)
                    rows.append((number, unit, name.removeprefix("val_"), *_with_interval(value, interval)))
    return [("Model", "By", "Metric", "Score", "95% interval"), *rows] if rows else []


def _with_interval(value: float, interval: Any) -> tuple[str, str]:
    return spelled_number(value), spelled_interval(interval) if interval else "not known"
