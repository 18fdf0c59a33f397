"""Adds the steps of a config to the pipeline that is being defined. Each method takes paths, and gives one.

In the cloud, work for an accelerator takes three tasks. A CPU checks whether anything has changed, a job then runs the
command, and a CPU carries on from what the job wrote.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from scanshard.components import plumbing
from scanshard.components import steps as public
from scanshard.components.building import as_component
from scanshard.components.parameters import as_arguments
from scanshard.pipelines.accelerators import find_accelerator
from scanshard.pipelines.jobs import STEP_RETRIES, dataflow_options, environment, image_of, timeout_seconds
from scanshard.pipelines.launching import job_pipeline, place_on_cluster
from scanshard.pipelines.work import (
    MODEL,
    Work,
    pipeline_name,
    predicts_raw_files,
    trained_folds,
    trial_folder,
    work_of,
)
from scanshard.support.config.cloud import CloudOptions, Target
from scanshard.support.config.file import Config
from scanshard.support.config.options import ANSWER_OPTIONS, ConvertOptions
from scanshard.support.config.validation import given
from scanshard.support.messages import TIMEOUT_VARIABLE

_USUAL_CHIPS = 64
_HEAVY_STEPS = (
    public.convert,
    public.verify,
    public.train,
    public.predict,
    public.package,
    public.register,
    plumbing.try_training,
)
_OF_THE_REGISTRY = ("project", "region", "labels", "encryption_key", "api_endpoint")


@dataclass(frozen=True)
class Site:
    """Where a pipeline runs. Without `cloud`, that is this machine."""

    image: str
    cloud: CloudOptions | None = None
    target: Target = "vertex"
    variables: Mapping[str, str] = field(default_factory=dict)  # of every step


class Steps:
    """Make it before the pipeline is defined: kfp defines one at a time, and each job is a small one."""

    def __init__(self, config: Config, site: Site) -> None:
        self.config, self.site, self._work = config, site, work_of(config, site.cloud)
        self._jobs = {work.name: job_pipeline(work, config, site.target) for work in self._work if work.cloud}

    def input(self, source: Any, output: Any, labels: Any) -> tuple[Any, Any]:
        """What a model that exists is to read, and the table of its labels."""
        if predicts_raw_files(self.config):
            return self._checked(source, output, labels)
        return self.dataset(source, output, labels), ""

    def dataset(self, source: Any, output: Any, labels: Any) -> Any:
        """Converts the source, unless it is a dataset, and verifies that."""
        config, cloud = self.config, self.site.cloud
        (dataset, labels), beam = self._checked(source, output, labels), dict[str, Any]()
        if cloud and cloud.dataflow_image:
            arguments = [*dataflow_options(cloud, pipeline_name(config)), *config.convert.beam_options]
            beam = {"beam_options": arguments, "beam_above_gb": cloud.dataflow_above_gb}
        if config.kind:
            options = as_arguments(given(config.convert))
            ours = {each.name for each in set(fields(config.convert)).intersection(fields(ConvertOptions))} | {"labels"}
            own = {name: options.pop(name) for name in sorted(options.keys() - ours)}
            options |= {"labels": labels, "case_table": f"{output}/cases.csv"}
            options |= beam | ({"kind_options": own} if own else {})
            task = self.task(
                public.convert, output, kind=config.kind, source=dataset, destination=f"{output}/dataset", **options
            )
            dataset = task.outputs["dataset"]
        folds = {"folds": trained_folds(config)} if config.trains and config.train.fold is None else {}
        files = {"notes": f"{output}/.pipeline/verified.json", "html": f"{output}/dataset.html"}
        return self.task(public.verify, output, dataset=dataset, **files, **folds, **beam).outputs["dataset"]

    def embed(self, model: Any, dataset: Any, output: Any) -> Any:
        """Gives None if there is no model, or if the config has no `embed`."""
        if model is None or not (works := self._named("embed")):
            return None
        return _path(self._run(works[0], public.embed, output, model=model, dataset=dataset))

    def train(self, dataset: Any, output: Any, **parameters: Any) -> list[Any]:
        """Trains every fold and trial, with as many jobs side by side as the cap on chips allows."""
        tasks, jobs = [], list[Any]()
        for work in self._named("train"):
            lanes = _lanes(work.cloud) if work.cloud else 0
            after = jobs[-lanes] if 0 < lanes <= len(jobs) else None
            function = plumbing.try_training if work.trial else public.train
            varying = {name: parameters[name] for name in work.varying}
            tasks.append(self._run(work, function, output, after, dataset=dataset, **varying))
            jobs += tasks[-1:] if work.cloud else []
        return list(map(_path, tasks))

    def gather(self, models: Sequence[Any], output: Any) -> Any:
        return _path(self.task(plumbing.gather, output, folder=f"{output}/{MODEL}", models=_lines(models)))

    def choose(self, models: Sequence[Any], output: Any) -> Any:
        trials = [{"folder": trial_folder(trial), "values": _spelled(trial.values)} for trial in self.config.trials]
        known = {"trials": trials, "folds": trained_folds(self.config), "models": _lines(models)}
        return _path(self.task(plumbing.choose, output, **known, output=output))

    def predict(self, model: Any, dataset: Any, output: Any, **parameters: Any) -> Any:
        (work,) = self._named("predict")
        varying = {name: parameters[name] for name in work.varying}
        return _path(self._run(work, public.predict, output, model=model, dataset=dataset, **varying))

    def evaluate(self, predictions: Any, output: Any) -> Any:
        return self.task(public.evaluate, output, predictions=predictions).outputs["score"]

    def register(self, model: Any, predictions: Any, dataset: Any, output: Any) -> None:
        """Packages the model and offers it to the Registry, if the config has `register`."""
        if not ((asked := self.config.register) and (cloud := self.config.cloud)):
            return
        options = self._named("predict")[0].options
        own = {"model": model, "predictions": predictions, "import_module": options.get("import_module", "")}
        package = _path(self.task(public.package, output, destination=f"{output}/package", **own))
        self.task(
            public.register,
            output,
            package=package,
            predictions=predictions,
            dataset=dataset,
            destination=f"{output}/registry",
            image=cloud.serving_image,
            predict_options={name: value for name, value in options.items() if name in ANSWER_OPTIONS},
            **given(asked),
            **{name: value for name in _OF_THE_REGISTRY if (value := getattr(cloud, name))},
        )

    def _named(self, command: str) -> list[Work]:
        return [work for work in self._work if work.command == command]

    def _checked(self, source: Any, output: Any, labels: Any) -> tuple[Any, Any]:
        usual = {"usual_source": self.config.source, "usual_labels": self.config.convert.labels or ""}
        if not self.site.cloud:  # `run` changes no parameter
            return source, usual["usual_labels"]
        task = self.task(plumbing.check_parameters, output, source=source, output=output, labels=labels, **usual)
        return task.outputs["source"], task.outputs["labels"]

    def _run(self, work: Work, function: Callable[..., Any], output: Any, after: Any = None, /, **inputs: Any) -> Any:
        """Returns the task that gives the work's folder."""
        inputs["destination"], options = f"{output}/{work.folder}", as_arguments(work.options)
        if work.command == "predict" and predicts_raw_files(self.config):
            options["case_table"] = f"{output}/cases.csv"
        if not work.cloud:
            return self.task(function, output, work.name, **inputs, **options)
        known = {"command": work.command, "options": work.job_options, "image": image_of(work.cloud, work.options)}
        file = f"{output}/.pipeline/jobs/{work.folder}.json"  # a trial keeps its folder when its number changes
        check = self.task(plumbing.check_job, output, f"check-{work.name}", job=file, **known, **inputs)
        if after:
            check.after(after)
        errors = f"{output}/{plumbing.ERRORS}/{work.name}-job"
        job = self._jobs[work.name](needed=check.outputs["needed"], error_file=errors, **inputs)
        job.set_caching_options(False)
        if work.command == "predict":
            return self.task(function, output, work.name, **inputs, **options | {"stage": "results"}).after(job)
        record = plumbing.record_model if function is public.train else plumbing.record_job
        return self.task(record, output, work.name, job=check.outputs["job"]).after(job)

    def task(self, function: Callable[..., Any], output: Any, name: str | None = None, /, **arguments: Any) -> Any:
        component, cloud = as_component(function, self.site.image, name), self.site.cloud
        errors = {"error_file": f"{output}/{plumbing.ERRORS}/{component.name}"} if cloud else {}
        task, variables = component(**arguments, **errors), dict(self.site.variables)
        if cloud:
            cpus, gigabytes = cloud.step_cpus, cloud.step_memory_gb
            if function not in _HEAVY_STEPS and arguments.get("command") != "predict":
                cpus, gigabytes = min(cpus, 2), min(gigabytes, 8)
            task.set_cpu_limit(str(cpus)).set_memory_limit(f"{gigabytes}G")
            if not arguments.get("overwrite"):  # a second try would start afresh
                task.set_retry(STEP_RETRIES, backoff_duration="30s")
            variables |= {TIMEOUT_VARIABLE: str(timeout_seconds(cloud))} | environment(cloud, self.config.output)
            if self.site.target == "kubeflow":
                place_on_cluster(task, cloud)
        for variable, value in variables.items():
            task.set_env_variable(variable, value)
        return task


def _lanes(cloud: CloudOptions) -> int:
    return max((cloud.max_chips or _USUAL_CHIPS) // find_accelerator(cloud.accelerator).chips, 1)


def _path(task: Any) -> Any:
    """The task's one output that is no artifact."""
    (found,) = (channel for channel in task.outputs.values() if channel.channel_type == "String")
    return found


def _lines(paths: Sequence[Any]) -> str:
    """Not every backend fills in the placeholders of a list, but each does those of a text."""
    return "\n".join(map(str, paths))


def _spelled(values: Mapping[str, Any]) -> list[list[str]]:
    """Kubeflow keeps neither the order of a dict nor a null in it."""
    return [[name, "" if value is None else str(value)] for name, value in values.items()]
