"""The families of transformers that Scanshard can build: their sizes, and what their weights are called."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal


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
