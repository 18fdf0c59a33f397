"""Adds RSNA's whole-exam stage to a slice model."""

from kfp.dsl import Dataset, Input, Metrics, Model, Output


def train_exams(
    dataset: Input[Dataset],
    slice_model: Input[Model],
    options: str,
    after: str,
    model: Output[Model],
    metrics: Output[Metrics],
) -> str:
    import json

    import scanshard
    from scanshard.console import reporting_errors

    with reporting_errors():
        card = scanshard.train_exams(dataset.uri, slice_model.uri, **json.loads(options))
    model.uri = slice_model.uri
    metrics.metadata.update(card.metrics if card else {})
    return model.uri
