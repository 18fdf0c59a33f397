"""What is declared about each option: its help, where it is listed, and which work a change of it makes stale."""

from collections.abc import Callable
from dataclasses import Field, dataclass, field, fields, replace
from enum import Enum
from typing import Annotated, Any, Literal, get_args, get_origin

from annotated_types import Ge, Gt, Le, Lt

Count = Annotated[int, Gt(0)]
Side = Annotated[int, Gt(0), Le(16_384)]
Seed = Annotated[int, Ge(0), Lt(2**31)]
Rate = Annotated[float, Gt(0), Le(10)]
Share = Annotated[float, Ge(0), Lt(1)]
Microns = Annotated[float, Gt(0), Le(1000)]
UnitName = Literal["series", "study", "patient", "slide"]
# Work is redone when an option that affects it changes: a dataset's shards, a training run, or a model's outputs.
# "results" are the files that `predict` writes from those outputs, which needs no accelerator.
Affects = Literal["shards", "run", "outputs", "results", "nothing"]


class Topic(Enum):
    """The headings of `--help` and of the reference, in their order."""

    OWN = "Options of this kind"
    MODEL = "The model"
    SERVER = "The server"
    RESULTS = "Results"
    LABELS = "Labels"
    SPLITS = "Splits"
    MASKS = "Masks"
    DECISIONS = "Classes and labels"
    PIXELS = "Images"
    DICOM = "DICOM"
    VOLUMES = "Volumes"
    SLIDES = "Slides"
    TEXT = "Text"
    RSNA = "RSNA"
    BACKBONES = "Pretrained backbones"
    LEARNING = "Learning"
    REGULARISING = "Against overfitting"
    RAW = "Raw input"
    DEVICES = "Devices"
    PROJECT = "Project"
    KUBEFLOW = "Open-source Kubeflow"
    REGISTRY = "The Model Registry"
    IMAGES = "Container images"
    MACHINES = "Machines and limits"
    NETWORK = "Network and keys"
    RUNNING = "Running"


@dataclass(frozen=True)
class Declaration:
    """What is known about an option besides its type and its default."""

    topic: Topic = Topic.OWN
    help: str = ""
    affects: Affects = "shards"
    kinds: tuple[str, ...] = ()  # the built-in kinds that use it, if not all do
    remembered: bool | tuple[str, ...] = False  # whether a model applies it to raw input, or which values it applies
    plans_only: bool = False  # whether it only chooses, labels or arranges items, and no built-in kind reads with it
    path: bool | Literal["or name", "folder", "or model"] = False
    is_flag: bool = True


def options_of(topic: Topic, affects: Affects = "nothing", **shared: Any) -> Callable[..., Any]:
    """Returns a function that declares fields of an options class. A default of `dict` stands for a new, empty dict."""

    def option(help: str, default: Any = None, **own: Any) -> Any:
        metadata = {"declaration": replace(Declaration(topic, help, affects, **shared), **own)}
        if default is dict:
            return field(default_factory=dict, metadata=metadata)
        return field(default=default, metadata=metadata)

    return option


def declaration_of(option: Field[Any]) -> Declaration:
    """Returns an option's declaration. A plain field of a user's own kind is assumed to change the records."""
    return option.metadata.get("declaration") or Declaration(help=option.metadata.get("help", ""), remembered=True)


def affecting(options: Any, affects: Affects) -> dict[str, Any]:
    """The values of the options that affect one thing."""
    return {
        each.name: getattr(options, each.name) for each in fields(options) if declaration_of(each).affects == affects
    }


def plain_type(annotation: Any) -> Any:
    """The type under `| None` and `Annotated`."""
    while get_origin(annotation) not in (None, Literal, tuple):
        annotation = get_args(annotation)[0]
    return annotation
