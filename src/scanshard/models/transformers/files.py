"""A pretrained transformer's files, on the Hugging Face Hub or in a folder, and the architecture that they describe."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

from scanshard.fields.tokens import TOKENIZER
from scanshard.support import storage
from scanshard.support.errors import ScanshardError, one_line
from scanshard.support.hashing import fingerprint
from scanshard.support.hub import HUB_PREFIX as HUB_PREFIX
from scanshard.support.hub import hub_file, repository_of
from scanshard.support.quiet import quietly

CONFIG = "config.json"
USUAL_SIDE = 224

_PROCESSOR, _WEIGHTS, _WEIGHTS_INDEX = "preprocessor_config.json", "model.safetensors", "model.safetensors.index.json"


@dataclass(frozen=True)
class Family:
    """What a family's checkpoints call the parts of a block."""

    takes: Literal["image", "text"]
    block: str  # with {} for its number
    attention: tuple[str, str, str, str]  # query, key, value and output
    norms: tuple[str, str]
    dense: tuple[str, str]
    scales: tuple[str, str] | None = None  # of each half of the block, before it joins the residual
    counts_from_padding: bool = False  # whether the first position comes after the padding token's number


def _attention(inner: str) -> tuple[str, str, str, str]:
    return f"attention.{inner}.query", f"attention.{inner}.key", f"attention.{inner}.value", "attention.output.dense"


_BLOCK, _DENSE = "encoder.layer.{}", ("intermediate.dense", "output.dense")
_BERT = Family("text", _BLOCK, _attention("self"), ("attention.output.LayerNorm", "output.LayerNorm"), _DENSE)
_ROBERTA = replace(_BERT, counts_from_padding=True)
_DINOV2 = Family(
    "image",
    _BLOCK,
    _attention("attention"),
    ("norm1", "norm2"),
    ("mlp.fc1", "mlp.fc2"),
    ("layer_scale1.lambda1", "layer_scale2.lambda1"),
)
FAMILIES = {  # by the `model_type` of their config.json
    "vit": Family("image", _BLOCK, _attention("attention"), ("layernorm_before", "layernorm_after"), _DENSE),
    "dinov2": _DINOV2,
    "dinov2_with_registers": _DINOV2,
    "bert": _BERT,
    "distilbert": Family(
        "text",
        "transformer.layer.{}",
        ("attention.q_lin", "attention.k_lin", "attention.v_lin", "attention.out_lin"),
        ("sa_layer_norm", "output_layer_norm"),
        ("ffn.lin1", "ffn.lin2"),
    ),
    "roberta": _ROBERTA,
    "xlm-roberta": _ROBERTA,
    "camembert": _ROBERTA,
}
_ACTIVATIONS = ("gelu", "gelu_new", "gelu_pytorch_tanh", "relu")
_DISTILBERT_KEYS = {
    "dim": "hidden_size",
    "n_layers": "num_hidden_layers",
    "n_heads": "num_attention_heads",
    "hidden_dim": "intermediate_size",
    "activation": "hidden_act",
    "dropout": "hidden_dropout_prob",
}


@dataclass(frozen=True)
class Architecture:
    """The sizes of one transformer."""

    family: Family
    width: int
    blocks: int
    heads: int
    inner_width: int
    activation: str  # one of `_ACTIVATIONS`, or swiglu
    epsilon: float
    dropout: float
    attention_bias: bool
    side: int = 0  # of the images that its positions were learnt on
    patch: int = 0
    registers: int = 0
    smooths_positions: bool = False  # when it shrinks them
    vocabulary: int = 0
    first_position: int = 0
    most_tokens: int = 0
    token_types: int = 0


def architecture_of(config: Mapping[str, Any]) -> Architecture:
    """Raises `KeyError` for a size that the config lacks, and `ValueError` for a variant that cannot be built."""
    name = config["model_type"]
    family, is_dino = FAMILIES[name], name.startswith("dinov2")
    if name == "distilbert":
        config = {_DISTILBERT_KEYS.get(key, key): value for key, value in config.items()}
    supported = {"position_embedding_type": ("absolute",), "is_decoder": (False,), "num_channels": (3,)}
    for key, values in (supported | {"hidden_act": _ACTIVATIONS}).items():
        if config.get(key, values[0]) not in values:
            raise ValueError(f"its {key} is {config[key]}")
    width, activation = int(config["hidden_size"]), config.get("hidden_act", "gelu")
    inner_width = int(width * config.get("mlp_ratio", 4)) if is_dino else int(config["intermediate_size"])
    if config.get("use_swiglu_ffn"):
        family = replace(family, dense=("mlp.weights_in", "mlp.weights_out"))
        activation, inner_width = "swiglu", (inner_width * 2 // 3 + 7) // 8 * 8
    common = Architecture(
        family,
        width,
        int(config["num_hidden_layers"]),
        int(config["num_attention_heads"]),
        inner_width,
        activation,
        config.get("layer_norm_eps", 1e-6 if is_dino else 1e-12),
        config.get("hidden_dropout_prob", 0.0),
        config.get("qkv_bias", True),
    )
    if family.takes == "image":
        return replace(
            common,
            side=int(config["image_size"]),
            patch=int(config["patch_size"]),
            registers=config.get("num_register_tokens", 0),
            smooths_positions=name == "dinov2_with_registers",
        )
    first = config.get("pad_token_id", 1) + 1 if family.counts_from_padding else 0
    return replace(
        common,
        vocabulary=int(config["vocab_size"]),
        first_position=first,
        most_tokens=int(config["max_position_embeddings"]) - first,
        token_types=0 if name == "distilbert" else config.get("type_vocab_size", 2),
    )


def is_folder(name: str | None) -> bool:
    """Whether a checked option holds a path rather than a name."""
    return bool(name and name.startswith(("/", "gs://")))


@dataclass(frozen=True)
class Transformer:
    """A pretrained transformer called `name`, whose files are read from `place`: a hub name or a folder."""

    name: str
    place: str

    @cached_property
    def architecture(self) -> Architecture:
        try:
            return architecture_of(self.config)
        except (KeyError, TypeError, ValueError) as error:
            cause = f"its {CONFIG} lacks {error}" if isinstance(error, KeyError) else one_line(error)
            raise ScanshardError(f"{self.place} cannot be built: {cause}. Choose another model.") from error

    @cached_property
    def config(self) -> dict[str, Any]:
        return self._document(CONFIG, "Give the folder that `save_pretrained` wrote")

    @property
    def config_path(self) -> str | None:
        return self._find(CONFIG)

    @cached_property
    def _processor(self) -> dict[str, Any]:
        return self._document(_PROCESSOR, "It says how pixels are scaled. Save the image processor there too")

    @property
    def has_tokenizer(self) -> bool:
        return self.architecture.family.takes == "text"

    @property
    def side(self) -> int | None:
        """The side of the images that the model expects, in pixels. A model of text has none."""
        if self.has_tokenizer:
            return None
        settings = self._processor
        size = (settings.get("do_center_crop", True) and settings.get("crop_size")) or settings.get("size")
        side = size.get("height") or size.get("shortest_edge") if isinstance(size, dict) else size
        return int(side or USUAL_SIDE)

    @property
    def scaling(self) -> tuple[list[float], list[float]]:
        """The factor and the offset of each channel, from values in 0..1."""
        settings = self._processor
        factor = 255 * settings.get("rescale_factor", 1 / 255) if settings.get("do_rescale", True) else 255.0
        if not settings.get("do_normalize", True):
            return [factor] * 3, [0.0] * 3
        means, spreads = (settings.get(name) for name in ("image_mean", "image_std"))
        if not (isinstance(means, list) and isinstance(spreads, list) and len(means) == len(spreads) == 3):
            raise ScanshardError(f"{self.place}/{_PROCESSOR} lacks three values of image_mean or image_std. Add them.")
        return [factor / each for each in spreads], [-mean / each for mean, each in zip(means, spreads, strict=True)]

    @property
    def tokenizer_path(self) -> str:
        return self._path(TOKENIZER, "Load its tokenizer with `transformers`, and save that in a folder with the model")

    @cached_property
    def weight_files(self) -> list[str]:
        if self._find(_WEIGHTS) is None and self._find(_WEIGHTS_INDEX):
            return sorted(set(self._document(_WEIGHTS_INDEX, "").get("weight_map", {}).values()))
        return [_WEIGHTS]

    @property
    def files(self) -> dict[str, str]:
        """The path of every file that the model needs, by its name."""
        names = [CONFIG, _WEIGHTS] if self.weight_files == [_WEIGHTS] else [CONFIG, _WEIGHTS_INDEX, *self.weight_files]
        found = {name: self._weights_path(name) for name in names}
        if self.has_tokenizer:
            return found | {TOKENIZER: self.tokenizer_path}
        return found | {_PROCESSOR: self._path(_PROCESSOR, "Add it")}

    @cached_property
    def digest(self) -> str:
        """A fingerprint of the model's files, which is the same wherever they are stored."""
        return fingerprint({name: storage.checksum(path) for name, path in self.files.items()})

    @contextmanager
    def local_weights(self, name: str) -> Iterator[str]:
        with storage.local_copy(self._weights_path(name)) as path:
            yield path

    def _weights_path(self, name: str) -> str:
        return self._path(name, "Load the model with `transformers`, and give the folder that `save_pretrained` writes")

    def _document(self, name: str, remedy: str) -> dict[str, Any]:
        path = self._path(name, remedy)
        try:
            return dict(json.loads(storage.read_bytes(path)))
        except (TypeError, ValueError) as error:
            raise ScanshardError(f"{path} is not JSON. Copy or download it again.") from error

    def _path(self, name: str, remedy: str) -> str:
        if path := self._find(name):
            return path
        raise ScanshardError(f"{self.place} has no {name}. {remedy}.")

    def _find(self, name: str) -> str | None:
        if is_folder(self.place):
            return path if storage.exists(path := storage.join(self.place, name)) else None
        return _from_hub(self.place, name)


def _from_hub(model: str, name: str) -> str | None:
    from huggingface_hub import errors, try_to_load_from_cache

    repository = repository_of(model)
    try:
        with quietly():
            return hub_file(repository, name)
    except errors.RemoteEntryNotFoundError:
        return None
    except Exception as error:
        # Offline, only the index in the cache tells that the weights are in several files, and not in this one.
        is_offline = isinstance(error, errors.LocalEntryNotFoundError) and name == _WEIGHTS
        if is_offline and isinstance(try_to_load_from_cache(filename=_WEIGHTS_INDEX, **repository), str):
            return None
        raise ScanshardError(
            f"Cannot fetch {name} of {model} ({one_line(error)[:120]}). Check the name and the network, and set "
            "HF_TOKEN if the model is gated. Or download it elsewhere, and give its folder."
        ) from error


def find_transformer(name: str, weights: str | None = None) -> Transformer | None:
    """Returns None for a model of any other sort. `weights` may be a folder with a copy of a hub model's files."""
    if not (is_folder(name) or name.startswith(HUB_PREFIX)) or is_for_keras_hub(name):
        return None
    if is_folder(name) and not storage.holds_anything(name):
        raise ScanshardError(f"There is no folder {name}. Check the path, or write a hub name as hf://OWNER/MODEL.")
    if is_folder(name) and storage.exists(storage.join(name, "model.json")):
        raise ScanshardError(f"{name} is a trained model. Name a pretrained one, or a folder with a {CONFIG}.")
    found = Transformer(name, weights if weights and is_folder(weights) else name)
    family = found.config.get("model_type")
    if family in FAMILIES:
        return found
    if family or is_folder(found.place):
        known = f"Scanshard builds the transformers {', '.join(FAMILIES)}"
        raise ScanshardError(f"{found.place} has the model_type {family}, and {known}. Choose one of those.")
    return None


def is_for_keras_hub(name: str) -> bool:
    """Whether the name shows that keras-hub must load the model. Other owners' models may need it too."""
    return name.startswith((f"{HUB_PREFIX}timm/", f"{HUB_PREFIX}keras/"))
