"""The built-in models. A model is one function from a `ModelSpec` to a Keras model that gives logits."""

from dataclasses import dataclass
from typing import Any, Literal

from scanshard.support import plugins
from scanshard.support.errors import ScanshardError, did_you_mean


@dataclass(frozen=True)
class ModelSpec:
    """What a model must take and give for one dataset."""

    name: str
    task: Literal["classify", "segment"]
    input_shape: tuple[int, ...]  # images: height, width, channels, with values in 0..1; text: tokens
    outputs: int  # logits for each example, or each pixel; 1 for two classes
    vocabulary: int = 0  # text only; token 0 is padding
    dropout: float | None = None
    weights: str | None = None
    freeze: bool = False

    def dropout_or(self, default: float) -> float:
        return default if self.dropout is None else self.dropout


@dataclass(frozen=True)
class Recipe:
    """A model and the training defaults that suit it."""

    builder: str
    uses: tuple[str, ...] = ("classify", "segment", "text")
    learning_rate: float = 1e-3
    schedule: str = "cosine"
    batch_size: int = 16  # for each accelerator
    beta_1: float = 0.9
    pretrained: bool = False


_HERE = "scanshard.models"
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
HUB_PREFIX = "hf://"
RECIPES = {
    "cnn": Recipe(f"{_HERE}.classifiers:cnn", ("classify",), learning_rate=2e-3),
    "rsna-cnn": Recipe(f"{_HERE}.classifiers:rsna_cnn", ("classify",), 5e-5, "constant", 128, beta_1=0.1),
    "unet": Recipe(f"{_HERE}.unet:unet", ("segment",), learning_rate=2e-3),
    "bilstm": Recipe(f"{_HERE}.text:bilstm", ("text",), 1e-4, "constant"),
    "bilstm-small": Recipe(f"{_HERE}.text:bilstm_small", ("text",), 5e-3, batch_size=32),
    **{
        name: Recipe(f"{_HERE}.backbones:backbone", ("classify", "segment"), 2e-4, pretrained=True)
        for name in APPLICATIONS
    },
}
DEFAULTS = {"classify": "cnn", "segment": "unet", "text": "bilstm-small"}
_DATA = {"classify": "labelled images", "segment": "tiles with masks", "text": "text"}


def recipe_for(name: str, use: str) -> Recipe:
    recipe = find_recipe(name)
    if use not in recipe.uses:
        raise ScanshardError(f"The model '{name}' does not take {_DATA[use]}. Use --model {DEFAULTS[use]}.")
    return recipe


def find_recipe(name: str) -> Recipe:
    if name.startswith(HUB_PREFIX):
        return RECIPES["resnet"]
    if is_custom(name):
        return Recipe(name)
    key = name.lower().replace("efficientnet-", "efficientnet")
    if key not in RECIPES:
        raise ScanshardError(f"Unknown model '{name}'. {did_you_mean(name, RECIPES)}")
    return RECIPES[key]


def is_custom(name: str) -> bool:
    return ":" in name and not name.startswith(HUB_PREFIX)


def build(recipe: Recipe, spec: ModelSpec) -> Any:
    network = plugins.resolve(recipe.builder)(spec)
    expected = (*spec.input_shape[:2], spec.outputs) if spec.task == "segment" else (spec.outputs,)
    found = getattr(network, "output_shape", None)
    if not found or tuple(found[1:]) != expected:
        raise ScanshardError(
            f"The model '{spec.name}' gives {found}, and this data needs logits of shape {(None, *expected)}. "
            "Return a functional or Sequential Keras model that starts with keras.Input(spec.input_shape)."
        )
    return network
