"""Finds what the cloud would refuse, before anything is created or paid for."""

import os
import re
from collections.abc import Iterable, Iterator

from scanshard.pipelines.accelerators import find_accelerator, one_host_of
from scanshard.pipelines.checks import check_config
from scanshard.pipelines.image_checks import dataflow_image_problem, image_problems, trained_model_problems
from scanshard.pipelines.jobs import backend_of, beam_values
from scanshard.pipelines.work import Work, work_of
from scanshard.prediction.ensemble import open_ensemble
from scanshard.prediction.package import is_package
from scanshard.support import storage
from scanshard.support.config.cloud import CloudOptions, Target
from scanshard.support.config.file import Config
from scanshard.support.config.validation import given
from scanshard.support.errors import ScanshardError, some_of
from scanshard.support.host import on_leaving
from scanshard.support.messages import ERROR_FILE_VARIABLE, TIMEOUT_VARIABLE, log
from scanshard.training.card import is_intact
from scanshard.training.devices import POD_VARIABLE

SERVICES = {"vertex": "Vertex AI", "kubeflow": "Kubeflow"}
_PATTERNS = {
    "project": (
        r"([a-z][\w.-]*:)?[a-z][a-z0-9-]{4,28}[a-z0-9]",
        "the project's id, such as my-project, not its name or number",
    ),
    "region": (r"[a-z]+-[a-z]+\d+", "a region such as us-central1, not a zone"),
    "service_account": (r"[\w.-]+@[\w.-]+\.gserviceaccount\.com", "a service account's address"),
}
_OPTIONAL_PATTERNS = {
    "tensorboard": (r"projects/[^/]+/locations/[^/]+/tensorboards/\d+", "projects/N/locations/REGION/tensorboards/N"),
    "experiment": (r"[a-z0-9][a-z0-9-]{0,127}", "a name of lower-case letters, digits and -"),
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
    "machine_type": "worker_machine",
    "worker_machine_type": "worker_machine",
}
_LEAST_DISK_GB = 100
_RECIPIENT = r"https://\S+|http://(127\.0\.0\.1|localhost)[:/]\S+|[^@\s/]+@[^@\s/]+\.\w+"


def check_cloud_config(config: Config, target: Target = "vertex") -> CloudOptions:
    """Returns the cloud options, or raises one error that lists every problem. It needs no network."""
    check_config(config, offline=True)
    if (cloud := config.cloud) is None:
        raise ScanshardError(f"{config.path} has no `cloud:` section. Add one; docs/cloud.md has an example.")
    try:
        works = work_of(config, cloud)
        problems = [
            *_naming_problems(cloud, target),
            *(each for work in works for each in _machine_problems(work, target)),
            *image_problems(config, works),
            *_path_problems(config, target),
            *_conflicts(config, cloud),
            *(_kubeflow_problems(cloud) if target == "kubeflow" else ()),
        ]
    except ScanshardError as error:
        problems = [str(error)]
    _refuse(config, target, problems)
    return cloud


def _refuse(config: Config, target: Target, problems: Iterable[str]) -> None:
    if lines := "".join(f"\n  {each}" for each in dict.fromkeys(problems)):
        raise ScanshardError(f"{config.path} cannot run on {SERVICES[target]}:{lines}")


def _naming_problems(cloud: CloudOptions, target: Target) -> Iterator[str]:
    for name, (pattern, wanted) in _OPTIONAL_PATTERNS.items():
        if target == "kubeflow" and name == "experiment":
            continue
        if (value := getattr(cloud, name)) and not re.fullmatch(pattern, value):
            yield f"cloud.{name} is {value}. Give {wanted}."
    if cloud.encryption_key and f"/locations/{cloud.region}/" not in cloud.encryption_key:
        yield f"cloud.encryption_key is not in {cloud.region}. Give a key of the region that the jobs run in."
    if cloud.tensorboard and f"/locations/{cloud.region}/" not in cloud.tensorboard:
        yield f"cloud.tensorboard is not in {cloud.region}. Give one of the region that the jobs run in."
    if not all(re.fullmatch(_RECIPIENT, each) for each in cloud.notify):
        yield "cloud.notify holds something that is neither an email address nor an https address. Correct it."
    if sum("://" not in each for each in cloud.notify) > 3:
        yield "Vertex AI writes to at most three email addresses. Give cloud.notify a mailing list."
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
        if (target == "vertex" or cloud.dataflow_image) and not re.fullmatch(pattern, getattr(cloud, name) or ""):
            yield f"cloud.{name} is {getattr(cloud, name) or 'missing'}. Give {wanted}."
    for key, value in cloud.labels.items():
        if not (re.fullmatch(r"[a-z][a-z0-9_-]{0,62}", key) and re.fullmatch(r"[a-z0-9_-]{0,63}", value)):
            yield f"The label {key}: {value} is not allowed. Use at most 63 lower-case letters, digits, - and _."


def _machine_problems(work: Work, target: Target) -> Iterator[str]:
    if not (cloud := work.cloud):
        return
    accelerator, backend = find_accelerator(cloud.accelerator), backend_of(cloud, work.options.get("backend"))
    if target == "kubeflow":
        if accelerator.is_pod:
            yield f"{cloud.accelerator} has several hosts, and a task is one pod. Use {one_host_of(cloud.accelerator)}."
        elif accelerator.device != "cpu" and not accelerator.node_labels:
            yield f"GKE does not offer {cloud.accelerator}. Use a v5e, a v6e or a 7x."
    elif accelerator.regions and cloud.region not in accelerator.regions:
        regions = ", ".join(accelerator.regions)
        yield f"{cloud.accelerator} is not offered in {cloud.region}. Use one of: {regions}."
    elif cloud.region in accelerator.lacking_regions:
        yield f"{cloud.accelerator} is not offered for training in {cloud.region}. Choose another region or GPU."
    if backend == "tensorflow" and not accelerator.runs_tensorflow:
        yield f"TensorFlow does not run on {cloud.accelerator}. Set `backend: jax`."
    elif work.options.get("loop") == "custom" and backend == "jax":
        yield f"`loop: custom` is TensorFlow's, and this job runs JAX on {cloud.accelerator}. Remove it."
    if cloud.max_chips and accelerator.chips > cloud.max_chips:
        yield f"{cloud.accelerator} has {accelerator.chips} chips, and cloud.max_chips is {cloud.max_chips}. Raise it."
    if cloud.spot and accelerator.is_pod:
        yield f"Spot is not offered for {cloud.accelerator}, which has several hosts. Remove `spot`."
    if cloud.spot and cloud.flex_start:
        yield "`spot` and `flex_start` are two ways to get a machine. Keep one."
    if cloud.flex_start and cloud.accelerator.lower().startswith(("cpu", "t4", "v2", "v3")):
        yield f"Flex-start is not offered for {cloud.accelerator}. Remove `flex_start`."
    if target == "vertex" and cloud.disk_gb < _LEAST_DISK_GB:
        yield f"cloud.disk_gb is {cloud.disk_gb}, and Vertex AI takes no less than {_LEAST_DISK_GB}. Raise it."


def _kubeflow_problems(cloud: CloudOptions) -> Iterator[str]:
    if cloud.tensorboard:
        yield "cloud.tensorboard is Vertex AI's. Remove it, and point your own TensorBoard at the model's logs/."
    if any("://" not in each for each in cloud.notify):
        yield "Only Vertex AI sends email. Give cloud.notify the https address of a chat's webhook."
    for key in ("encryption_key", "network"):
        if getattr(cloud, key) and not cloud.dataflow_image:
            yield f"cloud.{key} would reach no pod. Set it on the cluster, and remove it here."
    for claim, path in cloud.volumes.items():
        if not path.startswith("/"):
            yield f"cloud.volumes mounts {claim} at {path}. Give a path that begins with /."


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
    if config.convert.runner and cloud.dataflow_image:
        yield "`runner` would take Dataflow's place. Remove it, or cloud.dataflow_image."
    if cloud.flex_start and find_accelerator(cloud.accelerator).device == "tpu" and not cloud.host:
        log.warning("Vertex AI documents Flex-start for GPUs. Check that it offers it for %s.", cloud.accelerator)
    unused = [
        key
        for key in ("subnetwork", "private_ips", "max_workers", "worker_machine")
        if key in keys and not cloud.dataflow_image
    ]
    if unused:
        log.warning("Without cloud.dataflow_image nothing runs on Dataflow, so nothing uses %s.", some_of(unused))
    if overridden := [name for name in ("accelerator", "replicas", "tpu") if name in given(config.train)]:
        log.warning("In the cloud a job uses all of %s, whatever %s says.", cloud.accelerator, some_of(overridden))


def _path_problems(config: Config, target: Target) -> Iterator[str]:
    for name, path in config.paths.items():
        if not (storage.is_remote(path) or _is_on_a_volume(config, target, path)):
            other = ", or one in cloud.volumes" if target == "kubeflow" else ""
            yield f"{name} is {path}, which the cloud cannot reach. Use a gs:// path{other}."


def _is_on_a_volume(config: Config, target: Target, path: str) -> bool:
    mounts = config.cloud.volumes.values() if config.cloud and target == "kubeflow" else ()
    return any(f"{path}/".startswith(f"{mount.rstrip('/')}/") for mount in mounts)


def check_storage(config: Config, target: Target = "vertex") -> None:
    """Checks that the bucket, the source and every other file that the config names exist. It writes nothing."""
    if config.cloud and config.cloud.billing_project and storage.BILLING_VARIABLE not in os.environ:
        os.environ[storage.BILLING_VARIABLE] = config.cloud.billing_project
        on_leaving(os.environ.pop, storage.BILLING_VARIABLE)
    trained = []
    for name, path in config.paths.items():
        if _is_on_a_volume(config, target, path):  # only the cluster sees it
            continue
        if name == "model":
            trained = [member.folder for member in open_ensemble(path) if is_intact(member.folder)]
            works = work_of(config, config.cloud) if config.cloud and is_package(path) else []
            if any(work.cloud and work.cloud.accelerator != "cpu" for work in works):
                raise ScanshardError(
                    f"{config.path}: {path} is a package, which runs on a CPU. Set cloud.accelerator to cpu."
                )
        elif not storage.holds_anything(path) and name != "output":
            raise ScanshardError(f"{config.path}: {name} {path} does not exist. Check the path, or copy it there.")
    check_config(config, offline=_is_on_a_volume(config, target, config.source))  # the bucket's tables may have folds
    if not (cloud := config.cloud) or not (cloud.project or cloud.host):
        return
    _refuse(config, target, trained_model_problems(config, work_of(config, cloud), trained))
    problem = dataflow_image_problem(config, cloud)
    if problem and storage.total_bytes(config.source) > cloud.dataflow_above_gb * 1e9:
        raise ScanshardError(f"{config.path}: {config.source} is large enough for Dataflow, but {problem}")
