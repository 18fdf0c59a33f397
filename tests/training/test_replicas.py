"""One result whatever the loop, the backend and the count of replicas or hosts."""

import json
from importlib.util import find_spec
from unittest import mock

import numpy as np
import pytest
import tensorflow as tf

import scanshard
from scanshard import ScanshardError
from scanshard.support.config.options import DeviceOptions
from scanshard.training import devices
from tests.support import (
    cli,
    convert,
    probabilities,
    read_csv,
    weights,
    write_scans,
)

needs_jax = pytest.mark.skipif(not find_spec("jax"), reason="needs the jax extra")
EXACT = {"epochs": 2, "batch_size": 16, "dropout": 0, "learning_rate": 1e-3}


@pytest.fixture(scope="module")
def reference(rsna_dataset, tmp_path_factory):
    folder = tmp_path_factory.mktemp("reference")
    scanshard.train(rsna_dataset, folder, **EXACT)
    return folder


@pytest.fixture(scope="module")
def thirteen(tmp_path_factory):
    folder = tmp_path_factory.mktemp("thirteen")
    convert("dicom", folder / "in", folder / "dataset", labels=write_scans(folder / "in", 13, 1), validation=0)
    return folder / "dataset"


def history(folder, column):
    return [float(row[column]) for row in read_csv(folder / "history.csv")]


@pytest.mark.long
@pytest.mark.parametrize(
    "options",
    [
        {"replicas": 8},
        {"loop": "custom"},
        {"loop": "custom", "replicas": 2, "steps_per_execution": 3, "xla": True},
        {"steps_per_execution": 7},
        {"replicas": 8, "steps_per_execution": 2},
    ],
    ids=str,
)
def test_loops_and_replicas_reach_the_same_weights(reference, rsna_dataset, tmp_path, options):
    scanshard.train(rsna_dataset, tmp_path, **EXACT, **options)
    np.testing.assert_allclose(weights(tmp_path), weights(reference), atol=1e-4, rtol=0)
    for column in ("step", "loss", "val_loss", "learning_rate"):
        assert history(tmp_path, column) == pytest.approx(history(reference, column), abs=1e-4)


@pytest.mark.long
def test_batch_normalisation_equals_one_replicas(rsna_dataset, tmp_path):
    for name, options in {"one": {}, "eight": {"replicas": 8, "loop": "custom"}}.items():
        scanshard.train(rsna_dataset, tmp_path / name, model="tests.custom_model:with_batch_norm", **EXACT, **options)
    np.testing.assert_allclose(weights(tmp_path / "eight"), weights(tmp_path / "one"), atol=1e-4, rtol=0)


@pytest.mark.long
@pytest.mark.parametrize("backend", ["tensorflow", pytest.param("jax", marks=needs_jax)])
def test_thirteen_examples_on_eight_replicas(reference, thirteen, tmp_path, backend):
    expected = scanshard.predict(reference, thirteen, tmp_path / "one")
    if backend == "jax":
        cli("predict", reference, thirteen, tmp_path / "eight", "--replicas", 8, "--batch-size", 8, "--backend", "jax")
    else:
        scanshard.predict(reference, thirteen, tmp_path / "eight", replicas=8, batch_size=8)
    assert len(read_csv(tmp_path / "eight/predictions.csv")) == expected["records"] == 13
    assert probabilities(tmp_path / "eight") == pytest.approx(probabilities(tmp_path / "one"), abs=1e-5)
    found = json.loads((tmp_path / "eight/metrics.json").read_text())
    assert found.pop("confusion_matrix") == expected.pop("confusion_matrix")
    for name in ("auc", "accuracy", "log_loss", "records"):
        assert found[name] == pytest.approx(expected[name], abs=1e-5)


@pytest.mark.long
@needs_jax
def test_jax_trains_alike_on_one_and_eight_replicas_and_tensorflow_predicts_with_it(rsna_dataset, tmp_path):
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in EXACT.items()]
    cli("train", rsna_dataset, tmp_path / "one", "--backend", "jax", *flags)
    done = cli(
        "train",
        rsna_dataset,
        tmp_path / "eight",
        "--backend=jax",
        "--replicas=8",
        "--steps-per-execution=5",
        "--profile",
        *flags,
    )
    assert "Running jax on 8 CPU replicas" in done.stderr
    assert list(tmp_path.glob("eight/logs/plugins/profile/*/*.xplane.pb"))
    np.testing.assert_allclose(weights(tmp_path / "eight"), weights(tmp_path / "one"), atol=1e-4, rtol=0)
    metrics = scanshard.predict(tmp_path / "eight", rsna_dataset, tmp_path / "p", split="validation")
    assert metrics["log_loss"] == pytest.approx(history(tmp_path / "eight", "val_loss")[-1], abs=1e-4)


@pytest.mark.parametrize(("asked", "used"), [(20, 16), (1000, 72)])
def test_an_impossible_batch_size_is_adjusted_aloud(rsna_dataset, tmp_path, said, asked, used):
    card = scanshard.train(
        rsna_dataset, tmp_path, replicas=8, batch_size=asked, epochs=1, model="tests.custom_model:blind"
    )
    assert card.options["batch_size"] == used
    assert f"batch size of {used}, not {asked}" in said()


@pytest.mark.parametrize(
    ("variables", "files", "expected"),
    [
        ({}, [], "cpu"),
        ({"TPU_NAME": "local"}, [], "tpu"),
        ({}, ["/dev/accel0"], "tpu"),
        ({}, ["/dev/nvidia0"], "gpu"),
        ({"CUDA_VISIBLE_DEVICES": ""}, ["/dev/nvidia0"], "cpu"),
    ],
)
def test_auto_looks_only_at_the_environment_and_device_files(monkeypatch, variables, files, expected):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(
        "glob.glob", lambda pattern: [path for path in files if path.startswith(pattern.partition("[")[0])]
    )
    assert devices.choose_accelerator(DeviceOptions()) == expected


@pytest.mark.parametrize(("name", "replicas"), [(None, None), ("my-tpu", 4)])
def test_the_tpu_is_started_by_calls_that_fit_tensorflows_signatures(monkeypatch, name, replicas):
    monkeypatch.setenv("TPU_WORKER_ID", "0")
    calls = mock.Mock()
    for owner, attribute in (
        (tf.distribute.cluster_resolver, "TPUClusterResolver"),
        (tf.config, "experimental_connect_to_cluster"),
        (tf.tpu.experimental, "initialize_tpu_system"),
        (tf.tpu.experimental.DeviceAssignment, "build"),
        (tf.distribute, "TPUStrategy"),
    ):
        stand_in = mock.create_autospec(getattr(owner, attribute))
        calls.attach_mock(stand_in, attribute)
        monkeypatch.setattr(owner, attribute, stand_in)
    calls.TPUStrategy.return_value.num_replicas_in_sync = 8
    options = DeviceOptions(tpu=name, replicas=replicas)
    backend = devices.start(options)
    remote = ["experimental_connect_to_cluster", "initialize_tpu_system", "build"]
    assert [call[0] for call in calls.mock_calls] == [
        "TPUClusterResolver",
        *(remote if name else remote[1:2]),
        "TPUStrategy",
    ]
    calls.TPUClusterResolver.assert_called_once_with(tpu=name or "local")

    from scanshard.training.networks import precision_policy

    assert (backend.replicas, precision_policy(options, backend.accelerator)) == (8, "mixed_bfloat16")


def test_a_tpu_that_fails_to_start_is_an_error(rsna_dataset, tmp_path, monkeypatch):
    monkeypatch.setenv("TPU_WORKER_ID", "0")
    monkeypatch.setattr(tf.distribute.cluster_resolver, "TPUClusterResolver", mock.Mock(side_effect=ValueError("none")))
    with pytest.raises(ScanshardError, match="cannot start the TPU"):
        scanshard.train(rsna_dataset, tmp_path)


def test_a_remote_tpu_cannot_be_given_local_shards(rsna_dataset, tmp_path):
    with pytest.raises(ScanshardError, match=r"cannot open .* Copy it to gs://, or add --shared-disk"):
        scanshard.train(rsna_dataset, tmp_path, tpu="my-tpu")
    assert devices.require_reachable(str(rsna_dataset), DeviceOptions(tpu="my-tpu", shared_disk=True)) is None


@needs_jax
@pytest.mark.parametrize(
    ("variables", "joins"),
    [
        ({}, 0),
        ({"TPU_WORKER_HOSTNAMES": "a,b"}, 1),
        ({"TPU_CONFIG": "{}"}, 0),
        ({"TPU_CONFIG": "{}", "SCANSHARD_TPU_POD": "1"}, 1),
    ],
)
def test_jax_joins_the_hosts_of_a_tpu_slice(monkeypatch, variables, joins):
    import jax

    from scanshard.training.backends import jax as backend

    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(jax.distributed, "initialize", mock.create_autospec(jax.distributed.initialize))
    monkeypatch.setattr(jax, "devices", mock.create_autospec(jax.devices, side_effect=RuntimeError("no libtpu")))
    with pytest.raises(ScanshardError, match=r"JAX cannot start the TPU.*jax\[tpu\]"):
        backend.start("tpu", DeviceOptions())
    assert jax.distributed.initialize.call_count == joins
    jax.devices.assert_called_once_with("tpu")


@pytest.mark.long
@needs_jax
def test_jax_predicts_with_a_model_whose_batch_statistics_were_shared(rsna_dataset, tmp_path):
    scanshard.train(rsna_dataset, tmp_path / "m", model="tests.custom_model:with_batch_norm", **EXACT)
    cli("predict", tmp_path / "m", rsna_dataset, tmp_path / "p", "--backend=jax")
    assert len(probabilities(tmp_path / "p")) == 12


@needs_jax
@pytest.mark.slow
def test_jax_trains_a_backbone_from_scratch(rsna_dataset, tmp_path):
    flags = ["--backend=jax", "--model=resnet", "--weights=none", "--epochs=1", "--replicas=2"]
    cli("train", rsna_dataset, tmp_path, *flags)
    assert np.isfinite(history(tmp_path, "loss")).all()


def test_no_iterator_has_an_autotuner_for_which_the_host_would_wait(rsna_dataset, tmp_path, monkeypatch):
    iterate, are_tuned = tf.data.Dataset.__iter__, []

    def noting(dataset):
        are_tuned.append(dataset.options().autotune.enabled is not False)
        return iterate(dataset)

    monkeypatch.setattr(tf.data.Dataset, "__iter__", noting)
    scanshard.train(rsna_dataset, tmp_path, model="tests.custom_model:tiny", epochs=1, replicas=2)
    assert len(are_tuned) > 2
    assert not any(are_tuned)
