"""The pipeline: convert, verify, train (each fold), predict, evaluate.

It is the same on a laptop and in the cloud. There, a step that needs an accelerator first launches its command
as a job, and then only reports what the job wrote.
"""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from kfp import dsl

from scanshard import storage
from scanshard.cloud.jobs import dataflow_options
from scanshard.competitions.rsna.stage import exam_stage_of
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
from scanshard.models import is_custom
from scanshard.pipelines.checks import folds_of

Launch = Callable[[Sequence[str], Mapping[str, Any], Any], Any]  # a command, its options, and the task before it


def pipeline_name(config: Config) -> str:
    """As Kubeflow, Vertex AI and Dataflow allow it."""
    name = re.sub(r"[^a-z0-9]+", "-", config.name.lower()).strip("-")[:60].rstrip("-")
    return name if name[:1].isalpha() else f"scanshard-{name}".rstrip("-")


def fold_folders(config: Config) -> dict[int, str]:
    """Where each fold's model is written. Empty if the pipeline trains one model, or none."""
    folds = folds_of(config) if not config.model and config.train.fold is None else []
    return {fold: storage.join(config.output, "model", f"fold{fold}") for fold in folds}


def build_pipeline(config: Config, image: str, launch: Launch | None = None) -> Any:
    steps = _Steps(config, image, launch)

    def pipeline() -> str:
        dataset = steps.convert()
        verified = steps.step(verify, dataset, dataset=dataset.outputs["dataset"])
        model = steps.models(dataset, verified)
        predictions = steps.on_devices(
            predict,
            (
                ",".join(steps.fold_folders.values()) or steps.model_folder,
                steps.place("dataset"),
                steps.place("predictions"),
            ),
            steps.following_training(config.predict),
            model,
            model=model.outputs["model"],
            dataset=dataset.outputs["dataset"],
            destination=steps.place("predictions"),
        )
        return steps.step(evaluate, predictions, predictions=predictions.outputs["predictions"]).outputs["Output"]

    return dsl.pipeline(pipeline, name=pipeline_name(config))


@dataclass(frozen=True)
class _Steps:
    config: Config
    image: str
    launch: Launch | None

    def place(self, *names: str) -> str:
        return storage.join(self.config.output, *names)

    @property
    def model_folder(self) -> str:
        return self.config.model or self.place("model")

    @cached_property
    def fold_folders(self) -> dict[int, str]:
        return fold_folders(self.config)

    def step(self, function: Callable[..., str], before: Any = None, **arguments: Any) -> Any:
        component = dsl.component(function, base_image=self.image, install_kfp_package=False)
        arguments |= {} if before is None else {"after": before.outputs["Output"]}
        # Kubeflow's cache sees only paths. Each step keeps its own, keyed by what is behind them.
        return component(**arguments).set_caching_options(False)

    def on_devices(
        self,
        function: Callable[..., str],
        paths: Sequence[str],
        options: Mapping[str, Any],
        before: Any,
        **arguments: Any,
    ) -> Any:
        if self.launch:
            job = self.launch([function.__name__.replace("_", "-"), *paths], options, before)
            arguments["job"] = job.outputs["gcp_resources"]
        return self.step(function, before, options=json.dumps(options), **arguments)

    def convert(self) -> Any:
        config, cloud, arguments = self.config, self.config.cloud, {}
        if self.launch and cloud and cloud.dataflow_image:
            beam_options = dataflow_options(cloud, config.output, pipeline_name(config))
            arguments = {"dataflow": json.dumps(beam_options), "dataflow_above_gb": cloud.dataflow_above_gb}
        options = json.dumps(given(config.convert) | {"refresh": True})
        return self.step(
            convert,
            kind=config.kind,
            source=config.source,
            destination=self.place("dataset"),
            options=options,
            **arguments,
        )

    def models(self, dataset: Any, verified: Any) -> Any:
        config = self.config
        if config.model:
            return self.step(gather, verified, folder=config.model, folds=[])
        if not self.fold_folders:
            return self._trained(dataset, verified, self.model_folder)
        folds = [self._trained(dataset, verified, folder, fold=fold) for fold, folder in self.fold_folders.items()]
        return self.step(gather, verified, folder=self.model_folder, folds=[fold.outputs["Output"] for fold in folds])

    def _trained(self, dataset: Any, verified: Any, folder: str, **more: Any) -> Any:
        paths, shards = (self.place("dataset"), folder), dataset.outputs["dataset"]
        options = given(self.config.train) | {"refresh": True, **more}
        task = self.on_devices(train, paths, options, verified, dataset=shards, destination=folder)
        if (exams := exam_stage_of(self.config)) is None:
            return task
        options = self.following_training(exams)
        return self.on_devices(train_exams, paths, options, task, dataset=shards, slice_model=task.outputs["model"])

    def following_training(self, options: DeviceOptions) -> dict[str, Any]:
        """A later step runs where training did, unless the config says otherwise."""
        training, devices = (
            self.config.train,
            ("accelerator", "tpu", "shared_disk", "backend", "replicas", "precision"),
        )
        inherited = {name: value for name, value in given(training).items() if name in devices}
        if training.model and is_custom(training.model):
            inherited["import_module"] = training.model.partition(":")[0]
        return inherited | given(options)
