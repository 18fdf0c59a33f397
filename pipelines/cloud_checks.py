"""Finds what Vertex AI would refuse, before anything is created or paid for."""

import os
import re
from collections.abc import Iterator

from scanshard.models import is_custom
from scanshard.models.transformers.files import is_for_keras_hub
from scanshard.pipelines.accelerators import find_accelerator
from scanshard.pipelines.checks import check_config
from scanshard.pipelines.jobs import JAX_IMAGE, backend_of, beam_values, image_option, stock_name
from scanshard.prediction.ensemble import open_ensemble
from scanshard.sources import is_custom_kind
from scanshard.support import storage
from scanshard.support.config.cloud import CloudOptions
from scanshard.support.config.file import Config
from scanshard.support.config.validation import given
from scanshard.support.errors import ScanshardError, some_of
from scanshard.support.host import on_leaving
from scanshard.support.messages import ERROR_FILE_VARIABLE, TIMEOUT_VARIABLE, log
from scanshard.training.devices import POD_VARIABLE

_PATTERNS = {
    "project": (
        r"([a-z][\w.-]*:)?[a-z][a-z0-9-]{4,28}[a-z0-9]",
        "the project's id, such as my-project, not its name or number",
    ),
    "region": (r"[a-z]+-[a-z]+\d+", "a region such as us-central1, not a zone"),
    "service_account": (r"[\w.-]+@[\w.-]+\.gserviceaccount\.com", "a service account's address"),
}
_OPTIONAL_PATTERNS = {
    "network": (
        r"(projects/\d+/global/networks/)?[a-z][a-z0-9-]*",
        "its name, or projects/NUMBER/global/networks/NAME",
    ),
    "subnetwork": (
        r"((\S+/)?regions/[^/]+/subnetworks/)?[a-z][a-z0-9-]*",
        "its name, or projects/ID/regions/REGION/subnetworks/NAME",
    ),
    "encryption_key": (
        r"projects/[^/]+/locations/[^/]+/keyRings/[^/]+/cryptoKeys/[^/]+",
        "projects/ID/locations/REGION/keyRings/RING/cryptoKeys/KEY",
    ),
}
_BEAM_KEYS = {
    "max_num_workers": "max_workers",
    "network": "network",
    "subnetwork": "subnetwork",
    "use_public_ips": "private_ips",
    "dataflow_kms_key": "encryption_key",
}
_LEAST_DISK_GB = 100
_IMAGE = r"[\w.:/-]+@sha256:[0-9a-f]{64}"


def check_cloud_config(config: Config) -> CloudOptions:
    """Returns the cloud options, or raises one error that lists every problem. It needs no network."""
    check_config(config, offline=True)
    if config.cloud is None:
        raise ScanshardError(f"{config.path} has no `cloud:` section. Add one; docs/cloud.md has an example.")
    try:
        problems = [
            *_naming_problems(config, config.cloud),
            *_machine_problems(config, config.cloud),
            *_image_problems(config, config.cloud),
            *_path_problems(config),
            *_conflicts(config, config.cloud),
        ]
    except ScanshardError as error:
        problems = [str(error)]
    if problems:
        raise ScanshardError(f"{config.path} cannot run on Vertex AI:" + "".join(f"\n  {each}" for each in problems))
    return config.cloud


def backends_of(config: Config, cloud: CloudOptions) -> list[str]:
    """Returns the backends that the pipeline's jobs run under, with that of training first."""
    named = (
        options.backend or config.train.backend
        for options in (config.train, config.exams, config.embed, config.predict)
        if options
    )
    return list(dict.fromkeys(backend_of(cloud, name) for name in named))


def _naming_problems(config: Config, cloud: CloudOptions) -> Iterator[str]:
    for name, (pattern, wanted) in _OPTIONAL_PATTERNS.items():
        if (value := getattr(cloud, name)) and not re.fullmatch(pattern, value):
            yield f"cloud.{name} is {value}. Give {wanted}."
    if cloud.encryption_key and f"/locations/{cloud.region}/" not in cloud.encryption_key:
        yield f"cloud.encryption_key is not in {cloud.region}. Give a key of the region that the jobs run in."
    if "/" in (cloud.subnetwork or "") and f"regions/{cloud.region}/" not in str(cloud.subnetwork):
        yield f"cloud.subnetwork is not in {cloud.region}. Give one of the region that the jobs run in."
    for name, value in cloud.env.items():
        if name in (TIMEOUT_VARIABLE, POD_VARIABLE, ERROR_FILE_VARIABLE):
            yield f"cloud.env has {name}, which the pipeline sets itself. Remove it."
        if not value:
            yield f"cloud.env gives {name} no value, which Vertex AI refuses. Give one, or remove it."
        if not re.fullmatch(r"[A-Za-z_]\w*", name):
            yield f"cloud.env has the name '{name}'. Use letters, digits and _."
    for name, (pattern, wanted) in _PATTERNS.items():
        if not re.fullmatch(pattern, getattr(cloud, name) or ""):
            yield f"cloud.{name} is {getattr(cloud, name) or 'missing'}. Give {wanted}."
    job_images = [image_option(cloud, backend) for backend in backends_of(config, cloud)]
    if cloud.dataflow_image:
        job_images.append("dataflow_image")
    for name in dict.fromkeys(("image", *job_images)):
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
    if cloud.region in accelerator.lacking_regions:
        yield f"{cloud.accelerator} is not offered for training in {cloud.region}. Choose another region or GPU."
    backends = backends_of(config, cloud)
    if "tensorflow" in backends and not accelerator.runs_tensorflow:
        yield f"TensorFlow does not run on {cloud.accelerator}. Set `backend: jax`."
    elif config.train.loop == "custom" and backends[0] == "jax":
        yield f"`loop: custom` is TensorFlow's, and this job runs JAX on {cloud.accelerator}. Remove it."
    if accelerator.device == "tpu" and backends[1:] and not cloud.tpu_tensorflow_image:
        yield "One TPU image holds one backend. Give every step the same `backend`, or add cloud.tpu_tensorflow_image."
    if cloud.spot and accelerator.is_pod:
        yield f"Spot is not offered for {cloud.accelerator}, which has several hosts. Remove `spot`."
    if cloud.spot and cloud.flex_start:
        yield "`spot` and `flex_start` are two ways to get a machine. Keep one."
    if cloud.flex_start and cloud.accelerator.lower().startswith(("cpu", "t4", "v2", "v3")):
        yield f"Flex-start is not offered for {cloud.accelerator}. Remove `flex_start`."
    elif cloud.flex_start and accelerator.device == "tpu":
        log.warning("Vertex AI documents Flex-start for GPUs. Check that it offers it for %s.", cloud.accelerator)
    if accelerator.device != "tpu" and cloud.disk_gb < _LEAST_DISK_GB:
        yield f"cloud.disk_gb is {cloud.disk_gb}, and Vertex AI takes no less than {_LEAST_DISK_GB}. Raise it."


def _image_problems(config: Config, cloud: CloudOptions) -> Iterator[str]:
    """Only the name of a stock image tells what it holds. Any other is taken on trust, with a warning."""
    model, backbone = config.train.model or "", config.backbone or ""
    if stock_name(cloud.image) not in (None, "scanshard", "scanshard-dataflow"):
        yield f"cloud.image is the {stock_name(cloud.image)} image, which cannot run the steps. Give the default one."
    if is_custom_kind(config.kind) and stock_name(cloud.image):
        yield f"cloud.image lacks the module of {config.kind}. Extend that image, under another name."
    if (task := config.train.task or config.predict.task) and stock_name(cloud.image):
        yield f"cloud.image lacks the module of {task}. Extend that image, under another name."
    if problem := _dataflow_image_problem(config, cloud):  # a smaller source never uses it, and runs well
        log.warning("A source over %g GB will fail: %s", cloud.dataflow_above_gb, problem)
    for backend in backends_of(config, cloud):
        option = image_option(cloud, backend)
        stock, needs = stock_name(getattr(cloud, option)), []
        if stock and (stock == JAX_IMAGE) != (backend == "jax"):
            yield f"cloud.{option} is the {stock} image, which cannot run {backend}. Change the image or `backend`."
        if backend == "jax" and not option.startswith("tpu") and not stock:
            needs.append("JAX")
        if any(map(is_for_keras_hub, [model, backbone])):
            needs.append("keras-hub")
        needs += [name.partition(":")[0] for name in (model, task or "") if is_custom(name)]
        if needs and stock:
            user = model or backbone or task
            yield f"{user} needs {needs[0]}, which the {stock} image lacks. Extend it, under another name."
        elif needs:
            log.warning("The job fails at once unless cloud.%s holds %s.", option, " and ".join(needs))


def _dataflow_image_problem(config: Config, cloud: CloudOptions) -> str | None:
    stock = stock_name(cloud.dataflow_image)
    if stock not in (None, "scanshard-dataflow"):
        return "cloud.dataflow_image lacks Beam's boot program. Give the image of the `dataflow` target."
    if stock and is_custom_kind(config.kind):
        return f"cloud.dataflow_image lacks the module of {config.kind}. Extend that image, under another name."
    return None


def _conflicts(config: Config, cloud: CloudOptions) -> Iterator[str]:
    """Options that would undo a limit, or that the cloud would not use."""
    own, keys = beam_values(config.convert.beam_options), given(cloud)
    for option, key in _BEAM_KEYS.items():
        if option in own and key in keys:
            yield f"beam_options has --{option}, which would override cloud.{key}. Keep one of the two."
    if not own.get("max_num_workers", "0").isdecimal():
        yield "beam_options gives --max_num_workers no number. Use cloud.max_workers instead."
    if "use_public_ips" in own and cloud.subnetwork and cloud.private_ips is None:
        yield "beam_options has --use_public_ips, and a subnetwork's workers are private. Set `private_ips: false`."
    if any("max_workflow_runtime" in each for each in config.convert.beam_options) and "timeout_hours" in keys:
        yield "beam_options has a time limit, which would override cloud.timeout_hours. Keep one of the two."
    if config.convert.beam_above_gb and cloud.dataflow_image:
        yield "`beam_above_gb` would be ignored. Use cloud.dataflow_above_gb."
    unused = [key for key in ("subnetwork", "private_ips", "max_workers") if key in keys and not cloud.dataflow_image]
    if unused:
        log.warning("Without cloud.dataflow_image nothing runs on Dataflow, so nothing uses %s.", some_of(unused))
    if overridden := [name for name in ("accelerator", "replicas", "tpu") if name in given(config.train)]:
        log.warning("In the cloud a job uses all of %s, whatever %s says.", cloud.accelerator, some_of(overridden))


def _path_problems(config: Config) -> Iterator[str]:
    for name, path in config.paths.items():
        if not storage.is_remote(path):
            yield f"{name} is {path}, which the cloud cannot reach. Use a gs:// path."


def check_storage(config: Config) -> None:
    """Checks that the bucket, the source and every other file that the config names exist. It writes nothing."""
    if config.cloud and config.cloud.billing_project and storage.BILLING_VARIABLE not in os.environ:
        os.environ[storage.BILLING_VARIABLE] = config.cloud.billing_project
        on_leaving(os.environ.pop, storage.BILLING_VARIABLE)
    for name, path in config.paths.items():
        if name == "model":
            open_ensemble(path)
        elif not storage.holds_anything(path) and name != "output":
            raise ScanshardError(f"{config.path}: {name} {path} does not exist. Check the path, or copy it there.")
    check_config(config)  # the bucket's tables may have folds
    problem = config.cloud and _dataflow_image_problem(config, config.cloud)
    if config.cloud and problem and storage.total_bytes(config.source) > config.cloud.dataflow_above_gb * 1e9:
        raise ScanshardError(f"{config.path}: {config.source} is large enough for Dataflow, but {problem}")
