"""Checks the parameters that a compiled pipeline is started with, since the checks of a config never see them."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from scanshard.shards.dataset import Dataset
from scanshard.support import storage
from scanshard.support.errors import ScanshardError, some_of


@contextmanager
def checking_template(template: str) -> Iterator[dict[str, Any]]:
    """Goes around a pipeline's conversion, and gives the options that its parameters set.

    `template` is JSON text with the parameters, and under `compiled` what the config said. It is empty on a laptop.
    """
    if not template:
        yield {}
        return
    given = json.loads(template)
    source, output, labels, compiled = (given[name] for name in ("source", "output", "labels", "compiled"))
    paths = {"source": source, "output": output} | ({"labels": labels} if labels else {})
    for name, path in paths.items():
        if not storage.is_remote(path) or path != storage.absolute(path):
            raise ScanshardError(
                f"The parameter `{name}` is '{path}'. Give gs://BUCKET/PATH, with no slash at the end."
            )
    if f"{output}/".startswith(f"{source}/"):
        raise ScanshardError("The output lies inside the source, so each run would change its own input. Move it.")
    if compiled["labels"] and not labels and source != compiled["source"]:
        raise ScanshardError(
            f"{compiled['labels']} holds the labels of {compiled['source']}, and this run's source is {source}. "
            "Name its table in the parameter `labels`, even if it is the same one."
        )
    yield {"labels": labels} if labels else {}
    found = [name for name in Dataset.open(storage.join(output, "dataset")).manifest.splits if name.startswith("fold")]
    if compiled["folds"] is not None and found != compiled["folds"]:
        raise ScanshardError(
            f"This pipeline trains {some_of(compiled['folds'], 12) or 'no folds'}, and {source} has "
            f"{some_of(found, 12) or 'no folds'}. "
            "Compile the pipeline again for this source, with the `split_column` that holds any folds."
        )
