"""Finds what Vertex AI would refuse, before anything is created or paid for."""

import re
from collections.abc import Iterator

from scanshard import storage
from scanshard.cloud.accelerators import find_accelerator
from scanshard.cloud.jobs import image_option
from scanshard.config.cloud import CloudOptions
from scanshard.config.file import Config
from scanshard.pipelines.checks import check_config
from scanshard.prediction.ensemble import open_ensemble
from scanshard.support.errors import ScanshardError

_PATTERNS = {
    "project": (
        r"([a-z][\w.-]*:)?[a-z][a-z0-9-]{4,28}[a-z0-9]",
        "the project's id, such as my-project, not its name or number",
    ),
    "region": (r"[a-z]+-[a-z]+\d+", "a region such as us-central1, not a zone"),
    "service_account": (r"[\w.-]+@[\w.-]+\.gserviceaccount\.com", "a service account's address"),
}
_IMAGE = r"[\w.:/-]+@sha256:[0-9a-f]{64}"


def check_cloud_config(config: Config) -> CloudOptions:
    """Needs no network. Reports every problem at once."""
    check_config(config)
    if config.cloud is None:
        raise ScanshardError(f"{config.path} has no `cloud:` section. Add one; docs/cloud.md has an example.")
    try:
        problems = [*_naming_problems(config.cloud), *_machine_problems(config, config.cloud), *_path_problems(config)]
    except ScanshardError as error:
        problems = [str(error)]
    if problems:
        raise ScanshardError(f"{config.path} cannot run on Vertex AI:" + "".join(f"\n  {each}" for each in problems))
    return config.cloud


def _naming_problems(cloud: CloudOptions) -> Iterator[str]:
    for name, (pattern, wanted) in _PATTERNS.items():
        if not re.fullmatch(pattern, getattr(cloud, name) or ""):
            yield f"cloud.{name} is {getattr(cloud, name) or 'missing'}. Give {wanted}."
    for name in dict.fromkeys(("image", image_option(cloud), *["dataflow_image"] * bool(cloud.dataflow_image))):
        if not re.fullmatch(_IMAGE, getattr(cloud, name) or ""):
            yield (
                f"cloud.{name} is {getattr(cloud, name) or 'missing'}. Give NAME@sha256:DIGEST, as `make image` "
                "prints it: a tag can change under a running pipeline."
            )
    for key, value in cloud.labels.items():
        if not (re.fullmatch(r"[a-z][a-z0-9_-]{0,62}", key) and re.fullmatch(r"[a-z0-9_-]{0,63}", value)):
            yield f"The label {key}: {value} is not allowed. Use at most 63 lower-case letters, digits, - and _."


def _machine_problems(config: Config, cloud: CloudOptions) -> Iterator[str]:
    accelerator = find_accelerator(cloud.accelerator)
    if accelerator.regions and cloud.region not in accelerator.regions:
        yield f"{cloud.accelerator} is not offered in {cloud.region}. Use one of: {', '.join(accelerator.regions)}."
    backends = {options.backend for options in (config.train, config.exams, config.predict) if options} - {None}
    if "tensorflow" in backends and not accelerator.runs_tensorflow:
        yield f"TensorFlow does not run on {cloud.accelerator}. Set `backend: jax`."
    elif config.train.loop == "custom" and ("jax" in backends or not accelerator.runs_tensorflow):
        yield f"`loop: custom` is TensorFlow's, and this job runs JAX on {cloud.accelerator}. Remove it."
    if accelerator.kind == "tpu" and len(backends) > 1:
        yield "One TPU image holds one backend. Give every step the same `backend`."
    if cloud.spot and accelerator.is_pod:
        yield f"Spot is not offered for {cloud.accelerator}, which has several hosts. Remove `spot`."


def _paths(config: Config) -> dict[str, str]:
    paths = {"output": config.output, "source": config.source, "model": config.model, "labels": config.convert.labels}
    paths |= {"weights": config.train.weights, "tokenizer": config.convert.tokenizer}
    return {name: path for name, path in paths.items() if path and path.startswith(("/", "gs://"))}


def _path_problems(config: Config) -> Iterator[str]:
    for name, path in _paths(config).items():
        if not storage.is_remote(path):
            yield f"{name} is {path}, which the cloud cannot reach. Use a gs:// path."


def check_storage(config: Config) -> None:
    """Reads only: the bucket, the source, and every other file that the config names."""
    for name, path in _paths(config).items():
        if name == "model":
            open_ensemble(path)
        elif not storage.holds_anything(path) and name != "output":
            raise ScanshardError(f"{config.path}: {name} {path} does not exist. Check the path, or copy it there.")
