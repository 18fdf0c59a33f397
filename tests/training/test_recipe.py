"""Weight decay, warm-up, label smoothing, mixup and the average of the weights."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import scanshard
from scanshard import ScanshardError
from scanshard.feeding.augmentation import mixed
from scanshard.fields.schema import TARGETS
from scanshard.support.config.options import TrainOptions
from scanshard.tasks import task_for
from scanshard.training.checkpoints import Checkpoints
from scanshard.training.networks import training_losses
from scanshard.training.optimizer import Optimizer, Schedule
from scanshard.training.plan import EMBEDS_ONCE
from tests.support import cli, convert, weights, write_comments
from tests.tiny_transformers import write_vit

RECIPE = {"weight_decay": 0.5, "warm_up": 0.3, "label_smoothing": 0.1, "mixup": 0.4, "ema": 0.9}
EXACT = {"epochs": 2, "batch_size": 16, "dropout": 0, "learning_rate": 1e-3, "schedule": "constant"}


def task_of(name, count):
    return task_for(TARGETS[name].model_validate({"names": list("abcd"[:count])}))


def test_the_optimiser_is_adamw_without_decay_of_biases_and_averages_what_it_reaches():
    random, models = (
        np.random.default_rng(0),
        [keras.Sequential([keras.Input([3]), keras.layers.Dense(2)]) for _ in "ab"],
    )
    start = [random.normal(size=each.shape) for each in models[0].weights]
    ours = Optimizer(models[0], 0.1, TrainOptions(weight_decay=0.3, ema=0.5))
    theirs = keras.optimizers.AdamW(0.1, 0.3)
    theirs.exclude_from_weight_decay(var_names=["bias"])
    for model in models:
        model.set_weights(start)
    average = 0
    for step in range(15):
        gradients = [tf.constant(random.normal(size=each.shape), tf.float32) for each in start]
        ours.apply(gradients, models[0].trainable_weights)
        theirs.apply(gradients, models[1].trainable_weights)
        kept = min(step / (step + 9), 0.5)
        average = kept * average + (1 - kept) * models[1].get_weights()[0]
    for own, other in zip(*(model.get_weights() for model in models), strict=True):
        np.testing.assert_allclose(own, other, atol=1e-5)
    np.testing.assert_allclose(ours.averages[0].numpy(), average, atol=1e-5)


def test_warm_up():
    assert [float(Schedule("constant", 1.0, 5, 2, 0.4)(step)) for step in range(5)] == [0.25, 0.5, 0.75, 1, 1]
    assert float(Schedule("constant", 1.0, 5, 2)(0)) == float(Schedule("cosine", 1.0, 50, 2, 0)(0)) == 1


@pytest.mark.parametrize(("name", "count", "outputs"), [("class", 4, 4), ("class", 2, 1), ("multilabel", 3, 3)])
def test_smoothed_and_mixed_losses_are_those_of_the_blended_labels(name, count, outputs):
    random = np.random.default_rng(0)
    logits, shares = random.normal(size=(5, outputs)).astype("f4"), random.random((5, 1)).astype("f4")
    pair = random.integers(0, 2 if name == "multilabel" else count, (2, 5, count if name == "multilabel" else 1))
    own, other = np.eye(count)[pair[..., 0]] if outputs == 4 else pair
    loss = keras.losses.categorical_crossentropy if outputs == 4 else keras.losses.binary_crossentropy
    expected = loss(shares * own + (1 - shares) * other, logits, from_logits=True, label_smoothing=0.2)
    packed = tf.constant(np.hstack([shares, *pair]), tf.float32)
    found = training_losses(task_of(name, count), 0.2, True)(packed, tf.constant(logits))
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_an_image_and_its_mask_are_blended_with_the_same_partner():
    masks = np.random.default_rng(0).integers(0, 2, (8, 4, 4, 1), np.uint8)
    inputs = {"pixels": masks, "window": np.tile(np.float32([[[0, 1]]]), (8, 1, 1))}
    images, packed = next(iter(mixed(tf.data.Dataset.from_tensor_slices((inputs, masks)), 1.0, 4, 0, 0).batch(8)))
    shares, own, other = np.split(packed.numpy(), [1, 17], axis=1)
    np.testing.assert_allclose(images["seen"].numpy().reshape(8, -1), shares * own + (1 - shares) * other, atol=1e-6)
    assert len(np.unique(shares)) == 8
    task, logits = task_of("labelmap", 2), tf.random.stateless_normal((8, 4, 4, 2), (0, 0))
    parts = [task.losses(each.reshape(masks.shape), logits) for each in (own, other)]
    expected = shares[:, 0] * parts[0] + (1 - shares[:, 0]) * parts[1]
    np.testing.assert_allclose(training_losses(task, None, True)(packed, logits), expected, atol=1e-6)


@pytest.fixture(scope="module")
def reference(rsna_dataset, tmp_path_factory):
    folder = tmp_path_factory.mktemp("recipe")
    return folder, scanshard.train(rsna_dataset, folder, **EXACT, **RECIPE)


def test_the_averaged_weights_are_validated_and_saved(rsna_dataset, reference, tmp_path):
    metrics = scanshard.predict(reference[0], rsna_dataset, tmp_path / "p", split="validation")
    assert metrics["log_loss"] == pytest.approx(reference[1].metrics["val_loss"], abs=1e-5)
    plain = scanshard.train(rsna_dataset, tmp_path / "m", **EXACT, **RECIPE | {"ema": None})
    assert plain.metrics["loss"] == pytest.approx(reference[1].metrics["loss"], abs=1e-6)
    assert np.abs(weights(tmp_path / "m") - weights(reference[0])).max() > 1e-4


@pytest.mark.long
def test_replicas_and_a_resume_change_nothing(rsna_dataset, reference, tmp_path):
    for _ in range(2):
        scanshard.train(rsna_dataset, tmp_path, replicas=4, loop="custom", **EXACT, **RECIPE)
        np.testing.assert_allclose(weights(tmp_path), weights(reference[0]), atol=3e-4)
        max((tmp_path / "checkpoints").glob("*.npz")).unlink()
        (tmp_path / "model.json").unlink()


@pytest.mark.slow
def test_jax_validates_what_it_saves(rsna_dataset, tmp_path):
    pytest.importorskip("jax")
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in (EXACT | RECIPE).items()]
    cli("train", rsna_dataset, tmp_path / "m", "--backend=jax", "--replicas=2", *flags)
    metrics = scanshard.predict(tmp_path / "m", rsna_dataset, tmp_path / "p", split="validation")
    assert metrics["log_loss"] == pytest.approx(
        scanshard.open_ensemble(tmp_path / "m")[0].card.metrics["val_loss"], abs=1e-5
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mixup": 0.2}, "blends 2-D images"),
        ({"encoder_rate": 1e-5}, "pretrained backbone"),
        ({"warm_up": 0.1, "schedule": "ramp"}, "warm-up of its own"),
    ],
)
def test_what_would_be_ignored_is_refused(tmp_path, options, message):
    write_comments(tmp_path / "in.csv", 20)
    convert("text", tmp_path / "in.csv", tmp_path / "d", tokenizer="fit")
    with pytest.raises(ScanshardError, match=message):
        scanshard.train(tmp_path / "d", tmp_path / "m", **options)


def test_a_frozen_run_of_the_first_release_goes_on_with_its_augmentation(rsna_dataset, tmp_path, said):
    options = {"model": write_vit(tmp_path / "vit"), "freeze": True, "schedule": "constant"}
    scanshard.train(rsna_dataset, tmp_path / "m", augment=True, epochs=1, **options)
    checkpoints = Checkpoints(str(tmp_path / "m/checkpoints"))
    checkpoint = checkpoints.latest()
    for name in (EMBEDS_ONCE, "mixup"):  # that release knew neither
        del checkpoint.progress.identity[name]
    checkpoints.save(checkpoint)
    with pytest.raises(ScanshardError, match="another mixup"):
        scanshard.train(rsna_dataset, tmp_path / "m", epochs=2, mixup=0.2, **options)
    assert scanshard.train(rsna_dataset, tmp_path / "m", epochs=2, **options).options["augment"]
    assert "Resuming from step 5" in said()
