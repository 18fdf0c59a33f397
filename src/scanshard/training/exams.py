"""Trains RSNA's exam stage: pooling with the competition's own head and loss."""

from typing import Any

import keras
import numpy as np
import pyarrow as pa
from keras import ops
from numpy.typing import NDArray
from scipy.special import logit

from scanshard.feeding.drawn import RowNumbers
from scanshard.models.pooling import exam_network
from scanshard.models.running import stacked
from scanshard.support.config.options import ExamOptions, TrainOptions
from scanshard.support.messages import counted, log
from scanshard.tasks.exams import EXAM_WEIGHTS, SLICE_WEIGHT, Exam, exam_truths, rsna_loss
from scanshard.training.backends import Backend
from scanshard.training.bags import ordered_exams
from scanshard.training.checkpoints import Progress
from scanshard.training.folders import Folders
from scanshard.training.heads import ExamHead, answers
from scanshard.training.objectives import Learner, Plain
from scanshard.training.second_stage import TrainingUnits, fit_second_stage
from scanshard.training.seeding import seed_generators

_LEAST_STEPS = 8
# The metric ignores the slices of negative exams, but one left above a half makes the whole exam positive.
_LEAST_POSITIVE_SHARE = 0.02


def _weighted_loss(target: Any, outputs: Any) -> Any:
    truth, weights, known_logits = target[:, 0], target[:, 1], target[:, 2]
    return ops.sum(weights * ops.binary_crossentropy(truth, outputs + known_logits, from_logits=True), axis=1)


def _example(head: ExamHead, features: NDArray[Any], truth: Exam) -> list[NDArray[Any]]:
    """An exam's steps, their counts of slices, and the target that `_weighted_loss` takes."""
    slices, counts = head.in_steps(features)
    slice_weight = SLICE_WEIGHT * max(truth.slices.mean(), _LEAST_POSITIVE_SHARE)
    target = [
        [*truth.labels, *head.in_steps(truth.slices[:, None].astype(np.float32))[0][:, 0]],
        [*EXAM_WEIGHTS.values(), *(slice_weight * counts)],
        [*np.zeros(len(EXAM_WEIGHTS)), *slices[:, 0]],
    ]
    return [slices, counts, np.array(target, np.float32)]


def fit_exams(
    rows: pa.Table,
    features: NDArray[Any],
    held_out: str | None,
    options: ExamOptions,
    backend: Backend,
    folders: Folders,
    identity: dict[str, Any],
) -> tuple[keras.Model, Progress]:
    """`features` has a row for each of the slices' `rows`. The exams of the split `held_out` only validate."""
    exams, split_of = list(ordered_exams(rows).values()), rows["split"].to_pylist()
    labelled = [(own, truth) for own, truth in zip(exams, exam_truths(rows, exams), strict=True) if truth]
    training = [exam for exam in labelled if split_of[exam[0][0]] != held_out]
    validation = [exam for exam in labelled if split_of[exam[0][0]] == held_out]
    log.info("Training the exam stage on %s.", counted(len(training), "exam"))
    seed_generators(options.seed)
    head = ExamHead(min(options.length, max(len(own) for own, _ in training)))
    shares = np.clip(np.mean([truth.labels for _, truth in training], axis=0), 0.002, 0.998)
    network = exam_network(head.length, features.shape[1], logit(shares).tolist())
    forward = Plain(network).predict_on_batch

    def batch_of(chosen: RowNumbers, step: int) -> Any:
        *inputs, targets = stacked([_example(head, features[training[at][0]], training[at][1]) for at in chosen])
        return {"seen": tuple(inputs)}, targets

    def validate() -> dict[str, float]:
        found = answers([head], [forward], ([features[own]] for own, _ in validation))
        return {"val_rsna_loss": rsna_loss([truth for _, truth in validation], [Exam(*own) for (own,) in found])}

    units = TrainingUnits(
        "exams", len(training), batch_of, _LEAST_STEPS, validate if validation else None, free_axis=None
    )
    plain = TrainOptions(epochs=options.epochs, learning_rate=options.learning_rate, seed=options.seed)
    return network, fit_second_stage(Learner(network), _weighted_loss, units, plain, backend, folders, identity)
