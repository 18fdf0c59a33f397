"""Each built-in model as a TPU needs it, and the pretrained backbones."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras.src.utils import naming

import scanshard
from scanshard import ScanshardError
from scanshard.commands.synthetic.slides import write_hubmap
from scanshard.models import APPLICATIONS, ModelSpec
from scanshard.support.config.options import DeviceOptions
from scanshard.training import devices, networks
from scanshard.training.networks import set_precision
from tests.support import built_network, convert, noise, write_comments

FAMILIES = ["vgg16", "xception", "densenet121", "efficientnetb0", "resnet50"]


@pytest.fixture(scope="module")
def datasets(rsna_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("kinds")
    convert("rsna", rsna_folder, folder / "classify", validation=0.25)
    write_hubmap(str(folder / "slides"), slides=2, height=200, width=200)
    convert("hubmap", folder / "slides", folder / "segment", tile=40, tiles="all")
    convert("text", write_comments(folder / "comments.csv"), folder / "text", tokenizer="fit", max_tokens=12)
    return folder


def cases():
    yield from (("bilstm-small", "text", "fit"), pytest.param("bilstm", "text", "custom", marks=pytest.mark.slow))
    yield from (("cnn", "classify", loop) for loop in ("fit", "custom"))
    yield from (("rsna-cnn", "classify", "custom"), ("unet", "segment", "fit"))
    yield from (pytest.param(name, "classify", "custom", marks=pytest.mark.slow) for name in FAMILIES)
    yield from (pytest.param(name, "segment", "fit", marks=pytest.mark.slow) for name in FAMILIES)


@pytest.mark.long
@pytest.mark.parametrize(("model", "data", "loop"), list(cases()))
def test_steps_compile_under_xla_in_bfloat16_with_static_shapes_and_are_traced_once(
    datasets, tmp_path, monkeypatch, model, data, loop
):
    traces, named_outputs = [], networks.Plain.named_outputs

    def watched(self, seen, training=False):
        found = named_outputs(self, seen, training)
        if tf.compat.v1.get_default_graph().name != "scratch_graph" and not tf.executing_eagerly():
            inner = {layer.compute_dtype for layer in self.network._flatten_layers() if layer.weights}
            in_xla = tf.__internal__.get_enclosing_xla_context() is not None
            traces.append(
                (type(self).__name__, seen.shape.is_fully_defined(), in_xla, "bfloat16" in inner, found["logits"].dtype)
            )
        return found

    monkeypatch.setattr(networks.Plain, "named_outputs", watched)
    device = {"xla": True, "precision": "bfloat16", "batch_size": 16}
    options = {"weights": "none", "size": 72 if model == "xception" else 32} if model in APPLICATIONS else {}
    card = scanshard.train(datasets / data, tmp_path / "m", model=model, epochs=2, loop=loop, **options, **device)
    scanshard.predict(tmp_path / "m", datasets / data, tmp_path / "p", split="all", **device)
    assert np.isfinite(card.metrics["val_loss"])
    assert traces == [(name, True, True, True, tf.float32) for name in ("Learner", "Scorer", "Predictor")]
    assert {layer.compute_dtype for layer in keras.saving.load_model(tmp_path / "m/model.keras").layers} == {"float32"}


def test_xla_in_bfloat16_agrees_with_float32():
    """TensorFlow 2.22's own CPU fusions give garbage for this stack of layers."""
    backend = devices.start(DeviceOptions(xla=True, precision="bfloat16"))
    stack = [keras.layers.Conv2D(64, 3, padding="same", activation="relu") for _ in range(4)]
    network = keras.Sequential(
        [keras.Input((16, 16, 64)), *stack[:2], keras.layers.MaxPooling2D(), *stack[2:], keras.layers.Identity()]
    )
    batch = noise((25, 16, 16, 64), high=100).astype(np.float32) / 100
    expected = network(batch).numpy()
    set_precision(network, "mixed_bfloat16")
    np.testing.assert_allclose(backend.forward(network)(batch), expected, atol=0.02)


@pytest.mark.parametrize("name", FAMILIES)
def test_each_backbone_gets_its_own_input_scaling_and_fits_a_unet(name):
    network = built_network(ModelSpec(name, "segment", (75, 75, 3), 1, weights="none"))
    image = noise((1, 75, 75, 3), high=256).astype(np.float32)
    module = getattr(keras.applications, name if name == "vgg16" else name.rstrip("b0123456789"))
    scaled = keras.Model(network.input, network.get_layer("scaled").output)(image / 255)
    np.testing.assert_allclose(scaled, module.preprocess_input(image.copy()), atol=1e-3)
    assert network.output_shape == (None, 75, 75, 1)
    assert len(network.get_layer("encoder").outputs) == 5


@pytest.mark.long
@pytest.mark.parametrize("freeze", [True, False])
def test_weights_from_a_file_are_frozen_or_fine_tuned(datasets, tmp_path, freeze):
    source = keras.applications.VGG16(include_top=False, weights=None)
    source.save_weights(tmp_path / "vgg.weights.h5")
    options = {
        "model": "vgg16",
        "weights": tmp_path / "vgg.weights.h5",
        "freeze": freeze,
        "epochs": 1,
        "batch_size": 36,
    }
    scanshard.train(datasets / "classify", tmp_path / "m", **options)
    moved = np.abs(keras.saving.load_model(tmp_path / "m/model.keras").get_weights()[0] - source.get_weights()[0]).max()
    assert moved == 0 if freeze else 0 < moved < 1e-3

    keras.applications.VGG16(include_top=False, weights=None).save_weights(tmp_path / "vgg.weights.h5")
    with pytest.raises(ScanshardError, match="a run with another weights file"):
        scanshard.train(datasets / "classify", tmp_path / "m", **options)


def test_efficientnets_imagenet_file_equals_its_download(tmp_path, monkeypatch):
    source = keras.applications.EfficientNetB0(include_top=False, weights=None)
    source.layers[2].set_weights([np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225]), np.array(0)])
    source.save_weights(tmp_path / "b0.weights.h5")
    monkeypatch.setattr("keras.src.utils.file_utils.get_file", lambda *_, **__: str(tmp_path / "b0.weights.h5"))
    image, stems = noise((1, 32, 32, 3), high=256).astype(np.float32), []
    for weights in ("imagenet", str(tmp_path / "b0.weights.h5")):
        encoder = built_network(ModelSpec("efficientnet", "classify", (32, 32, 3), 1, weights=weights)).get_layer(
            "efficientnetb0"
        )
        stems.append(keras.Model(encoder.input, encoder.get_layer("stem_conv").output)(image))
    np.testing.assert_allclose(*stems, atol=1e-4)


def test_weights_that_cannot_be_had(datasets, tmp_path, monkeypatch):
    def offline(*_, **__):
        raise Exception("URL fetch failure")

    monkeypatch.setattr("keras.src.utils.file_utils.get_file", offline)
    (tmp_path / "bad.weights.h5").write_text("no")
    for options, message in (
        ({"model": "vgg16"}, "Cannot load the weights 'imagenet'"),
        ({"model": "vgg16", "weights": tmp_path / "bad.weights.h5"}, "bad.weights.h5"),
        ({"model": "xception", "weights": "none"}, "Raise --size"),
        ({"model": "unet"}, "does not take labelled images"),
    ):
        with pytest.raises(ScanshardError, match=message):
            scanshard.train(datasets / "classify", tmp_path / "m", **options)


@pytest.mark.parametrize("model", ["cnn", "rsna-cnn"])
def test_a_model_from_another_process_gives_its_embedding(model):
    naming.reset_uids()
    network = built_network(ModelSpec(model, "classify", (16, 16, 1), 1))
    naming.reset_uids()
    found = networks.with_embedding(network, "exam")(np.ones((2, 16, 16, 1)))
    assert found["embedding"].shape == (2, 257)
    np.testing.assert_array_equal(found["embedding"][:, :1], found["logits"])
