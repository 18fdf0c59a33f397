"""Uploads a package to Vertex AI's Model Registry, if it is good enough and no worse than the version in use."""

import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from scanshard.commands.predict import predict_as_rivals
from scanshard.commands.score import read_metrics
from scanshard.prediction.ensemble import open_ensemble
from scanshard.prediction.package import files_of, is_package, read_package
from scanshard.results.about import about
from scanshard.results.files import PREDICTIONS
from scanshard.results.scores import is_error, metric_in, named_scores
from scanshard.sources import is_custom_kind
from scanshard.support import storage
from scanshard.support.config.cloud import CloudOptions, RegisterOptions
from scanshard.support.config.options import ANSWER_OPTIONS, PredictOptions
from scanshard.support.config.validation import as_flags, given, parse_options
from scanshard.support.errors import ScanshardError
from scanshard.support.host import process_settings
from scanshard.support.messages import log
from scanshard.support.vertex_api import VertexApi

DECISION = "decision.json"

_OF_A_VERSION = ("flips", "threshold", "min_size")  # the others say what is scored, and hold for both
_UPLOAD_SECONDS = 3600
_ROUNDING = 1e-6  # by which one score may be worse than an equal one


class Decision(NamedTuple):
    """What became of a package."""

    version: str  # its resource name, if it is in the Registry
    reason: str


def require_registrable(options: RegisterOptions, cloud: CloudOptions, destination: str) -> None:
    if not re.fullmatch(r"[a-z_][a-z0-9_-]{0,62}", options.name):
        raise ScanshardError(
            f"The Registry takes no name '{options.name}'. Use at most 63 lower-case letters, digits, - and _, "
            "with a letter first."
        )
    for key in ("project", "region", "serving_image"):
        if not getattr(cloud, key):
            raise ScanshardError(f"`register` needs cloud.{key}. Add it; docs/handing-on.md has an example.")
    for key, path in {"folder": options.folder or destination, "root": options.root}.items():
        if path and not storage.is_remote(path):
            raise ScanshardError(f"Vertex AI cannot reach {path}. Give `{key}` under register a gs:// path.")


@process_settings()
def register_package(
    package: str,
    predictions: str,
    dataset: str,
    destination: str,
    options: RegisterOptions,
    cloud: CloudOptions,
    asked: PredictOptions,
) -> Decision:
    """A package that falls short is no fault. `asked` are the options with which the `predictions` were made."""
    package, predictions, destination = map(storage.absolute, (package, predictions, destination))
    require_registrable(options, cloud, destination)
    name, scores = read_package(package).name, named_scores(read_metrics(predictions))
    if about(storage.join(predictions, PREDICTIONS)).model != name:
        raise ScanshardError(f"{predictions} is not of the model in {package}. Predict with that model, and try again.")
    metrics = [
        metric_in(scores, own, predictions) for own in options.min or [metric_in(scores, "", predictions) or "auc"]
    ]
    registry, flags = _Registry(options, cloud), _flags_of(package, options, asked)
    summary = f"{name}, with " + " and ".join(f"{metric} {scores[metric]:.4g}" for metric in metrics)
    is_enough, compared = _compared(scores, options.min, "`min`")
    current = registry.current() if is_enough else None
    if current and (_package_of(current), *_container_of(current)) == (name, cloud.serving_image, flags):
        decision = Decision(_version_of(current), f"{name} is the current version already.")
    else:
        if current:
            both = _scores_of_both(current, package, dataset, destination, metrics, asked)
            is_enough, compared = _compared(*both, "the current version's")
            compared += f", on the {both[0]['records']:,} cases that neither has seen"
        if is_enough:
            version = registry.upload(
                package, storage.join(options.folder or destination, name), summary, flags, current
            )
            decision = Decision(version, f"{summary}, is now {version}" + (f": {compared}." if compared else "."))
        else:
            decision = Decision("", f"{name} is not uploaded: {compared}.")
    storage.write_text(storage.join(destination, DECISION), json.dumps(decision._asdict(), indent=1) + "\n")
    log.info("%s", decision.reason)
    return decision


def _compared(scores: Mapping[str, float], bars: Mapping[str, float], whose: str) -> tuple[bool, str]:
    """Whether no score is worse than its bar, and the same in words."""
    are_worse = {
        name: (abs(scores[name]) - abs(bar) if is_error(name) else bar - scores[name]) > _ROUNDING
        for name, bar in bars.items()
    }
    each = (
        f"its {name} of {scores[name]:.4g} is {'' if are_worse[name] else 'no '}worse than {whose} {bar:.4g}"
        for name, bar in bars.items()
    )
    return not any(are_worse.values()), " and ".join(each)


def _flags_of(package: str, options: RegisterOptions, asked: PredictOptions) -> list[str]:
    """Those with which a server gives the answers that were scored."""
    flags = {name: value for name, value in given(asked).items() if name in ANSWER_OPTIONS and name != "task"}
    kind = open_ensemble(package)[0].card.kind
    return ["--host=0.0.0.0", *as_flags(flags | {"root": options.root, "kind": kind if is_custom_kind(kind) else None})]


def _container_of(model: Any) -> tuple[str, list[str]]:
    return model.container_spec.image_uri, list(model.container_spec.args)


def _version_of(model: Any) -> str:
    return f"{model.name.partition('@')[0]}@{model.version_id}"


def _package_of(model: Any) -> str:
    if not (storage.is_remote(model.artifact_uri) and is_package(folder := storage.absolute(model.artifact_uri))):
        raise ScanshardError(
            f"{_version_of(model)} has no package in '{model.artifact_uri}', so nothing can be compared with it. "
            "Restore that folder, or register under another name."
        )
    return read_package(folder).name


def _scores_of_both(
    current: Any, package: str, dataset: str, destination: str, metrics: list[str], asked: PredictOptions
) -> tuple[dict[str, float], dict[str, float]]:
    """All of the package's scores, and the current version's `metrics`. That decides as its server does."""
    rival, remedy = storage.absolute(current.artifact_uri), "Register under another name"
    ours, theirs = (open_ensemble(own)[0].schema.target for own in (package, rival))
    if sorted(ours.names) != sorted(theirs.names) or ours.option != theirs.option:
        raise ScanshardError(f"{package} gives {ours.describe()}, and {rival} {theirs.describe()}. {remedy}.")
    outs = [storage.join(destination, "comparison", own) for own in ("new", "current")]
    flags = (flag.removeprefix("--").partition("=") for flag in _container_of(current)[1])
    served = {name.replace("-", "_"): value or True for name, _, value in flags}
    own = parse_options(PredictOptions, {name: served.get(name) for name in _OF_A_VERSION})
    new, old = predict_as_rivals(
        package, rival, dataset, outs, asked, {name: getattr(own, name) for name in _OF_A_VERSION}
    )
    old = {name: own for name, own in old.items() if name in new}  # it may pool where the new one does not
    scores, bars = named_scores(new), named_scores(old)
    plain = [re.sub("^(folds|validation)_", "", metric) for metric in metrics]  # here nothing is scored apart
    if lacking := [metric for metric in plain if metric not in scores or metric not in bars]:
        raise ScanshardError(
            f"{dataset} has too few held-out cases that {_version_of(current)} has not seen to compare their "
            f"{lacking[0]}. Hold out new patients, or register under another name."
        )
    return scores, {metric: bars[metric] for metric in plain}


class _Registry:
    def __init__(self, options: RegisterOptions, cloud: CloudOptions) -> None:
        self._options, self._cloud, self._api = options, cloud, VertexApi(cloud)

    def current(self) -> Any:
        """The model's default version, or None."""
        from google.api_core.exceptions import NotFound

        with self._api.explained():
            try:
                name = f"{self._api.parent}/models/{self._options.name}"
                return self._api.client("Model").get_model(name=name, timeout=60)
            except NotFound:
                return None

    def upload(self, package: str, folder: str, summary: str, flags: list[str], current: Any) -> str:
        """The version gets a copy in `folder`, since the next run may replace the package."""
        for name in reversed(files_of(package, read_package(package))):
            storage.write_bytes(storage.join(folder, name), storage.read_bytes(storage.join(package, name)))
        cloud, options = self._cloud, self._options
        model = {
            "display_name": options.name,
            "version_description": summary,
            "version_aliases": ["default"],
            "artifact_uri": folder,
            "labels": cloud.labels,
            "container_spec": {
                "image_uri": cloud.serving_image,
                "command": ["scanshard", "serve"],
                "args": flags,
                "ports": [{"container_port": 8080}],
                "health_route": "/health",
                "predict_route": "/predict",
            },
        } | ({"encryption_spec": {"kms_key_name": cloud.encryption_key}} if cloud.encryption_key else {})
        place = {"parent_model": current.name.partition("@")[0]} if current else {"model_id": options.name}
        with self._api.explained():
            request = self._api.types.UploadModelRequest(parent=self._api.parent, model=model, **place)
            done = self._api.client("Model").upload_model(request, timeout=120).result(_UPLOAD_SECONDS)
        return f"{done.model}@{done.model_version_id}"
