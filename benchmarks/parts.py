"""The bare parts of a feature, on their libraries alone: `python benchmarks/parts.py PART:ARGUMENT ...`.

Nothing is checked, split, indexed or resumed. Files are handled on all cores, and models run on made-up batches.
"""

import io
import json
import math
import os
import sys
import zlib
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from isal import igzip, isal_zlib

BATCH = 16


def _on_all_cores(work: Callable[[Path], object], paths: list[Path]) -> None:
    with ProcessPoolExecutor() as pool:
        list(pool.map(work, paths, chunksize=len(paths) // 50 + 1))


def _decoded(path: Path) -> bytes:
    if path.suffix == ".dcm":
        import pydicom

        return pydicom.dcmread(path).pixel_array.tobytes()
    if path.name.endswith(".nii.gz"):
        import nibabel

        return np.asarray(nibabel.load(path).dataobj).tobytes()
    if path.suffix in (".svs", ".tiff"):
        import tifffile

        return tifffile.imread(path, maxworkers=1).tobytes()
    if path.suffix == ".png":
        import imagecodecs

        return imagecodecs.png_decode(path.read_bytes()).tobytes()
    if path.name == "texts.csv":
        import tokenizers

        lines = path.read_text().splitlines()
        words = {word: number for number, word in enumerate({"[UNK]"}.union(*map(str.split, lines)))}
        tokenizer = tokenizers.Tokenizer(tokenizers.models.WordPiece(words))
        tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
        compiled = tokenizer.compile()
        return b"".join(np.array(compiled.encode(line).ids).tobytes() for line in lines)
    return igzip.decompress(path.read_bytes()) if path.name.endswith(".tfrec.gz") else path.read_bytes()


def _decode(path: Path) -> None:
    _decoded(path)


def _convert(path: Path) -> None:
    Path(f"part-{os.getpid()}").write_bytes(isal_zlib.compress(_decoded(path), 2))


def _export(path: Path) -> None:
    Path(f"part-{os.getpid()}").write_bytes(zlib.compress(_decoded(path), 1))


def _header(path: Path) -> None:
    import pydicom

    pydicom.dcmread(path, stop_before_pixels=True)


def _files(folder: str, pattern: str = "*") -> list[Path]:
    return [path for path in Path(folder).resolve().rglob(pattern) if path.is_file() and ".scanshard" not in path.parts]


def index(dataset: str, split: str = "") -> Any:
    import pyarrow.parquet

    return pyarrow.parquet.read_table(f"{dataset}/index.parquet", filters=[("split", "=", split)] if split else None)


@cache
def _network(model: str) -> Any:
    import keras

    return keras.saving.load_model(f"{model}/model.keras", compile=False)


def _batch(shape: Any, size: int) -> np.ndarray:
    return np.ones((size, *shape[1:]), np.int32 if len(shape) == 2 else np.float32)


def _run(model: str, count_for: Callable[[Any], int]) -> None:
    if model.endswith("package"):
        import onnxruntime

        session = onnxruntime.InferenceSession(next(Path(model).rglob("*.onnx")))
        shape, predict = session.get_inputs()[0].shape, lambda batch: session.run(None, {"input": batch})
    else:
        shape, predict = _network(model).input_shape, _network(model).predict_on_batch
    size = 2 if len(shape) == 5 else BATCH
    for _ in range(math.ceil(count_for(shape) / size)):
        predict(_batch(shape, size))


def forward(model: str, dataset: str, split: str = "") -> None:
    rows = index(dataset, split)

    def count_for(shape: Any) -> int:
        if len(shape) < 5 or split:
            return len(rows)
        sides = (rows[name][0].as_py() for name in ("case_depth", "height", "width"))
        windows = (math.ceil(2 * max(side - own, 0) / own) + 1 for side, own in zip(sides, shape[1:], strict=False))
        return len(rows["case"].unique()) * math.prod(windows)

    _run(model, count_for)


def steps(model: str) -> None:
    card, network = json.loads(Path(model, "model.json").read_text()), _network(model)
    network.compile("adam", "mse", jit_compile=False)
    batch = _batch(network.input_shape, card["options"]["batch_size"])
    target = np.zeros((len(batch), *network.output_shape[1:]), np.float32)
    for _ in range(card["steps"]):
        network.train_on_batch(batch, target)


def onnx(model: str) -> None:
    network = _network(model)
    network(_batch(network.input_shape, 1))
    network.export("part.onnx", format="onnx")


def text(table: str) -> None:
    """DistilBERT's products of matrices, for as many tokens as it makes of the table."""
    import tokenizers
    from huggingface_hub import hf_hub_download

    tokenizer = tokenizers.Tokenizer.from_file(hf_hub_download("distilbert/distilbert-base-uncased", "tokenizer.json"))
    tokens = len(tokenizer.compile().encode(Path(table).read_text(), truncation=None).ids)
    weights = np.ones((6, 768, 12 * 768), np.float32)
    for _ in range(math.ceil(tokens / 256)):
        np.ones((256, 768), np.float32) @ weights


def scores(table: str) -> None:
    import pyarrow.csv
    from sklearn.metrics import classification_report

    rows = pyarrow.csv.read_csv(table).drop_null()
    classification_report(rows["truth"].to_pylist(), rows["label"].to_pylist(), zero_division=0)


def _overlay(path: Path) -> None:
    from PIL import Image

    Image.open(path).save(io.BytesIO(), "PNG", compress_level=1)


def charts() -> None:
    from matplotlib.figure import Figure

    for _ in range(3):
        figure = Figure()
        figure.subplots().plot(range(20))
        figure.savefig(io.BytesIO(), format="svg")


PARTS: dict[str, Callable[..., object]] = {
    "headers": lambda folder: _on_all_cores(_header, _files(folder, "*.dcm")),
    "decode": lambda folder: _on_all_cores(_decode, _files(folder)),
    "files": lambda folder: _on_all_cores(_convert, _files(folder)),
    "shards": lambda dataset, split="": _on_all_cores(_decode, _files(dataset, f"{split}*.tfrec.gz")),
    "export": lambda dataset: _on_all_cores(_export, _files(dataset, "*.tfrec.gz")),
    "overlays": lambda out: _on_all_cores(_overlay, _files(out, "slides/*.png")),
    "explain": lambda model: _run(model, lambda _: 12 * 82),  # the images that are shown, and the covers of each
    **{part.__name__: part for part in (index, forward, steps, onnx, text, scores, charts)},
}

if __name__ == "__main__":
    os.environ |= {"ORT_DISABLE_TELEMETRY": "1", "TF_ENABLE_ONEDNN_OPTS": "1", "JAX_PLATFORMS": "cpu"}
    for name, *arguments in (part.split(":") for part in sys.argv[1:]):
        PARTS[name](*arguments)
