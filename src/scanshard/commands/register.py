"""Uploads a package to Vertex AI's Model Registry, if it is good enough and no worse than the version in use."""

import json
import re
from collections.abc import Iterator, Mapping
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
from scanshard.support.config.validation import as_flags, given
from scanshard.support.errors import ScanshardError
from scanshard.support.host import process_settings
from scanshard.support.messages import log
from scanshard.support.vertex_api import VertexApi

DECISION = "decision.json"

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
    registry = _Registry(options, cloud)
    if short := list(_falling_short(scores, options.min, "which `min` asks for")):
        decision = Decision("", f"{name} is not uploaded: {'; '.join(short)}.")
    elif (current := registry.current()) and _package_of(current) == name:
        decision = Decision(_version_of(current), f"{name} is the current version already.")
    elif current and (short := _worse_than(current, package, dataset, destination, metrics, asked)):
        decision = Decision("", f"{name} is not uploaded: on the cases that neither has seen, {'; '.join(short)}.")
    else:
        summary = f"{name}, with " + " and ".join(f"{metric} {scores[metric]:.4g}" for metric in metrics)
        version = registry.upload(package, storage.join(options.folder or destination, name), summary, asked, current)
        decision = Decision(version, f"{summary}, is now {version}.")
    storage.write_text(storage.join(destination, DECISION), json.dumps(decision._asdict(), indent=1) + "\n")
    log.info("%s", decision.reason)
    return decision


def _falling_short(scores: Mapping[str, float], bars: Mapping[str, float], whose: str) -> Iterator[str]:
    for metric, bar in bars.items():
        if (abs(scores[metric]) - abs(bar) if is_error(metric) else bar - scores[metric]) > _ROUNDING:
            yield f"its {metric} of {scores[metric]:.4g} is worse than {bar:.4g}, {whose}"


def _version_of(model: Any) -> str:
    return f"{model.name.partition('@')[0]}@{model.version_id}"


def _package_of(model: Any) -> str:
    if not (storage.is_remote(model.artifact_uri) and is_package(folder := storage.absolute(model.artifact_uri))):
        raise ScanshardError(
            f"{_version_of(model)} has no package in '{model.artifact_uri}', so nothing can be compared with it. "
            "Restore that folder, or register under another name."
        )
    return read_package(folder).name


def _worse_than(
    current: Any, package: str, dataset: str, destination: str, metrics: list[str], asked: PredictOptions
) -> list[str]:
    rival, remedy = storage.absolute(current.artifact_uri), "Register under another name"
    ours, theirs = (open_ensemble(own)[0].schema.target for own in (package, rival))
    if sorted(ours.names) != sorted(theirs.names) or ours.option != theirs.option:
        raise ScanshardError(f"{package} gives {ours.describe()}, and {rival} {theirs.describe()}. {remedy}.")
    outs = [storage.join(destination, "comparison", own) for own in ("new", "current")]
    new, old = predict_as_rivals(package, rival, dataset, outs, asked)
    old = {name: own for name, own in old.items() if name in new}  # it may pool where the new one does not
    scores, bars = named_scores(new), named_scores(old)
    plain = [re.sub("^(folds|validation)_", "", metric) for metric in metrics]  # here nothing is scored apart
    if lacking := [metric for metric in plain if metric not in scores or metric not in bars]:
        raise ScanshardError(
            f"{dataset} has too few held-out cases that {_version_of(current)} has not seen to compare their "
            f"{lacking[0]}. Hold out new patients, or register under another name."
        )
    return list(_falling_short(scores, {metric: bars[metric] for metric in plain}, "that of the current version"))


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

    def upload(self, package: str, folder: str, summary: str, asked: PredictOptions, current: Any) -> str:
        """The version gets a copy in `folder`, since the next run may replace the package."""
        for name in reversed(files_of(package, read_package(package))):
            storage.write_bytes(storage.join(folder, name), storage.read_bytes(storage.join(package, name)))
        cloud, options, kind = self._cloud, self._options, open_ensemble(package)[0].card.kind
        flags = {name: value for name, value in given(asked).items() if name in ANSWER_OPTIONS and name != "task"}
        flags |= {"root": options.root, "kind": kind if is_custom_kind(kind) else None}
        model = {
            "display_name": options.name,
            "version_description": summary,
            "version_aliases": ["default"],
            "artifact_uri": folder,
            "labels": cloud.labels,
            "container_spec": {
                "image_uri": cloud.serving_image,
                "command": ["scanshard", "serve"],
                "args": ["--host=0.0.0.0", *as_flags(flags)],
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
