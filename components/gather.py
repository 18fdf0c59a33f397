"""An existing model, or the models of all folds, as one artifact."""

from kfp.dsl import Model, Output


def gather(folder: str, folds: list, after: str, model: Output[Model], error_file: str = "") -> str:  # type: ignore[type-arg]
    import scanshard

    with scanshard.reporting_errors(error_file):
        members = scanshard.open_ensemble(folds or folder)
    model.uri = folder
    model.metadata.update(framework="keras", model=members[0].card.model, members=len(members))
    return folder
