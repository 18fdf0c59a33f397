"""The models of all folds, as one ensemble."""

from kfp.dsl import Model, Output


def gather(folders: list, model: Output[Model]) -> str:  # type: ignore[type-arg]
    from scanshard.console import reporting_errors
    from scanshard.prediction.ensemble import open_ensemble

    with reporting_errors():
        members = open_ensemble(folders)
    model.uri = members[0].folder.rpartition("/")[0]
    model.metadata.update(framework="keras", model=members[0].card.model, folds=len(members))
    return model.uri
