"""Pretrained transformers under every task. `test_transformers_oracle.py` holds them equal to the library's."""

import json
import shutil

import keras
import numpy as np
import pytest

import scanshard
from scanshard import ScanshardError
from tests.planted import write_planted
from tests.slide_support import square, tissue, write_geojson, write_slide
from tests.support import cli, convert, probabilities, write_comments, write_csv
from tests.tiny_transformers import embeddings_in, write_roberta, write_vit


@pytest.fixture(scope="module")
def vit(tmp_path_factory):
    return write_vit(tmp_path_factory.mktemp("models") / "vit")


@pytest.fixture(scope="module")
def roberta(tmp_path_factory):
    return write_roberta(tmp_path_factory.mktemp("models") / "roberta")


@pytest.fixture(scope="module")
def pictures(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pictures")
    convert("images", folder / "in", folder / "d", labels=write_planted(folder / "in", 40), task="multilabel")
    return folder / "d"


@pytest.fixture(scope="module")
def comments(tmp_path_factory):
    folder = tmp_path_factory.mktemp("comments")
    write_comments(folder / "in.csv", 160)
    convert("text", folder / "in.csv", folder / "d", tokenizer="fit", max_tokens=24)
    return folder / "d"


def encoder_weights(model):
    return keras.saving.load_model(model / "model.keras").get_layer("encoder").get_weights()


def test_a_frozen_encoder_runs_once_and_the_saved_model_gives_what_its_head_gave(pictures, vit, tmp_path, said):
    card = scanshard.train(pictures, tmp_path / "m", model=vit, freeze=True, epochs=3)
    assert (card.format_version, card.preprocessing.shape, card.options["augment"]) == (3, (32, 32, 1), False)
    metrics = scanshard.predict(tmp_path / "m", pictures, tmp_path / "p", precision="float32")
    assert "need not run" not in said()
    assert metrics["log_loss"] == pytest.approx(card.metrics["val_loss"], abs=1e-4)
    scanshard.train(pictures, tmp_path / "m", model=shutil.copytree(vit, tmp_path / "moved"), freeze=True, epochs=5)
    assert said().count("Embedding 40 records") == 1
    assert "Resuming from step 6" in said()
    with pytest.raises(ScanshardError, match="a run with another model"):
        scanshard.train(pictures, tmp_path / "m", model=write_vit(tmp_path / "other", 1), freeze=True, epochs=5)


def test_pretrained_layers_learn_at_their_own_rate(pictures, vit, tmp_path, said):
    scanshard.train(pictures, tmp_path / "frozen", model=vit, freeze=True, augment=True, epochs=1, size=20)
    scanshard.train(pictures, tmp_path / "tuned", model=vit, epochs=2, size=20, schedule="constant", batch_size=32)
    assert "Embedding" not in said()
    pairs = zip(encoder_weights(tmp_path / "frozen"), encoder_weights(tmp_path / "tuned"), strict=True)
    # The head starts at 0, so of two steps only the second reaches the encoder. Adam's step is near its rate.
    assert 1e-5 < max(np.abs(before - after).max() for before, after in pairs) < 2.1e-5


@pytest.mark.long
def test_masks_of_any_size_through_the_light_decoder(vit, tmp_path):
    for seed in range(4):
        pixels = tissue(100, 100, seed)
        pixels[10:60, 20:70] //= 4
        write_slide(tmp_path / f"in/{seed}.tif", pixels)
        write_geojson(tmp_path / f"in/{seed}.geojson", ("Tumor", square(20, 10, 70, 60)))
    convert("slides", tmp_path / "in", tmp_path / "d", tile=50, tiles="all")
    scanshard.train(tmp_path / "d", tmp_path / "m", model=vit, freeze=True, epochs=25, batch_size=4, augment=False)
    assert scanshard.predict(tmp_path / "m", tmp_path / "d", tmp_path / "p")["dice"] > 0.85


@pytest.mark.long
@pytest.mark.parametrize("options", [{"freeze": True}, {"encoder_rate": 1e-3, "precision": "bfloat16"}])
def test_text_is_tokenised_again_with_the_models_own_tokenizer(comments, roberta, tmp_path, options):
    scanshard.train(comments, tmp_path / "m", model=roberta, epochs=12, **options)
    assert (tmp_path / "m/tokenizer.json").read_bytes() == (roberta / "tokenizer.json").read_bytes()
    assert scanshard.predict(tmp_path / "m", comments, tmp_path / "p")["auc"] > 0.95
    scanshard.predict(tmp_path / "m", comments.with_name("in.csv"), tmp_path / "raw", split="all")
    stored, raw = probabilities(tmp_path / "p"), probabilities(tmp_path / "raw")
    assert {id: raw[id] for id in stored} == pytest.approx(stored, abs=1e-5)


@pytest.mark.parametrize(("backend", "text"), [("jax", False), ("jax", True), ("tensorflow", False)])
@pytest.mark.slow
def test_fine_tuning_as_on_a_tpu(pictures, comments, vit, roberta, tmp_path, backend, text):
    dataset, model = (comments, roberta) if text else (pictures, vit)
    flags = [f"--backend={backend}", "--replicas=4", "--precision=bfloat16", "--xla", "--steps-per-execution=2"]
    cli("train", dataset, tmp_path / "m", "--model", model, "--epochs=2", "--ema=0.9", "--weight-decay=0.1", *flags)
    expected = scanshard.open_ensemble(tmp_path / "m")[0].card.metrics["val_loss"]
    assert scanshard.predict(tmp_path / "m", dataset, tmp_path / "p")["log_loss"] == pytest.approx(expected, abs=0.01)


def test_padding_changes_nothing_and_a_long_text_keeps_its_closing_token(roberta, tmp_path, said):
    write_csv(tmp_path / "in.csv", [["id", "text"], ["short", "the page why"], ["long", "the page why awful edit"]])
    for length in (5, 100):
        scanshard.embed(roberta, tmp_path / "in.csv", tmp_path / str(length), max_tokens=length)
    cut, padded = embeddings_in(tmp_path / "5"), embeddings_in(tmp_path / "100")
    for found in (cut["long"], padded["short"]):
        np.testing.assert_allclose(found, cut["short"], atol=1e-5)
    assert np.abs(padded["long"] - cut["long"]).max() > 0.05
    assert "reads only the first 40 tokens" in said()


def edited(**changes):
    def edit(folder):
        (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))

    return edit


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (shutil.rmtree, "There is no folder .*hf://OWNER/MODEL"),
        (lambda folder: (folder / "model.safetensors").unlink(), "has no model.safetensors.*save_pretrained"),
        (lambda folder: (folder / "model.safetensors").write_bytes(b"version 1"), "is damaged"),
        (lambda folder: (folder / "preprocessor_config.json").unlink(), "how pixels are scaled"),
        (lambda folder: (folder / "config.json").write_text("<html>"), "is not JSON"),
        (edited(model_type="swin"), "model_type swin, and Scanshard builds the transformers vit"),
        (edited(hidden_act="silu"), "its hidden_act is silu"),
        (edited(num_hidden_layers=2), "needs encoder.layer.1.* and the weights lack it"),
        (edited(patch_size=4), "have the shape"),
    ],
)
def test_a_folder_that_cannot_be_built_is_refused(pictures, tmp_path, spoil, message):
    spoil(write_vit(tmp_path / "vit"))
    with pytest.raises(ScanshardError, match=message):
        scanshard.train(pictures, tmp_path / "m", model=tmp_path / "vit")


def test_a_model_of_the_other_input_is_refused(pictures, comments, vit, roberta, tmp_path):
    for dataset, model in ((pictures, roberta), (comments, vit)):
        with pytest.raises(ScanshardError, match="does not take"):
            scanshard.train(dataset, tmp_path / "m", model=model)
        with pytest.raises(ScanshardError, match="has none"):
            scanshard.embed(model, dataset, tmp_path / "e")


def test_predicting_the_training_data_takes_its_stored_embeddings(vit, tmp_path, said):
    for number in range(6):
        write_slide(tmp_path / f"in/s{number}.tiff", tissue(96, 128, seed=number))
    labels = write_csv(tmp_path / "labels.csv", [("slide", "label"), *((f"s{at}", at % 2) for at in range(6))])
    convert("slides", tmp_path / "in", data := tmp_path / "d", labels=labels, tile=32, validation=0.34)
    scanshard.train(data, model := tmp_path / "m", model=str(vit), freeze=True, epochs=2)
    scanshard.predict(model, data, tmp_path / "stored")
    assert said().count("need not run") == 1
    convert("slides", tmp_path / "in", tmp_path / "other", labels=labels, tile=32, overlap=8, validation=0.34)
    scanshard.predict(model, tmp_path / "other", tmp_path / "of-other")
    shutil.rmtree(model / "embeddings")
    scanshard.predict(model, data, tmp_path / "run")
    assert said().count("need not run") == 1
    assert probabilities(tmp_path / "stored") == pytest.approx(probabilities(tmp_path / "run"), abs=1e-5)
    assert len(list((tmp_path / "stored/slides").glob("*.png"))) == 2
