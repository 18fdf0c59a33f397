"""An existing model, or the models of all folds, as one artifact."""

from kfp.dsl import Model, Output


def gather(folder: str, folds: list, after: str, model: Output[Model]) -> str:  # type: ignore[type-arg]
    from scanshard.prediction.ensemble import open_ensemble
    from scanshard.support.console import reporting_errors

    with reporting_errors():
        members = open_ensemble(folds or folder)
    model.uri = folder
    model.metadata.update(framework="keras", model=members[0].card.model, members=len(members))
    return ",".join(folds) or folder  # one by one, so that an earlier run's other folds get no vote
