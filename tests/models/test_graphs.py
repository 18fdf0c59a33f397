"""The ONNX graphs give what the Keras networks give."""

import subprocess
import sys

import keras
import numpy as np
import pytest

import scanshard
from scanshard.models import RECIPES, SMALL_NETWORKS, ModelSpec, open_recipe
from scanshard.models.convnet_graphs import network_graph
from scanshard.models.convnets import decoded
from scanshard.models.transformers.files import find_transformer
from scanshard.prediction.onnx_runtime import OnnxRuntime, _Graph
from scanshard.support import plugins
from scanshard.training.encoders import pretrained_embedder
from tests.planted import write_planted
from tests.support import convert, read_csv
from tests.tiny_transformers import write_roberta, write_vit


@pytest.mark.parametrize("shape", [(32, 32, 3), (137, 150, 1)])
@pytest.mark.parametrize("name", SMALL_NETWORKS)
def test_a_small_network_with_random_weights(tmp_path, name, shape):
    random, recipe = np.random.default_rng(0), RECIPES[name]
    features = plugins.resolve(recipe.builder)(ModelSpec(name, "classify", shape, 3), recipe.gives[0])
    x = decoded(features.pyramid) if features.pyramid else features.pooled
    network = keras.Model(features.inputs, keras.layers.Dense(3)(x))
    network.set_weights([own + random.normal(0, 0.3 if own.ndim == 1 else 0.01, own.shape) for own in network.weights])
    network.save(tmp_path / "model.keras")
    graph, logits = network_graph((tmp_path / "model.keras").read_bytes())
    graph.give({"logits": logits})
    images = random.random((2, *shape), np.float32)
    found = _Graph.of(graph, 1).run(images, ["logits"])["logits"]
    np.testing.assert_allclose(found, network(images), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("task", ["multilabel", "regression"])
def test_predictions_are_the_same_without_tensorflow(tmp_path, task):
    labels = write_planted(tmp_path / "in", 24, findings=task == "multilabel", number=task == "regression")
    convert("images", tmp_path / "in", tmp_path / "d", labels=labels, task=task)
    scanshard.train(tmp_path / "d", tmp_path / "m", epochs=1, size=32)
    scanshard.predict(tmp_path / "m", tmp_path / "d", tmp_path / "keras", backend="tensorflow", flips=True)
    code = (
        "import scanshard, sys; scanshard.predict('m', 'd', 'onnx', flips=True); sys.exit('tensorflow' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
    tables = [read_csv(tmp_path / name / "submission.csv") for name in ("onnx", "keras")]
    ours, theirs = ([[float(row[name]) for name in row if name != "id"] for row in table] for table in tables)
    np.testing.assert_allclose(ours, theirs, atol=1e-5, rtol=1e-5)


class Form:
    def model_dump(self, mode):
        return {}


def both_embeddings(folder, seen):
    name = str(folder)
    spec = ModelSpec(name, "classify", seen.shape[1:], 1, freeze=True)
    embedder = pretrained_embedder(open_recipe(name), spec, Form(), None, find_transformer(name))
    return OnnxRuntime().embedder(embedder)({"seen": seen})["embedding"], embedder.network()(seen)["embedding"]


@pytest.mark.parametrize("shape", [(32, 32, 3), (45, 70, 1), (11, 23, 5)])
def test_a_transformer_of_images_of_any_size(tmp_path, shape):
    images = np.random.default_rng(0).random((30, *shape), np.float32)
    np.testing.assert_allclose(*both_embeddings(write_vit(tmp_path / "vit"), images), atol=1e-4)


def test_texts_that_are_put_end_to_end_do_not_see_each_other(tmp_path):
    random = np.random.default_rng(0)
    lengths = np.append([0, 1, 16], random.integers(1, 17, 120))
    tokens = np.where(np.arange(16) < lengths[:, None], random.integers(0, 10, (len(lengths), 16)), -1)
    ours, theirs = both_embeddings(write_roberta(tmp_path / "roberta"), tokens.astype(np.int32))
    np.testing.assert_allclose(ours, theirs, atol=1e-4)
