"""The built-in models. Each is an encoder, on whose features the task puts its head.

A user's own model is instead one function from a `ModelSpec` to a whole Keras model that gives logits.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from scanshard.fields.base import InputField
from scanshard.models.transformers.files import HUB_PREFIX, find_transformer, is_folder
from scanshard.support.errors import ScanshardError, did_you_mean

FeatureName = Literal["pooled", "pyramid"]


@dataclass(frozen=True)
class Features:
    """The symbolic tensors of an encoder that has no head yet. It need give only the feature that was asked for."""

    name: str
    inputs: Any
    pooled: Any = None  # one vector for each example
    pyramid: Sequence[Any] = ()  # feature maps, from the image's own size down
    head_initializer: str = "zeros"  # for the weights of a dense head


@dataclass(frozen=True)
class ModelSpec:
    """What a model must take and give for one dataset."""

    name: str
    task: str  # "classify", "segment", "multilabel" or "regression"
    # Images are height, width, channels, with values in 0..1. Volumes have a depth first, and values around 0.
    input_shape: tuple[int, ...]
    outputs: int  # logits for each example or pixel: one for each class, label or number, or one for a yes or no
    vocabulary: int = 0  # text only; token 0 is padding, except for a pretrained transformer
    dropout: float | None = None
    weights: str | None = None
    freeze: bool = False
    spacing: tuple[float, ...] = ()  # volumes only: the millimetres along each axis
    width: int = 0  # volumes only: as many filters at full size as suit the device

    def dropout_or(self, default: float) -> float:
        return default if self.dropout is None else self.dropout


@dataclass(frozen=True)
class Recipe:
    """A model and the training defaults that suit it."""

    builder: str
    takes: str = "image"  # the type of the input field
    gives: tuple[FeatureName, ...] = ("pooled",)
    learning_rate: float = 1e-3
    schedule: str = "cosine"
    batch_size: int = 16  # for each accelerator
    beta_1: float = 0.9
    pretrained: bool = False
    encoder_rate: float | None = None  # the most at which its pretrained layers learn

    def require_input(self, field: InputField, model: str, source: str) -> None:
        if field.type != self.takes:
            raise ScanshardError(
                f"{model} takes {self.takes} records, and {source} has none. Check the model and the path."
            )


_HERE = "scanshard.models"
_BOTH: tuple[FeatureName, ...] = ("pooled", "pyramid")
# A backbone's class in `keras.applications`, and the input scaling that its weights were trained with.
APPLICATIONS = {
    "vgg16": ("VGG16", "caffe"),
    "xception": ("Xception", "symmetric"),
    "densenet": ("DenseNet201", "torch"),
    **{f"densenet{depth}": (f"DenseNet{depth}", "torch") for depth in (121, 169, 201)},
    "efficientnet": ("EfficientNetB0", "bytes"),
    **{f"efficientnetb{size}": (f"EfficientNetB{size}", "bytes") for size in range(8)},
    **{f"efficientnetv2{size}": (f"EfficientNetV2{size.upper()}", "bytes") for size in ("b0", "s", "m")},
    "resnet": ("ResNet50", "caffe"),
    **{f"resnet{depth}": (f"ResNet{depth}", "caffe") for depth in (50, 101, 152)},
    "resnet50v2": ("ResNet50V2", "symmetric"),
}
RECIPES = {
    "cnn": Recipe(f"{_HERE}.convnets:cnn", learning_rate=2e-3),
    "rsna-cnn": Recipe(
        f"{_HERE}.convnets:rsna_cnn", learning_rate=5e-5, schedule="constant", batch_size=128, beta_1=0.1
    ),
    "unet": Recipe(f"{_HERE}.convnets:unet", gives=("pyramid",), learning_rate=2e-3),
    "unet3d": Recipe(f"{_HERE}.unet3d:unet3d", "volume", _BOTH, learning_rate=5e-3, batch_size=2),
    "bilstm": Recipe(f"{_HERE}.text:bilstm", "text", learning_rate=1e-4, schedule="constant"),
    "bilstm-small": Recipe(f"{_HERE}.text:bilstm_small", "text", learning_rate=5e-3, batch_size=32),
    **{
        name: Recipe(f"{_HERE}.backbones:backbone", gives=_BOTH, learning_rate=2e-4, pretrained=True)
        for name in APPLICATIONS
    },
}
_TRANSFORMERS = {
    takes: Recipe(f"{_HERE}.transformers.encoders:{builder}", takes, gives, pretrained=True, encoder_rate=2e-5)
    for takes, builder, gives in (("image", "of_images", _BOTH), ("text", "of_text", _BOTH[:1]))
}
DEFAULTS = {
    ("image", "pooled"): "cnn",
    ("image", "pyramid"): "unet",
    ("text", "pooled"): "bilstm-small",
    ("volume", "pooled"): "unet3d",
    ("volume", "pyramid"): "unet3d",
}
SMALL_NETWORKS = ("cnn", "rsna-cnn", "unet")  # which `convnet_graphs` reads
_DATA = {"cnn": "labelled images", "unet": "images with masks", "unet3d": "volumes", "bilstm-small": "text"}


def choose_model(name: str | None, field: InputField, feature: FeatureName) -> str:
    return name or DEFAULTS[field.type, feature]


def recipe_for(name: str, field: InputField, feature: FeatureName, weights: str | None = None) -> Recipe:
    recipe, default = open_recipe(name, weights), choose_model(None, field, feature)
    if not is_custom(name) and (recipe.takes != field.type or feature not in recipe.gives):
        raise ScanshardError(f"The model '{name}' does not take {_DATA[default]}. Use --model {default}.")
    return recipe


def open_recipe(name: str, weights: str | None = None) -> Recipe:
    """Returns a model's recipe. For a pretrained transformer, this reads its config and may use the network."""
    transformer = find_transformer(name, weights)
    return _TRANSFORMERS[transformer.architecture.family.takes] if transformer else find_recipe(name)


def recipe_of_trained(name: str, transformer: str | None, field: InputField) -> Recipe:
    """That of a model that was trained before, whose first weights need no longer exist."""
    return _TRANSFORMERS[field.type] if transformer else find_recipe(name)


def find_recipe(name: str) -> Recipe:
    """Returns a recipe from the name alone, with no network. A transformer gets that of a convolutional backbone."""
    if name.startswith(HUB_PREFIX) or is_folder(name):
        return RECIPES["resnet"]
    if is_custom(name):
        return Recipe(name)
    key = name.lower().replace("efficientnet-", "efficientnet")
    if key not in RECIPES:
        raise ScanshardError(f"Unknown model '{name}'. {did_you_mean(name, RECIPES)}")
    return RECIPES[key]


def application_of(name: str) -> str | None:
    """The class in `keras.applications` that a model's name stands for."""
    return APPLICATIONS.get(name.lower().replace("-", ""), (None,))[0]


def is_custom(name: str) -> bool:
    return ":" in name and not name.startswith(HUB_PREFIX) and not is_folder(name)
