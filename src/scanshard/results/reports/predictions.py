"""The sections of a prediction's report that show the metrics of its records and units, and some examples."""

from collections.abc import Iterator

import pyarrow as pa

from scanshard.results.base import Request
from scanshard.results.reports.examples import example_section
from scanshard.results.reports.headcount import group_noun
from scanshard.results.reports.metric_tables import label_table, overall_table
from scanshard.results.reports.page import Section
from scanshard.results.scored import Scored, ScoredUnits
from scanshard.support.messages import counted
from scanshard.tasks.base import RecordTask
from scanshard.tasks.evaluation import Evaluation

_FIRST_STAGE = "These are the scores before pooling. They are low wherever few of a unit's records show its label. "
_THRESHOLD_SOURCES = {
    "given": "as was asked for",
    "validation": "where sensitivity plus specificity was highest on the model's validation data",
    "default": "since no validation data showed a better one",
}


def record_sections(request: Request, records: Scored, units: ScoredUnits | None) -> Iterator[Section]:
    from scanshard.results.reports.charts import drawn  # here, since `score` needs no charts

    task, is_pooled = records.task, bool(request.members[0].pooling)
    if not records.evaluation:
        yield Section("Predictions", pictures=list(map(drawn, task.unlabelled_charts(records.outputs))))
        return
    of_units = units.scored.evaluation if units else None
    for evaluation in filter(None, [of_units, records.evaluation]):  # units first, since they were asked for
        by, labels = f" by {evaluation.unit}" if of_units else "", label_table(evaluation)
        charts = list(map(drawn, task.charts(evaluation.truth, evaluation.outputs, evaluation.decision)))
        note = (_FIRST_STAGE if is_pooled and evaluation is not of_units else "") + _note(
            task, evaluation, records.rows
        )
        yield Section(f"Metrics{by}", note, overall_table(evaluation), () if labels else charts)
        if labels:
            note = "Each value stands over its 95% interval. The metrics above are their means."
            yield Section(f"Each label{by}", note, labels, charts)
    if (dataset := request.input.dataset) and not request.options.explain and not is_pooled:
        for own in records.selections():
            rows = records.rows.take(own.rows).to_pylist()
            yield example_section(own.heading, "", dataset, request.members[0].card.preprocessing, rows, own.facts)


def _note(task: RecordTask, evaluation: Evaluation, rows: pa.Table) -> str:
    details, decision = evaluation.details, evaluation.decision
    sentences = [
        f"{len(evaluation.truth):,} with labels, from {counted(evaluation.groups, group_noun(rows))}, "
        "which the intervals resample whole.",
        task.baseline_note,
    ]
    if "positive_class" in details:
        sentences.append(
            f"Sensitivity, specificity and predictive values are about the class {details['positive_class']}, "
            f"from a probability of {decision.threshold(0):.3g}, {_THRESHOLD_SOURCES[decision.source]}."
        )
        if decision.source == "validation":
            sentences.append("Accuracy, F1 and the confusion matrix take the likelier class.")
    elif "threshold_source" in details:
        sentences.append(f"Each label counts from its threshold, {_THRESHOLD_SOURCES[decision.source]}.")
    return " ".join(sentences)
