"""A user's own loss and metrics."""

import importlib
import sys

import numpy as np
import pytest
from sklearn.metrics import cohen_kappa_score

import scanshard
from scanshard.fields.classes import Class
from scanshard.fields.mask import Mask
from scanshard.support import plugins
from scanshard.tasks import task_for
from scanshard.tasks.base import Decision
from scanshard.tasks.evaluation import evaluate
from scanshard.tasks.own import with_own
from tests.support import convert, write_photos

GRADES = "examples.custom:Grades"
THREE = task_for(Class(names=["0", "1", "2"]), {"shares": [0.5, 0.3, 0.2]})


class OneLoss:
    def losses(self, target, outputs, usual):
        return np.sum(usual)


class Clashing:
    def metrics(self, truth, outputs):
        return {"auc": 1}


def test_the_loss_adds_the_expected_distance_to_the_true_grade():
    logits = np.log(np.array([[0.5, 0.25, 0.25]] * 2, np.float32))
    losses = with_own(THREE, GRADES).losses(np.array([0, 2]), logits)
    np.testing.assert_allclose(losses, [np.log(2) + 0.75, np.log(4) + 1.25], rtol=1e-5)


def test_an_own_metric_gets_an_interval_and_a_baseline():
    random = np.random.default_rng(0)
    truth = random.integers(0, 3, 60)
    outputs = np.eye(3)[truth] * 0.4 + random.dirichlet([1, 1, 1], 60) * 0.6
    found = evaluate(with_own(THREE, GRADES), truth, outputs, np.arange(60) // 3, Decision(), {}).as_metrics()
    assert found["quadratic_kappa"] == pytest.approx(cohen_kappa_score(truth, outputs.argmax(1), weights="quadratic"))
    low, high = found["intervals"]["quadratic_kappa"]
    assert low < found["quadratic_kappa"] < high
    assert found["baseline"]["quadratic_kappa"] == pytest.approx(0)


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda: with_own(THREE, "regression"), "give that to `convert`"),
        (lambda: with_own(THREE, "examples.custom:linear"), "is no task"),
        (lambda: with_own(task_for(Mask()), GRADES), "masks cannot take"),
        (
            lambda: with_own(THREE, "tests.tasks.test_own:OneLoss").losses(np.zeros(2), np.ones((2, 3))),
            "one loss for each",
        ),
        (
            lambda: (
                with_own(THREE, "tests.tasks.test_own:Clashing")
                .measure(np.arange(3), np.eye(3), Decision())
                .of(np.ones(3))
            ),
            "Rename it",
        ),
    ],
)
def test_a_mistaken_task_is_refused(use, message):
    with pytest.raises(scanshard.ScanshardError, match=message):
        use()


def test_a_model_is_trained_with_it_and_predicts_without_it(tmp_path, said):
    data, model = tmp_path / "data", tmp_path / "model"
    convert("images", write_photos(tmp_path / "photos", 5), data, size=8)
    assert "val_quadratic_kappa" in scanshard.train(data, model, task=GRADES, epochs=1).metrics
    with pytest.raises(scanshard.ScanshardError, match="another task"):
        scanshard.train(data, model, epochs=1)
    assert "quadratic_kappa" not in scanshard.predict(model, data, tmp_path / "p")
    assert f"add --task {GRADES}" in said()
    assert "quadratic_kappa" in scanshard.predict(model, data, tmp_path / "p", task=GRADES)


def test_a_module_that_was_edited_since_its_import_is_refused(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "rewritten.py").write_text("def model(spec):\n    return 1\n")
    before = plugins.code_of("rewritten:model")
    (tmp_path / "rewritten.py").write_text("def model(spec):\n    return 22\n")
    with pytest.raises(scanshard.ScanshardError, match="has changed since this process imported it"):
        plugins.code_of("rewritten:model")
    importlib.reload(sys.modules["rewritten"])
    assert plugins.code_of("rewritten:model") != before
