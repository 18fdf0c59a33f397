"""Small transformers with random weights, in folders as the `transformers` library saves them."""

import json

import numpy as np
import pyarrow.parquet as pq
from safetensors.numpy import save_file

WIDTH = 32
PROCESSOR = {"image_mean": [0.5, 0.4, 0.3], "image_std": [0.2, 0.25, 0.3], "size": {"height": 32, "width": 32}}
# As in XLM-RoBERTa's vocabulary, token 0 opens a text and is no padding.
WORDS = ["<s>", "<pad>", "</s>", "[UNK]", "awful", "the", "page", "edit", "Source", "please", "why"]


def embeddings_in(folder):
    rows = pq.read_table(folder).sort_by("id").to_pydict()
    return dict(zip(rows["id"], map(np.array, rows["embedding"]), strict=True))


def write_model(folder, config, shapes, dense, norms, seed):
    random, arrays = np.random.default_rng(seed), {}
    for name, shape in shapes.items():
        arrays[name] = random.normal(0, 0.1 if "projection" in name or "position" in name else 1, shape)
    for name in dense:
        arrays |= {f"{name}.weight": random.normal(0, 0.15, (WIDTH, WIDTH)), f"{name}.bias": np.zeros(WIDTH)}
    for name in norms:
        arrays |= {f"{name}.weight": random.normal(1, 0.1, WIDTH), f"{name}.bias": random.normal(0, 0.1, WIDTH)}
    folder.mkdir(parents=True)
    save_file(
        {f"base.{name}": array.astype(np.float32) for name, array in arrays.items()}, folder / "model.safetensors"
    )
    sizes = {"hidden_size": WIDTH, "intermediate_size": WIDTH, "num_hidden_layers": 1, "num_attention_heads": 2}
    (folder / "config.json").write_text(json.dumps(sizes | config))
    return folder


def in_block(attention, *others):
    names = [*(f"attention.{attention}.{part}" for part in ("query", "key", "value")), *others] if attention else others
    return [f"encoder.layer.0.{name}" for name in names]


def write_vit(folder, seed=0):
    shapes = {
        "embeddings.cls_token": (1, 1, WIDTH),
        "embeddings.position_embeddings": (1, 17, WIDTH),
        "embeddings.patch_embeddings.projection.weight": (WIDTH, 3, 8, 8),
        "embeddings.patch_embeddings.projection.bias": (WIDTH,),
    }
    dense = in_block("attention", "attention.output.dense", "intermediate.dense", "output.dense")
    norms = [*in_block(None, "layernorm_before", "layernorm_after"), "layernorm"]
    write_model(folder, {"model_type": "vit", "image_size": 32, "patch_size": 8}, shapes, dense, norms, seed)
    (folder / "preprocessor_config.json").write_text(json.dumps(PROCESSOR))
    return folder


def write_roberta(folder, seed=0):
    import tokenizers

    shapes = {
        "embeddings.word_embeddings.weight": (len(WORDS), WIDTH),
        "embeddings.position_embeddings.weight": (42, WIDTH),
        "embeddings.token_type_embeddings.weight": (1, WIDTH),
    }
    dense = in_block("self", "attention.output.dense", "intermediate.dense", "output.dense")
    norms = [*in_block(None, "attention.output.LayerNorm", "output.LayerNorm"), "embeddings.LayerNorm"]
    config = {"model_type": "xlm-roberta", "vocab_size": len(WORDS), "max_position_embeddings": 42}
    write_model(folder, config | {"type_vocab_size": 1, "hidden_dropout_prob": 0.1}, shapes, dense, norms, seed)
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordPiece({word: at for at, word in enumerate(WORDS)}))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
    around = {"type": "BertProcessing", "cls": ["<s>", 0], "sep": ["</s>", 2]}
    (folder / "tokenizer.json").write_text(json.dumps(json.loads(tokenizer.to_str()) | {"post_processor": around}))
    return folder
