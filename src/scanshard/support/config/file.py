"""The config file of `run`."""

import itertools
import math
import re
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal

import yaml

from scanshard.support import limits, storage
from scanshard.support.config.cloud import CloudOptions, RegisterOptions
from scanshard.support.config.options import ConvertOptions, EmbedStep, ExamOptions, PredictOptions, TrainOptions
from scanshard.support.config.validation import Options, options_of_kind, parse_options
from scanshard.support.errors import ScanshardError, did_you_mean, one_line
from scanshard.support.storage.documents import encoding_of

FORMAT_VERSION = 1
_OFF = ("off", "false", "no")
KEYS = {
    "name": "The name of the run. By default it is the file's.",
    "output": "The folder that gets `cases.csv`, `dataset/`, `model/` and `predictions/`. By default, `runs/NAME`.",
    "convert": "The `kind` of data and its `source`, which are required, and the options of `convert`.",
    "dataset": "A dataset that exists, in place of `convert`. `compile` reads no bucket, so give it one that has folds "
    "as `{path: gs://..., folds: 5}`.",
    "cases": "A case table, whose rows are converted in place of what the source's names and tables suggest.",
    "embed": "The options of `embed`. With this section, the pipeline also writes `embeddings/`.",
    "train": "The options of `train`, or `off` to end the pipeline after `convert` and any `embed`.",
    "search": "A list of values for each of some options of `train`. Every combination is tried.",
    "model": "The folder of a trained model to predict with, in place of `train`.",
    "exams": "The options of `train-exams`, or `off`. The step runs by default for RSNA data that is not thinned.",
    "predict": "The options of `predict`, except those for raw input.",
    "register": "The `name` under which the trained model is uploaded to the Model Registry, if it reaches `min`.",
    "cloud": "Where `submit` runs the pipeline, and the limits on what it may cost.",
    "format_version": f"The version of this format, which is {FORMAT_VERSION} if it is left out.",
}


@dataclass(frozen=True, kw_only=True)
class _Input:
    kind: str
    source: str


@dataclass(frozen=True, kw_only=True)
class _Dataset:
    path: str
    folds: int | None = None


@dataclass(frozen=True)
class Trial:
    """One combination of a search's values."""

    values: dict[str, Any]
    train: TrainOptions


@dataclass(frozen=True)
class Config:
    """A config file, with its options checked and its paths made absolute."""

    path: str
    name: str
    output: str
    model: str | None  # an existing one, to predict with instead of training
    cloud: CloudOptions | None
    kind: str  # empty if the source is a dataset already
    source: str
    convert: ConvertOptions
    train: TrainOptions
    exams: ExamOptions | Literal[False] | None  # False for `exams: off`, and None if the config does not say
    predict: PredictOptions
    embed: EmbedStep | None = None
    stops_early: bool = False  # for `train: off`
    trials: tuple[Trial, ...] = ()
    register: RegisterOptions | None = None
    # What has been read from the data that the config names, so that a command reads it only once.
    found: dict[str, Any] = field(default_factory=dict, compare=False, repr=False)

    @property
    def backbone(self) -> str | None:
        """The pretrained backbone that the `embed` step runs, or None if it runs the pipeline's own model."""
        return self.embed.model if self.embed else None

    @property
    def trains(self) -> bool:
        return not self.model and not self.stops_early

    @property
    def variants(self) -> list["Config"]:
        """The config as each of its trials trains, or else as it is."""
        return [replace(self, train=trial.train, trials=()) for trial in self.trials] or [self]

    @property
    def paths(self) -> dict[str, str]:
        """Every file and folder that the config names, by its key. A model that is given by its name is not one."""
        paths = {
            "output": self.output,
            "source": self.source,
            "model": self.model,
            "labels": self.convert.labels,
            "cases": self.convert.cases,
            "masks": self.convert.masks,
            "weights": self.train.weights,
            "tokenizer": self.convert.tokenizer,
            "train.model": self.train.model,
            "embeddings": self.train.embeddings,
        }
        paths |= {"embed.model": self.embed.model, "embed.weights": self.embed.weights} if self.embed else {}
        for number, trial in enumerate(self.trials):
            paths |= {
                f"trial{number}.{name}": getattr(trial.train, name) for name in ("model", "weights", "embeddings")
            }
        return {name: path for name, path in paths.items() if path and path.startswith(("/", "gs://"))}


def _option_name(key: str) -> str:
    """Returns the option that a key names. A key may be spelled like its flag, as in `--batch-size`."""
    return re.sub(r"[-\s]", "_", key.strip().lstrip("-").lower())


class _Loader(yaml.BaseLoader):
    """Leaves every value as text for its option to parse. YAML itself would read `010` as 8 and `no` as False."""

    def construct_scalar(self, node: Any) -> Any:
        is_null = node.style is None and node.value in ("", "~", "null")
        return None if is_null else node.value.strip()

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        mapping: dict[str, Any] = {}
        names: set[str] = set()
        for key_node, value_node in node.value:
            key = str(key_node.value)
            if _option_name(key) in names:
                raise yaml.MarkedYAMLError(problem=f"'{key}' is set twice", problem_mark=key_node.start_mark)
            names.add(_option_name(key))
            mapping[key] = self.construct_object(value_node, deep=True)
        return mapping

    def compose_node(self, parent: Any, index: Any) -> Any:
        if self.check_event(yaml.AliasEvent):  # nested aliases can blow a small file up to gigabytes
            mark = self.peek_event().start_mark
            raise yaml.MarkedYAMLError(problem="aliases (*name) are not supported", problem_mark=mark)
        return super().compose_node(parent, index)


def read_config(config: storage.AnyPath) -> Config:
    path = storage.absolute(config)
    start = storage.parent(path)
    document = _document(path)
    _check_version(path, document.get("format_version") or "1")
    for key in document:
        if key not in KEYS:
            raise ScanshardError(f"{path}: Unknown key '{key}'. {did_you_mean(key, KEYS)}")

    def section(name: str) -> dict[str, Any]:
        values = document.get(name) or {}
        if not isinstance(values, dict):
            raise ScanshardError(f"{path}: '{name}' should hold options. Write them as `option: value` below it.")
        return {_option_name(key): value for key, value in values.items()}

    def text(key: str, default: str) -> str:
        value = document.get(key) or default
        if not isinstance(value, str):
            raise ScanshardError(f"{path}: '{key}' should be one value. Write it as `{key}: {default}`.")
        return value

    def options(declaration: type[Options], name: str) -> Options:
        return parse_options(declaration, section(name), where=f"{path}, {name}: ", start=start)

    convert = section("convert") | ({"cases": text("cases", "cases.csv")} if document.get("cases") else {})
    inputs: dict[str, Any] = {key: convert.pop(key) for key in ("kind", "source") if key in convert}
    # A user's own kind is imported only for its own options, since it may be installed in the image alone.
    has_own_options = bool(convert.keys() - {each.name for each in fields(ConvertOptions)})
    declared = options_of_kind(str(inputs.get("kind"))) if has_own_options else ConvertOptions
    convert_options = parse_options(declared, convert, where=f"{path}, convert: ", start=start, also=("kind", "source"))
    if dataset := document.get("dataset"):
        if convert or inputs:
            raise ScanshardError(f"{path}: `dataset` takes the place of `convert` and `cases`. Remove it, or those.")
        values = {"path": dataset} if isinstance(dataset, str) else section("dataset")
        named = parse_options(_Dataset, values, where=f"{path}, dataset: ")
        inputs, convert_options = {"kind": "", "source": named.path}, ConvertOptions(folds=named.folds)
    data = parse_options(_Input, inputs, where=f"{path}, convert: ")
    name = text("name", path.rpartition("/")[2].partition(".")[0] or "scanshard")
    stops_early = document.get("train") in _OFF
    if document.get("model") and document.get("train") and not stops_early:
        raise ScanshardError(f"{path}: `model` names a trained model, so `train` would be ignored. Remove one of them.")
    if document.get("search") and (document.get("model") or stops_early):
        raise ScanshardError(f"{path}: `search` needs training, and this config has none. Remove it, or `model`.")
    exams: ExamOptions | Literal[False] | None = None
    if document.get("exams") in _OFF:
        exams = False
    elif "exams" in document:
        exams = options(ExamOptions, "exams")
    return Config(
        path=path,
        name=name,
        output=storage.absolute(text("output", f"runs/{name}"), start),
        model=storage.absolute(text("model", "runs/earlier/model"), start) if document.get("model") else None,
        cloud=options(CloudOptions, "cloud") if document.get("cloud") else None,
        kind=data.kind,
        source=storage.absolute(data.source, start),
        convert=convert_options,
        train=TrainOptions() if stops_early else options(TrainOptions, "train"),
        exams=exams,
        predict=options(PredictOptions, "predict"),
        embed=options(EmbedStep, "embed") if "embed" in document else None,
        stops_early=stops_early,
        register=options(RegisterOptions, "register") if "register" in document else None,
        trials=_trials(section("search"), section("train"), f"{path}, search: ", start)
        if document.get("search")
        else (),
    )


def _trials(search: dict[str, Any], train: dict[str, Any], where: str, start: str) -> tuple[Trial, ...]:
    for name, values in search.items():
        if not (isinstance(values, list) and values):
            raise ScanshardError(f"{where}{name} should be a list. Write it as `{name}: [A, B]`.")
        if name == "fold":
            raise ScanshardError(f"{where}Trials on different folds cannot be compared. Remove `fold`.")
    if (count := math.prod(map(len, search.values()))) > limits.MAX_TRIALS:
        raise ScanshardError(f"{where}That makes {count:,} trials, and the most is {limits.MAX_TRIALS}. List fewer.")
    combinations = (dict(zip(search, values, strict=True)) for values in itertools.product(*search.values()))
    distinct = dict.fromkeys(parse_options(TrainOptions, train | own, where=where, start=start) for own in combinations)
    return tuple(Trial({name: getattr(own, name) for name in search}, own) for own in distinct)


def _document(path: str) -> dict[str, Any]:
    content = storage.read_bytes(path, 0, limits.MAX_CONFIG_BYTES + 1)
    if len(content) > limits.MAX_CONFIG_BYTES:
        raise ScanshardError(f"{path} is over {limits.MAX_CONFIG_BYTES:,} bytes, so it is no config. Check the path.")
    try:
        document = yaml.load(content.decode(encoding_of(content)), _Loader)
    except (yaml.YAMLError, RecursionError, UnicodeError) as error:
        mark = getattr(error, "problem_mark", None)
        place = f"{path}, line {mark.line + 1}" if mark else path
        problem = getattr(error, "problem", None) or one_line(error)
        raise ScanshardError(f"{place}: {problem}. Correct the YAML there, and indent with spaces.") from error
    if not isinstance(document, dict):
        raise ScanshardError(f"{path} is not a config. It needs at least `convert: {{kind: ..., source: ...}}`.")
    return {_option_name(key): value for key, value in document.items()}


def _check_version(path: str, version: Any) -> None:
    if not (isinstance(version, str) and version.isdecimal() and int(version) >= 1):
        raise ScanshardError(f"{path}: format_version cannot be {version!r}. Write {FORMAT_VERSION}, or leave it out.")
    if int(version) > FORMAT_VERSION:
        raise ScanshardError(
            f"{path} has format version {version}, and this Scanshard reads up to {FORMAT_VERSION}. Upgrade Scanshard."
        )
