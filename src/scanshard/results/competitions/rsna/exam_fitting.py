"""Trains the exam network on the competition's own loss."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops
from numpy.typing import NDArray
from scipy.special import logit

from scanshard.feeding.drawn import RowNumbers
from scanshard.results.competitions.rsna.exam_network import exam_network, predict_exams
from scanshard.results.competitions.rsna.rules import EXAM_WEIGHTS, SLICE_WEIGHT, Exam, rsna_loss
from scanshard.results.competitions.rsna.sequences import pooled
from scanshard.support.config.options import ExamOptions, TrainOptions
from scanshard.training.backends import Backend
from scanshard.training.checkpoints import Progress
from scanshard.training.folders import Folders
from scanshard.training.second_stage import TrainingUnits, fit_second_stage
from scanshard.training.seeding import seed_generators

Labelled = tuple[list[int], Exam]  # an exam's rows of the features, in order, and its truth

_LEAST_STEPS = 8
# The metric ignores the slices of negative exams, but one left above a half makes the whole exam positive.
_LEAST_POSITIVE_SHARE = 0.02


def _weighted_loss(target: Any, outputs: Any) -> Any:
    truth, weights, known_logits = target[:, 0], target[:, 1], target[:, 2]
    return ops.sum(weights * ops.binary_crossentropy(truth, outputs + known_logits, from_logits=True), axis=1)


def _example(features: NDArray[Any], exam: Labelled, length: int) -> tuple[NDArray[Any], ...]:
    rows, truth = exam
    slices, counts = pooled(features[rows], length)
    slice_weight = SLICE_WEIGHT * max(truth.slices.mean(), _LEAST_POSITIVE_SHARE)
    target = [
        [*truth.labels, *pooled(truth.slices[:, None].astype(np.float32), length)[0][:, 0]],
        [*EXAM_WEIGHTS.values(), *(slice_weight * counts)],
        [*np.zeros(len(EXAM_WEIGHTS)), *slices[:, 0]],
    ]
    return slices, counts, np.array(target, np.float32)


class ExamLearner(keras.Model):
    """Holds the exam network as `network`, where the training loop and the checkpoints expect it."""

    def __init__(self, network: keras.Model) -> None:
        super().__init__()
        self.network, self.built = network, True

    def call(self, inputs: Any, training: bool = False) -> Any:
        return self.network(list(inputs), training=training)


def fit_exams(
    features: NDArray[Any],
    training: Sequence[Labelled],
    validation: Sequence[Labelled],
    options: ExamOptions,
    backend: Backend,
    folders: Folders,
    identity: dict[str, Any],
) -> tuple[keras.Model, Progress]:
    """Goes on from a checkpoint in `folders` if it has the same `identity`."""
    seed_generators(options.seed)
    length = min(options.length, max(len(rows) for rows, _ in training))
    shares = np.clip(np.mean([truth.labels for _, truth in training], axis=0), 0.002, 0.998)
    network = exam_network(length, features.shape[1], logit(shares).tolist())

    def batch_of(exams: RowNumbers, step: int) -> Any:
        slices, counts, targets = map(
            np.stack, zip(*(_example(features, training[at], length) for at in exams), strict=True)
        )
        return (slices, counts), targets

    def validate() -> dict[str, float]:
        predicted = predict_exams(network, features, [rows for rows, _ in validation])
        return {"val_rsna_loss": rsna_loss([truth for _, truth in validation], predicted)}

    units = TrainingUnits("exams", len(training), batch_of, _LEAST_STEPS, free_axis=None)
    plain = TrainOptions(epochs=options.epochs, learning_rate=options.learning_rate, seed=options.seed)
    return network, fit_second_stage(
        ExamLearner(network),
        _weighted_loss,
        units,
        validate if validation else None,
        plain,
        backend,
        folders,
        identity,
    )
