"""The pipeline: convert, verify, train (each fold), predict, evaluate."""

import json
import re
from collections.abc import Callable
from typing import Any

from kfp import dsl

from scanshard import storage
from scanshard.components.convert import convert
from scanshard.components.evaluate import evaluate
from scanshard.components.gather import gather
from scanshard.components.predict import predict
from scanshard.components.train import train
from scanshard.components.train_exams import train_exams
from scanshard.components.verify import verify
from scanshard.config.file import Config
from scanshard.config.options import DeviceOptions
from scanshard.config.validation import given
from scanshard.training.models import is_custom


def pipeline_name(config: Config) -> str:
    """As Kubeflow and Vertex AI allow it."""
    name = re.sub(r"[^a-z0-9]+", "-", config.name.lower()).strip("-")[:60].rstrip("-")
    return name if name[:1].isalpha() else f"scanshard-{name}".rstrip("-")


def build_pipeline(config: Config, image: str) -> Any:
    def step(function: Callable[..., str], **arguments: Any) -> Any:
        component = dsl.component(function, base_image=image, install_kfp_package=False)
        # Kubeflow's cache sees only paths. Each step keeps its own, keyed by what is behind them.
        return component(**arguments).set_caching_options(False)

    def place(*names: str) -> str:
        return storage.join(config.output, *names)

    def pipeline() -> str:
        options = json.dumps(given(config.convert) | {"refresh": True})
        converted = step(
            convert, kind=config.kind, source=config.source, destination=place("dataset"), options=options
        )
        dataset = converted.outputs["dataset"]
        verified = step(verify, dataset=dataset, after=converted.outputs["Output"]).outputs["Output"]

        def trained(destination: str, **more: Any) -> Any:
            options = json.dumps(given(config.train) | {"refresh": True, **more})
            task = step(train, dataset=dataset, destination=destination, options=options, after=verified)
            if config.exams is None:
                return task
            options = json.dumps(_following_training(config, config.exams))
            return step(
                train_exams,
                dataset=dataset,
                slice_model=task.outputs["model"],
                options=options,
                after=task.outputs["Output"],
            )

        if config.convert.folds and config.train.fold is None:
            folds = [
                trained(place("model", f"fold{fold}"), fold=fold) for fold in range(config.convert.folds)
            ]
            models = step(gather, folders=[fold.outputs["Output"] for fold in folds])
        else:
            models = trained(place("model"))
        predicted = step(
            predict,
            model=models.outputs["model"],
            dataset=dataset,
            destination=place("predictions"),
            options=json.dumps(_following_training(config, config.predict)),
            after=models.outputs["Output"],
        )
        evaluated = step(
            evaluate, predictions=predicted.outputs["predictions"], after=predicted.outputs["Output"]
        )
        return evaluated.outputs["Output"]

    return dsl.pipeline(pipeline, name=pipeline_name(config))


def _following_training(config: Config, options: DeviceOptions) -> dict[str, Any]:
    """A later step runs where training did, unless the config says otherwise."""
    devices = ("accelerator", "tpu", "shared_disk", "backend", "replicas", "precision")
    inherited = {name: value for name, value in given(config.train).items() if name in devices}
    if config.train.model and is_custom(config.train.model):
        inherited["import_module"] = config.train.model.partition(":")[0]
    return inherited | given(options)
