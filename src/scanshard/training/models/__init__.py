"""The built-in models. A model is one function from a `ModelSpec` to a Keras model that gives logits."""

from dataclasses import dataclass
from typing import Any, Literal

from scanshard import plugins
from scanshard.errors import ScanshardError, did_you_mean


@dataclass(frozen=True)
class ModelSpec:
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


_HERE = "scanshard.training.models"
RECIPES = {
    "cnn": Recipe(f"{_HERE}.classifiers:cnn", ("classify",), learning_rate=2e-3),
    "rsna-cnn": Recipe(f"{_HERE}.classifiers:rsna_cnn", ("classify",), 5e-5, "constant", 128, beta_1=0.1),
}
DEFAULTS = {"classify": "cnn"}
_DATA = {"classify": "labelled images", "segment": "tiles with masks", "text": "text"}


def recipe_for(name: str, use: str) -> Recipe:
    if name not in RECIPES:
        if ":" in name:
            plugins.resolve(name)
            return Recipe(name)
        raise ScanshardError(f"Unknown model '{name}'. {did_you_mean(name, RECIPES)}")
    if use not in RECIPES[name].uses:
        raise ScanshardError(f"The model '{name}' does not take {_DATA[use]}. Use --model {DEFAULTS[use]}.")
    return RECIPES[name]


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
