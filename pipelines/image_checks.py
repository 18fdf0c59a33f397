"""Finds what a step or a job needs and its image lacks.

Only the name of a stock image tells what it holds. Any other is taken on trust, with a warning.
"""

import re
import zipfile
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from scanshard.models import is_custom
from scanshard.models.transformers.files import is_for_keras_hub
from scanshard.pipelines.jobs import JAX_IMAGE, backend_of, image_option, stock_name
from scanshard.pipelines.work import Work, predicts_raw_files
from scanshard.sources import is_custom_kind
from scanshard.support import storage
from scanshard.support.config.cloud import CloudOptions
from scanshard.support.config.file import Config
from scanshard.support.messages import log
from scanshard.training.card import NETWORK

Need = tuple[str, str, str]  # the key of an image, who needs something in it, and what

_DIGEST = r"[\w.:/-]+@sha256:[0-9a-f]{64}"


def image_problems(config: Config, works: Sequence[Work]) -> Iterator[str]:
    cloud = config.cloud
    assert cloud
    backends = defaultdict[str, set[str]](set)
    for work in works:
        if work.cloud:
            backends[_image_key(work)].add(backend_of(work.cloud, work.options.get("backend")))
    for key in dict.fromkeys(
        ["image", *backends, *(key for key in ("dataflow_image", "serving_image") if getattr(cloud, key))]
    ):
        if not re.fullmatch(_DIGEST, getattr(cloud, key) or ""):
            yield (
                f"cloud.{key} is {getattr(cloud, key) or 'missing'}. Give NAME@sha256:DIGEST, as `make image` "
                "prints it: a tag can change under a running pipeline."
            )
    if stock_name(cloud.image) not in (None, "scanshard", "scanshard-dataflow"):
        yield f"cloud.image is the {stock_name(cloud.image)} image, which cannot run the steps. Give the default one."
    if problem := dataflow_image_problem(config, cloud):  # a smaller source never uses it, and runs well
        log.warning("A source over %g GB will fail: %s", cloud.dataflow_above_gb, problem)
    if len(backends.get("tpu_image", ())) > 1:
        yield "One TPU image holds one backend. Give every step the same `backend`, or add cloud.tpu_tensorflow_image."
    needs = list(_needs(config, works))
    for key, names in backends.items():
        stock = stock_name(getattr(cloud, key))
        for backend in sorted(names):
            if stock and (stock == JAX_IMAGE) != (backend == "jax"):
                yield f"cloud.{key} is the {stock} image, which cannot run {backend}. Change the image or `backend`."
            elif backend == "jax" and not key.startswith("tpu"):
                needs.append((key, "backend: jax", "JAX"))
    yield from _unmet(cloud, needs)


def trained_model_problems(config: Config, works: Sequence[Work], folders: Iterable[str]) -> Iterator[str]:
    """A model that exists needs the packages that define its layers."""
    assert config.cloud
    packages = sorted({name for folder in folders for name in _foreign_packages(folder)})
    keys = _running_the_model(config, works)
    return _unmet(config.cloud, [(key, f"the model {config.model}", name) for key in keys for name in packages])


def _foreign_packages(folder: str) -> set[str]:
    with storage.open_read(storage.join(folder, NETWORK)) as file, zipfile.ZipFile(file) as archive:
        layers = archive.read("config.json").decode()
    named = re.findall(r'"module": "(\w+)|"registered_name": "(\w+)>', layers)
    found = {(module or package).replace("keras_hub", "keras-hub") for module, package in named}
    return found - {"keras", "builtins", "scanshard"}


def dataflow_image_problem(config: Config, cloud: CloudOptions) -> str | None:
    stock = stock_name(cloud.dataflow_image)
    if stock not in (None, "scanshard-dataflow"):
        return "cloud.dataflow_image lacks Beam's boot program. Give the image of the `dataflow` target."
    if stock and is_custom_kind(config.kind):
        return f"cloud.dataflow_image lacks the module of {config.kind}. Extend that image, under another name."
    return None


def _needs(config: Config, works: Sequence[Work]) -> Iterator[Need]:
    models = [variant.train.model or config.backbone or "" for variant in config.variants if config.trains]
    for work in works:
        key = _image_key(work)
        names = [work.options.get("task")] if work.command == "train" else []
        if work.command == "train":
            names.append((work.trial.train.model if work.trial else config.train.model) or config.backbone)
        elif work.command == "embed":
            names += [config.backbone] if config.backbone else models
        elif predicts_raw_files(config):
            names.append(config.kind)
        yield from _of_names(key, names)
        if module := work.options.get("import_module"):
            # The step that writes a prediction's results imports it too.
            for own in (key, *(["image"] if work.command == "predict" else [])):
                yield own, f"import_module: {module}", f"the module {module}"
    for key in _running_the_model(config, works):
        yield from _of_names(key, models)
    yield from _of_names("image", [config.kind, config.predict.task or config.train.task])


def _of_names(key: str, names: Iterable[str | None]) -> Iterator[Need]:
    for name in filter(None, names):
        if is_for_keras_hub(name):
            yield key, name, "keras-hub"
        elif is_custom(name):
            yield key, "the config", f"the module of {name}"


def _running_the_model(config: Config, works: Sequence[Work]) -> list[str]:
    """The keys of the images that open the trained model. Heat maps and packages are made on a CPU."""
    users = [work for work in works if work.command == "predict" or (work.command == "embed" and not config.backbone)]
    return [*map(_image_key, users), *(["image"] if config.predict.explain or config.register else [])]


def _image_key(work: Work) -> str:
    return image_option(work.cloud, backend_of(work.cloud, work.options.get("backend"))) if work.cloud else "image"


def _unmet(cloud: CloudOptions, needs: Iterable[Need]) -> Iterator[str]:
    trusted = defaultdict[str, dict[str, None]](dict)
    for key, user, what in needs:
        if stock := stock_name(getattr(cloud, key)):
            yield f"cloud.{key} lacks {what}, which {user} needs. Extend the {stock} image, under another name."
        else:
            trusted[key][what] = None
    for key, wanted in trusted.items():
        log.warning("The run fails unless cloud.%s holds %s.", key, " and ".join(wanted))
