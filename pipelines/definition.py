"""The pipeline: convert, verify, train (each fold), predict, evaluate, and embed where the config asks.

It is the same on a laptop and in the cloud. There, a step that needs an accelerator first launches its command
as a job, if there is anything to do, and then works from what the job wrote.
"""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from kfp import dsl

from scanshard.components.steps import check_job, convert, embed, evaluate, gather, predict, train, train_exams, verify
from scanshard.models import is_custom
from scanshard.pipelines.checks import folds_of
from scanshard.pipelines.jobs import backend_of, dataflow_options, environment, image_option, timeout_seconds
from scanshard.pipelines.launching import job_pipeline
from scanshard.support import storage
from scanshard.support.config.cloud import CloudOptions
from scanshard.support.config.file import Config
from scanshard.support.config.options import DeviceOptions, affecting
from scanshard.support.config.validation import given
from scanshard.support.messages import TIMEOUT_VARIABLE
from scanshard.support.pseudonyms import KEY_VARIABLE
from scanshard.training.exam_plan import exam_stage_of

ERRORS = ".pipeline/errors"  # in the output: a file for each step or job that has failed, with its message
EMBEDDINGS = "embeddings"
STEP_RETRIES = 2
_HEAVY_STEPS = (convert, verify, predict)


def outcome_of(config: Config) -> str:
    if config.only_embeds:
        return f"The embeddings are in {storage.join(config.output, EMBEDDINGS)}"
    return f"The report is {storage.join(config.output, 'predictions', 'report.html')}"


def pipeline_name(config: Config) -> str:
    """As Kubeflow, Vertex AI and Dataflow allow it."""
    name = re.sub(r"[^a-z0-9]+", "-", config.name.lower()).strip("-")[:60].rstrip("-")
    return name if name[:1].isalpha() else f"scanshard-{name}".rstrip("-")


def light_machine(cloud: CloudOptions) -> tuple[int, int]:
    """The CPUs and gigabytes of the steps that read no data."""
    return min(cloud.step_cpus, 2), min(cloud.step_memory_gb, 8)


def fold_folders(config: Config) -> dict[int, str]:
    """Where each fold's model is written. Empty if the pipeline trains one model, or none."""
    folds = folds_of(config) if config.trains and config.train.fold is None else []
    return {fold: storage.join(config.output, "model", f"fold{fold}") for fold in folds}


def trains_on_embeddings(config: Config) -> bool:
    """Whether the backbone of the `embed` step is the frozen encoder of training, so that all folds share its work."""
    train, backbone = config.train, config.backbone
    if not backbone or train.embeddings or train.model not in (None, backbone):
        return False
    is_frozen = train.by if train.freeze is None else train.freeze
    return not train.model or bool(is_frozen and not (train.augment or train.mixup))


def build_pipeline(config: Config, image: str, cloud: CloudOptions | None = None) -> Any:
    """With `cloud`, it is the pipeline for Vertex AI, whose parameters default to the config's paths."""

    def on_this_machine() -> str:
        return _Steps(config, image, None, config.source, config.output).all()

    def in_the_cloud(source: str = config.source, output: str = config.output, labels: str = "") -> str:
        return _Steps(config, image, cloud, str(source), str(output), str(labels)).all()

    # kfp inspects the whole call stack for each setting of each step. That takes seconds under a notebook's frames,
    # and a new thread has none of those.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(
            dsl.pipeline, in_the_cloud if cloud else on_this_machine, name=pipeline_name(config)
        ).result()


@dataclass(frozen=True)
class _Steps:
    config: Config
    image: str
    cloud: CloudOptions | None
    source: str  # each of these may be the placeholder of a parameter
    output: str
    labels: str = ""

    def all(self) -> Any:
        dataset = self.convert()
        shards = dataset.outputs["dataset"]
        before, embedding = self.step(verify, dataset, dataset=shards, **self.dataflow), self.config.embed
        embeds_first = embedding and (embedding.model or self.config.only_embeds)
        before = self.embedded(dataset, before) if embeds_first else before
        if self.config.only_embeds:
            return before.outputs["Output"]
        model = self.models(dataset, before)
        # The folds are named one by one, so that an earlier run's other folds get no vote.
        folds, out = [f"fold{fold}" for fold in self.fold_folders], self.place("predictions")
        paths = ",".join(self.fold_folders.values()) or self.model_folder, self.place("dataset"), out
        own_task = {"task": self.config.train.task} if self.config.train.task else {}
        options = own_task | self.following_training(self.config.predict)
        of_results = affecting(self.config.predict, "results")  # a change of these must not start another job
        predictions = self.on_devices(
            predict,
            paths,
            options,
            self.embedded(dataset, model) if embedding and not embeds_first else model,
            {name: value for name, value in options.items() if name not in of_results} | {"stage": "outputs"},
            model=model.outputs["model"],
            dataset=shards,
            destination=out,
            folds=json.dumps(folds),
        )
        return self.step(evaluate, predictions, predictions=predictions.outputs["predictions"]).outputs["Output"]

    def place(self, *names: str) -> str:
        return storage.join(self.output, *names)

    @property
    def model_folder(self) -> str:
        return self.config.model or self.place("model")

    @cached_property
    def fold_folders(self) -> dict[int, str]:
        return {fold: self.place("model", f"fold{fold}") for fold in fold_folders(self.config)}

    @property
    def dataflow(self) -> dict[str, Any]:
        if not (self.cloud and self.cloud.dataflow_image):
            return {}
        options = dataflow_options(self.cloud, self.output, pipeline_name(self.config))
        return {"dataflow": json.dumps(options), "dataflow_above_gb": self.cloud.dataflow_above_gb}

    def step(self, function: Callable[..., str], before: Any = None, **arguments: Any) -> Any:
        component = dsl.component(function, base_image=self.image, install_kfp_package=False)
        # kfp starts Python under a shell. As a container's first process, that would drop a cancellation's SIGTERM.
        command = component.component_spec.implementation.container.command
        command[:] = [
            part.replace("_KFP_RUNTIME=true python3", "export _KFP_RUNTIME=true; exec python3") for part in command
        ]
        arguments |= {} if before is None else {"after": before.outputs["Output"]}
        arguments |= {"error_file": self.place(ERRORS, function.__name__)} if self.cloud else {}
        # Kubeflow's cache sees only paths. Each step keeps its own, keyed by what is behind them.
        task = component(**arguments).set_caching_options(False)
        if cloud := self.cloud:
            cpus, gigabytes = (
                (cloud.step_cpus, cloud.step_memory_gb) if function in _HEAVY_STEPS else light_machine(cloud)
            )
            task.set_cpu_limit(str(cpus)).set_memory_limit(f"{gigabytes}G")
            if not (function is convert and self.config.convert.overwrite):  # a second try would start afresh
                task.set_retry(STEP_RETRIES, backoff_duration="30s")
            if function is convert:  # a container keeps no key of its own
                task.set_env_variable(KEY_VARIABLE, storage.join(self.config.output, "pseudonyms.key"))
            for name, value in ({TIMEOUT_VARIABLE: str(timeout_seconds(cloud))} | environment(cloud)).items():
                task.set_env_variable(name, value)
        return task

    def on_devices(
        self,
        function: Callable[..., str],
        paths: Sequence[str],
        options: Mapping[str, Any],
        before: Any,
        job_options: Mapping[str, Any] | None = None,
        **arguments: Any,
    ) -> Any:
        if not self.cloud:
            return self.step(function, before, options=json.dumps(options), **arguments)
        command, job_options = function.__name__.replace("_", "-"), job_options or options
        name = f"{command}-{paths[-1].rpartition('/')[2]}"
        image = getattr(self.cloud, image_option(self.cloud, backend_of(self.cloud, options.get("backend"))))
        record = self.place(".pipeline", "jobs", name)
        described = {"command": command, "paths": paths, "options": job_options, "image": image, "record": record}
        is_after_training = function is predict and not self.config.model
        job = json.dumps(described | ({"models": self.model_folder} if is_after_training else {}))
        needed = self.step(check_job, before, job=job).outputs["Output"]
        launch = job_pipeline(self.cloud, pipeline_name(self.config), command, job_options, len(paths))
        places = dict(zip(("first", "second", "third"), paths, strict=False))
        places |= {"embeddings": job_options["embeddings"]} if "embeddings" in job_options else {}
        launched = launch(needed=needed, error_file=self.place(ERRORS, name), **places).set_caching_options(False)
        return self.step(function, before, options=json.dumps(options), job=job, **arguments).after(launched)

    def convert(self) -> Any:
        config = self.config
        options = given(config.convert) | {"refresh": True, "case_table": self.place("cases.csv")}
        labels = config.convert.labels
        if labels and labels.startswith(f"{config.source}/"):  # it goes with its data
            options["labels"], labels = self.source + labels.removeprefix(config.source), None
        trains_all = config.trains and config.train.fold is None
        folds = [f"fold{fold}" for fold in self.fold_folders] if trains_all else None
        compiled = {"source": config.source, "labels": labels, "folds": folds}
        template = {"source": self.source, "output": self.output, "labels": self.labels, "compiled": compiled}
        return self.step(
            convert,
            kind=config.kind,
            source=self.source,
            destination=self.place("dataset"),
            options=json.dumps(options),
            **self.dataflow,
            **({"template": json.dumps(template)} if self.cloud else {}),
        )

    def embedded(self, dataset: Any, before: Any) -> Any:
        assert self.config.embed
        options, out = self.following_training(self.config.embed) | {"refresh": True}, self.place(EMBEDDINGS)
        model = self.config.backbone or self.model_folder
        options.pop("model", None)
        paths = model, self.place("dataset"), out
        return self.on_devices(
            embed, paths, options, before, model=model, dataset=dataset.outputs["dataset"], destination=out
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
        options |= {"embeddings": self.place(EMBEDDINGS)} if trains_on_embeddings(self.config) else {}
        task = self.on_devices(train, paths, options, verified, dataset=shards, destination=folder)
        if (exams := exam_stage_of(self.config)) is None:
            return task
        options = self.following_training(exams)
        return self.on_devices(train_exams, paths, options, task, dataset=shards, slice_model=task.outputs["model"])

    def following_training(self, options: DeviceOptions) -> dict[str, Any]:
        """A later step runs where training did, unless the config says otherwise."""
        training = self.config.train
        devices = ("accelerator", "tpu", "shared_disk", "backend", "replicas", "precision")
        inherited = {name: value for name, value in given(training).items() if name in devices}
        if training.model and is_custom(training.model):
            inherited["import_module"] = training.model.partition(":")[0]
        return inherited | given(options)
