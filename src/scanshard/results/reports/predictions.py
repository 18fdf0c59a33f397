"""A prediction's `report.html`."""

import itertools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from scanshard.prediction.results import Results
from scanshard.results.reports.attention_sections import attention_sections, heat_sections
from scanshard.results.reports.charts import drawn
from scanshard.results.reports.examples import example_section
from scanshard.results.reports.headcount import group_noun, headcount
from scanshard.results.reports.masks import mask_sections, object_sections
from scanshard.results.reports.metric_tables import label_table, overall_table
from scanshard.results.reports.page import Page, Picture, Section
from scanshard.results.reports.slides import slide_sections
from scanshard.results.reports.training import provenance
from scanshard.shards.dataset import Dataset
from scanshard.support.messages import counted
from scanshard.tasks.base import RecordTask
from scanshard.tasks.evaluation import Evaluation
from scanshard.tasks.extreme_examples import extremes
from scanshard.training.card import ModelCard, task_of

_FIRST_STAGE = "These are the scores before pooling. They are low wherever few of a unit's records show its label. "
_THRESHOLD_SOURCES = {
    "given": "as was asked for",
    "validation": "where sensitivity plus specificity was highest on the model's validation data",
    "default": "since no validation data showed a better one",
}


def write_prediction_report(
    path: str, results: Results, cards: Sequence[ModelCard], input_name: str, dataset: Dataset | None
) -> None:
    card, task = cards[0], task_of(cards[0])
    sections: Iterable[Section]
    if isinstance(task, RecordTask):
        sections = itertools.chain(
            _record_sections(task, results, card, dataset),
            attention_sections(task, results, card, dataset),
            heat_sections(task, results),
        )
    elif results.overlays:
        sections = object_sections(results)
    else:
        sections = mask_sections(results, card) if results.cases else slide_sections(results, card, dataset)
    overlays = Section(
        "Slides, the worst first" if results.metrics else "Slides",
        results.overlay_key,
        pictures=[Picture(each.picture, each.caption, each.caption) for each in results.overlays],
        layout="wide",
    )
    groups_are = dataset.manifest.reading.get("Groups") if dataset else None
    Page(
        f"Predictions of {card.model}" + (f", {len(cards)} models averaged" if len(cards) > 1 else ""),
        f"{counted(len(results.rows), 'record')} from {headcount(results.rows, groups_are)}, in {input_name}."
        + ("" if results.metrics else " They have no labels, so there are no metrics."),
        [*sections, overlays, Section("How it was made", table=[("What", "Value"), *provenance(card)])],
        results.warnings,
    ).write(path)


def _record_sections(task: RecordTask, results: Results, card: ModelCard, dataset: Dataset | None) -> Iterator[Section]:
    assert results.outputs is not None
    if not results.evaluations:
        yield Section("Predictions", pictures=list(map(drawn, task.unlabelled_charts(results.outputs))))
        return
    for evaluation in reversed(results.evaluations):  # units first, since they were asked for
        by = f" by {evaluation.unit}" * (len(results.evaluations) > 1)
        charts = list(map(drawn, task.charts(evaluation.truth, evaluation.outputs, evaluation.decision)))
        labels = label_table(evaluation)
        note = _FIRST_STAGE * bool(results.attention and evaluation.unit == "record") + _note(task, evaluation, results)
        yield Section(f"Metrics{by}", note, overall_table(evaluation), () if labels else charts)
        yield Section(
            f"Each label{by}",
            "Each value stands over its 95% interval. The metrics above are their means.",
            labels,
            charts if labels else (),
        )
    if dataset and not results.explained and not results.attention:
        yield from _examples(task, results, card, dataset)


def _note(task: RecordTask, evaluation: Evaluation, results: Results) -> str:
    details, decision = evaluation.details, evaluation.decision
    sentences = [
        f"{len(evaluation.truth):,} with labels, from {counted(evaluation.groups, group_noun(results.rows))}, "
        "which the intervals resample whole.",
        task.baseline_note,
    ]
    if "positive_class" in details:
        sentences.append(
            f"Sensitivity, specificity and predictive values are about the class {details['positive_class']}, "
            f"from a probability of {decision.threshold(0):.3g}, {_THRESHOLD_SOURCES[decision.source]}."
        )
        sentences += ["Accuracy, F1 and the confusion matrix take the likelier class."] * (
            decision.source == "validation"
        )
    elif "threshold_source" in details:
        sentences.append(f"Each label counts from its threshold, {_THRESHOLD_SOURCES[decision.source]}.")
    return " ".join(sentences)


def _examples(task: RecordTask, results: Results, card: ModelCard, dataset: Dataset) -> Iterator[Section]:
    assert results.known is not None
    for selection in extremes(task, results.evaluations[0], np.flatnonzero(results.known)):
        rows = results.rows.take(selection.rows).to_pylist()
        yield example_section(selection.heading, "", dataset, card.preprocessing, rows, selection.facts)
