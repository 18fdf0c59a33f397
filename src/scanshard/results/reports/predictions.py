"""The sections of a prediction's report on its records and units: metrics, examples, and where the model looked."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from scanshard.formats.drawing import encoded
from scanshard.formats.resize import resize_smoothly
from scanshard.prediction.explaining import Explanation
from scanshard.results.base import Predicted
from scanshard.results.reports.page import Picture, Section, example_section
from scanshard.results.reports.summaries import group_noun
from scanshard.results.scored import Scored, ScoredUnits, Selection
from scanshard.support.messages import counted, short
from scanshard.tasks.base import Decision, RecordTask
from scanshard.tasks.evaluation import Evaluation, Interval

_FIRST_STAGE = "These are the scores before pooling. They are low wherever few of a unit's records show its label. "
_THRESHOLD_SOURCES = {
    "given": "as was asked for",
    "prevalence": "which is its prevalence in the training data",
    "default": "by default",
}
_SIDE = 200
_MOST_MAPS = 5  # of one image
_FULL_HEAT = 2.0  # the least change of a logit that gets the full colour, so that a faint map looks faint
_OPACITY = 0.7
_FOR, _AGAINST = (255, 40, 0), (0, 110, 255)
_UNITS_SHOWN, _RECORDS_SHOWN = 3, 5
_HEAT_KEY = (
    "Each part of the image was covered in turn. Red is where that lowered the score under the picture, and so is "
    "evidence for it. Blue is evidence against it. The number is the largest fall of the logit; random weights "
    "seldom give more than 1."
)
_NAMES = {"ppv": "positive predictive value", "npv": "negative predictive value"}
_BY_LABEL = "_by_label/"
_MOST_LABELS = 50
_MOST_LISTED = 12  # records without labels; more get a histogram


def record_sections(predicted: Predicted, records: Scored, units: ScoredUnits | None) -> Iterator[Section]:
    task, is_pooled = records.task, bool(predicted.members[0].pooling)
    if not records.evaluation and len(records.rows) <= _MOST_LISTED:
        answers = [task.say(own, records.decision) for own in records.outputs]
        yield Section(
            "Predictions", table=[("Id", "Answer"), *zip(records.rows["id"].to_pylist(), answers, strict=True)]
        )
        return
    from scanshard.results.reports.charts import drawn  # here, since Matplotlib takes longer to import than one slice

    if not records.evaluation:
        yield Section("Predictions", pictures=list(map(drawn, task.unlabelled_charts(records.outputs))))
        return
    levels = [units.scored, records] if units and units.scored.evaluation else [records]
    for scored in levels:  # units first, since they have the label
        assert scored.evaluation
        by, labels = f" by {scored.unit}" if levels[1:] else "", label_table(scored.evaluation)
        charts = list(
            map(drawn, task.charts(scored.truth[scored.known], scored.outputs[scored.known], scored.decision))
        )
        note = _FIRST_STAGE if is_pooled and scored is records else ""
        note += _note(task, scored.evaluation, scored.decision, records.rows)
        yield Section(f"Metrics{by}", note, overall_table(scored.evaluation), () if labels else charts)
        if labels:
            note = "Each value stands over its 95% interval. The metrics above are their means."
            yield Section(f"Each label{by}", note, labels, charts)
    if (dataset := predicted.input.dataset) and not predicted.options.explain and not is_pooled:
        for own in records.extreme_examples():
            rows = records.rows.take(own.rows).to_pylist()
            yield example_section(own.heading, "", dataset, predicted.card.preprocessing, rows, own.facts)


def _note(task: RecordTask, evaluation: Evaluation, decision: Decision, rows: pa.Table) -> str:
    details = evaluation.details
    sentences = [
        f"{evaluation.records:,} with labels, from {counted(evaluation.groups, group_noun(rows))}, "
        "which the intervals resample whole.",
        task.baseline_note,
    ]
    if "positive_class" in details:
        sentences.append(
            f"The positive class is {details['positive_class']}, and every table here counts it "
            f"from a probability of {decision.threshold(0):.3g}, {_THRESHOLD_SOURCES[decision.source]}."
        )
    elif "threshold_source" in details:
        sentences.append(f"Each label counts from its threshold, {_THRESHOLD_SOURCES[decision.source]}.")
    return " ".join(sentences)


def heat_sections(
    names: Sequence[str], selections: Sequence[Selection], explained: Iterator[tuple[str, Explanation]]
) -> Iterator[Section]:
    """A section for each image: the image itself, and a map for each class, or for those that matter of many."""
    note = _HEAT_KEY
    for selection in selections:
        for facts, (id, own) in zip(selection.facts, explained, strict=False):
            said = " ".join(facts.values()).replace(",", " ")
            shown = sorted(range(len(names)), key=lambda at: (f" {names[at]} " not in f" {said} ", -own.heat[at].max()))
            caption = "\n".join(f"{name}: {value}" for name, value in facts.items())
            pictures = [Picture(_heat_map(own, None), id, caption)]
            for at in sorted(shown[:_MOST_MAPS]):
                caption = f"for {names[at]}: {max(own.heat[at].max(), 0):.2f}"
                pictures.append(Picture(_heat_map(own, own.heat[at]), f"{id}: {names[at]}", caption))
            yield Section(f"{selection.heading}: {short(id, 60)}", note, pictures=pictures, layout="gallery")
            note = ""


def _heat_map(explanation: Explanation, heat: NDArray[Any] | None) -> bytes:
    height, width = (max(round(side * _SIDE / max(explanation.picture.shape)), 1) for side in explanation.picture.shape)
    picture = np.repeat(resize_smoothly(explanation.picture.astype(np.float32), height, width)[..., None] * 255, 3, 2)
    if heat is not None:
        scaled = heat / max(np.abs(explanation.heat).max(), _FULL_HEAT)
        values = resize_smoothly(scaled.astype(np.float32), height, width)[..., None]
        picture += _OPACITY * np.abs(values) * (np.where(values > 0, _FOR, _AGAINST) - picture)
    return encoded(picture.clip(0, 255).astype(np.uint8))


def attention_sections(predicted: Predicted, records: Scored, units: ScoredUnits | None) -> Iterator[Section]:
    """For a few units, the records with the most attention. Those of raw input are only named."""
    if units is None or (attention := units.attention) is None:
        return
    for selection in units.scored.extreme_examples():
        for unit, facts in zip(selection.rows[:_UNITS_SHOWN], selection.facts, strict=False):
            own = np.flatnonzero(units.members.numbers == unit)
            most = own[np.argsort(-attention[own], kind="stable")[:_RECORDS_SHOWN]]
            rows, shares = records.rows.take(most).to_pylist(), [{"attention": f"{attention[at]:.1%}"} for at in most]
            first = short(records.rows["id"][own[0]].as_py(), 40)
            heading = f"Where it looked, {selection.heading.lower()}: the {units.scored.unit} that holds {first}"
            note = "; ".join([f"{len(own):,} records", *(f"{name}: {value}" for name, value in facts.items())]) + "."
            if dataset := predicted.input.dataset:
                yield example_section(heading, note, dataset, predicted.card.preprocessing, rows, shares)
            else:
                table = [(row["id"], share["attention"]) for row, share in zip(rows, shares, strict=True)]
                yield Section(heading, note, [("Id", "Attention"), *table])


def overall_table(evaluation: Evaluation) -> list[Sequence[str]]:
    rows: list[Sequence[str]] = [("Metric", "Model", "95% interval", "Constant baseline")]
    for name, value in evaluation.values.items():
        if _BY_LABEL not in name and np.isfinite(value):
            group, _, member = name.partition("/")
            shown = _NAMES.get(metric := group.partition("_by_")[0], metric)
            shown += f" {'for' if group.endswith('_by_class') else 'in'} {member}" if member else ""
            baseline = evaluation.baseline.get(name, evaluation.baseline.get(metric, np.nan))
            rows.append(
                (
                    shown,
                    spelled_number(value),
                    spelled_interval(evaluation.intervals.get(name)),
                    spelled_number(baseline),
                )
            )
    return rows


def label_table(evaluation: Evaluation) -> list[Sequence[str]]:
    """It is empty if the task has no metrics by label."""
    pairs = [name.split(_BY_LABEL, 1) for name in evaluation.values if _BY_LABEL in name]
    details = [name.removesuffix("_by_label") for name in evaluation.details if name.endswith("_by_label")]
    titles = {name: _NAMES.get(name, name) for name in [*details, *(metric for metric, _ in pairs)]}
    labels = list(dict.fromkeys(label for _, label in pairs))[:_MOST_LABELS]
    return _table_by("label", labels, evaluation, titles) if labels else []


def class_table(evaluation: Evaluation, names: Sequence[str], titles: Mapping[str, str]) -> list[Sequence[str]]:
    """The scores of a mask's classes, and their means."""
    means = [_cell(evaluation, name) if name in evaluation.values else "" for name in titles]
    return _table_by("class", names, evaluation, titles) + ([("mean", *means)] if names[1:] else [])


def _table_by(
    noun: str, names: Sequence[str], evaluation: Evaluation, titles: Mapping[str, str]
) -> list[Sequence[str]]:
    """A row for each name, and a column for each metric or detail in `titles`."""
    rows = [(name, *(_cell(evaluation, f"{metric}_by_{noun}/{name}") for metric in titles)) for name in names]
    return [(noun.capitalize(), *titles.values()), *rows]


def _cell(evaluation: Evaluation, name: str) -> str:
    if name not in evaluation.values:
        group, _, member = name.partition("/")
        detail = evaluation.details[group][member]
        return f"{detail:.3g}" if isinstance(detail, float) else str(detail)
    value = evaluation.values[name]
    return (
        f"{spelled_number(value)}\n{spelled_interval(evaluation.intervals.get(name))}" if np.isfinite(value) else "none"
    )


def spelled_interval(ends: Interval | None) -> str:
    return f"{spelled_number(ends[0])} to {spelled_number(ends[1])}" if ends else "too few groups"


def spelled_number(value: float) -> str:
    if not np.isfinite(value):
        return "none"
    return f"{value:.2g}" if 0 < abs(value) < 0.005 else f"{value:.3f}" if abs(value) < 100 else f"{value:,.1f}"
