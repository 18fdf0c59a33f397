"""`embed` against the `transformers` library, from files to vectors."""

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from PIL import Image

import scanshard
from tests.slide_support import tissue
from tests.support import ROOT, write_csv
from tests.tiny_transformers import PROCESSOR, embeddings_in

pytestmark = [pytest.mark.slow, pytest.mark.hub]

TEXTS = ["Ciao, è un commento.", "Bu bir YORUM değil", "a", "¿Por qué? " * 40, "Это 漢字 😀  and\nmore"]
SMALL = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
PICTURES = SMALL | {"image_size": 56, "patch_size": 7}
WORDS = SMALL | {"intermediate_size": 48, "vocab_size": 30522}


def assert_equal_to_the_library(folder, job, side=None):
    """The model of `job` embeds `TEXTS`, or else pictures of this side."""
    packages = [f"{sys.prefix}/transformers", f"{sys.prefix}/torch"]
    if not all(map(os.path.isdir, packages)):
        pytest.skip("needs PyTorch and transformers, which `make test-slow` installs")
    (folder / "in").mkdir()
    if side:
        job["images"] = [str(folder / f"in/{seed}.png") for seed in range(3)]
        for seed, path in enumerate(job["images"]):
            Image.fromarray(tissue(side, side, seed)).save(path)
    else:
        write_csv(folder / "in/texts.csv", [["id", "text"], *enumerate(TEXTS)])
        job |= {"texts": TEXTS, "length": 24}
    (folder / "jobs.json").write_text(json.dumps([job | {"out": str(folder / "expected.npy")}]))
    command = [sys.executable, ROOT / "tests/transformers_oracle.py", folder / "jobs.json"]
    done = subprocess.run(command, env=os.environ | {"PYTHONPATH": ":".join(packages)}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]

    name = job["model"] if "config" in job else f"hf://{job['model']}"
    scanshard.embed(name, folder / "in", folder / "out", **{"size": side} if side else {"max_tokens": 24})
    found, expected = np.stack(list(embeddings_in(folder / "out").values())), np.load(folder / "expected.npy")
    print(f"{name} {side}: at most {np.abs(found - expected).max():.1e} apart, in values of {expected.std():.2f}")
    np.testing.assert_allclose(found, expected, atol=2e-4)


@pytest.mark.parametrize(
    ("name", "side"),
    [
        ("facebook/dinov2-small", 126),
        ("facebook/dinov2-small", 224),
        ("google/vit-base-patch16-224", 224),
        ("google/vit-base-patch16-224", 128),
        ("distilbert/distilbert-base-uncased", None),
        ("FacebookAI/xlm-roberta-base", None),
        ("FacebookAI/roberta-base", None),
        ("google-bert/bert-base-multilingual-cased", None),
        ("sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2", None),
    ],
)
def test_hub_models(tmp_path, name, side):
    assert_equal_to_the_library(tmp_path, {"model": name}, side)


@pytest.mark.parametrize(
    ("job", "side"),
    [
        ({"config": PICTURES | {"model_type": "dinov2", "use_swiglu_ffn": True}, "dtype": "bfloat16"}, 84),
        ({"config": PICTURES | {"model_type": "dinov2_with_registers"}, "saving": {"max_shard_size": "50KB"}}, 35),
        ({"config": PICTURES | {"model_type": "vit", "qkv_bias": False, "hidden_act": "gelu_new"}}, 56),
        ({"config": WORDS | {"model_type": "camembert", "hidden_act": "relu"}, "dtype": "float16"}, None),
    ],
)
def test_variants_that_the_library_saved_to_a_folder(tmp_path, job, side):
    (folder := tmp_path / "model").mkdir()
    (folder / "preprocessor_config.json").write_text(json.dumps(PROCESSOR))
    tokenizer = "distilbert/distilbert-base-uncased"
    shutil.copy(hf_hub_download(tokenizer, "tokenizer.json"), folder)
    assert_equal_to_the_library(tmp_path, job | {"model": str(folder), "tokenizer": tokenizer}, side)
