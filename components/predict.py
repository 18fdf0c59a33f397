"""Models and shards to predictions."""

from kfp.dsl import Dataset, Input, Model, Output


def predict(
    model: Input[Model],
    dataset: Input[Dataset],
    destination: str,
    options: str,
    after: str,
    predictions: Output[Dataset],
) -> str:
    import json

    import scanshard
    from scanshard.console import reporting_errors

    with reporting_errors():
        scanshard.predict(model.uri, dataset.uri, destination, **json.loads(options))
    predictions.uri = destination
    return destination
