"""Trains the exam network on one device: it is small, and the costly part is embedding the slices."""

from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops
from numpy.typing import NDArray
from scipy.special import logit

from scanshard.competitions.rsna.exam_network import exam_network, predict_exams
from scanshard.competitions.rsna.rules import EXAM_WEIGHTS, SLICE_WEIGHT, Exam, rsna_loss
from scanshard.competitions.rsna.sequences import pooled
from scanshard.config.options import ExamOptions
from scanshard.support.console import log
from scanshard.support.errors import ScanshardError
from scanshard.training.schedules import Schedule

Labelled = tuple[list[int], Exam]  # an exam's rows of the features, in order, and its truth

_BATCH = 8
_LEAST_STEPS = 8  # an epoch's, so that a handful of exams still trains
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


def fit_exams(
    features: NDArray[Any], training: Sequence[Labelled], validation: Sequence[Labelled], options: ExamOptions
) -> tuple[keras.Model, list[dict[str, float]]]:
    keras.utils.set_random_seed(options.seed)
    length = min(options.length, max(len(rows) for rows, _ in training))
    shares = np.clip(np.mean([truth.labels for _, truth in training], axis=0), 0.002, 0.998)
    network = exam_network(length, features.shape[1], logit(shares).tolist())
    steps = max(len(training) // _BATCH, _LEAST_STEPS)
    network.compile(
        keras.optimizers.Adam(Schedule("cosine", options.learning_rate, steps, options.epochs)), _weighted_loss
    )

    def endless() -> Iterator[Labelled]:
        random = np.random.default_rng(options.seed)
        while True:
            yield from (training[number] for number in random.permutation(len(training)))

    stream, history = endless(), []
    for epoch in range(1, options.epochs + 1):
        losses = []
        for _ in range(steps):
            examples = [_example(features, next(stream), length) for _ in range(_BATCH)]
            slices, counts, target = (np.stack(side) for side in zip(*examples, strict=True))
            network.reset_metrics()
            losses.append(float(network.train_on_batch([slices, counts], target)))
        scores = {"loss": float(np.mean(losses))}
        if not np.isfinite(scores["loss"]):
            raise ScanshardError(f"The exam loss became NaN in epoch {epoch}. Lower --learning-rate.")
        if validation:
            predicted = predict_exams(network, features, [rows for rows, _ in validation])
            scores["val_rsna_loss"] = rsna_loss([truth for _, truth in validation], predicted)
        history.append({"epoch": epoch, **scores})
        log.info(
            "Epoch %d/%d  %s", epoch, options.epochs, "  ".join(f"{name} {value:.4f}" for name, value in scores.items())
        )
    return network, history
