"""Models and shards to predictions. `after`, the value of the step before, names the models."""

from kfp.dsl import Dataset, Input, Model, Output


def predict(
    model: Input[Model],
    dataset: Input[Dataset],
    destination: str,
    options: str,
    after: str,
    predictions: Output[Dataset],
    job: str = "",
) -> str:
    import json

    import scanshard

    if not job:
        with scanshard.reporting_errors():
            scanshard.predict(after, dataset.uri, destination, **json.loads(options))
    predictions.uri = destination
    return destination
