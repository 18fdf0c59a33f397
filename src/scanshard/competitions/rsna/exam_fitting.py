"""Trains the exam network on one device: it is small, and the costly part is embedding the slices."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, cast

import keras
import numpy as np
import tensorflow as tf
from keras import ops
from numpy.typing import NDArray
from scipy.special import logit

from scanshard.competitions.rsna.exam_network import exam_network, predict_exams
from scanshard.competitions.rsna.rules import EXAM_WEIGHTS, SLICE_WEIGHT, Exam, rsna_loss
from scanshard.competitions.rsna.sequences import pooled
from scanshard.config.options import ExamOptions, TrainOptions
from scanshard.feeding.batches import untuned
from scanshard.training.backends import Backend
from scanshard.training.backends.alone import Alone
from scanshard.training.checkpoints import Checkpoints, Progress
from scanshard.training.folders import Folders
from scanshard.training.monitor import Monitor
from scanshard.training.schedules import Schedule
from scanshard.training.seeding import seed_generators
from scanshard.training.steps import restore, take_steps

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


class ExamLearner(keras.Model):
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
    schedule = Schedule("cosine", options.learning_rate, max(len(training) // _BATCH, _LEAST_STEPS), options.epochs)
    model = ExamLearner(network)
    model.compile(keras.optimizers.Adam(schedule), _weighted_loss, auto_scale_loss=False)
    model.optimizer.build(model.trainable_weights)
    checkpoints, progress = Checkpoints(folders.checkpoints), Progress(identity)
    if (checkpoint := checkpoints.latest()) and checkpoint.progress.identity == identity:
        restore(model, checkpoint, folders.checkpoints)
        progress = checkpoint.progress
    else:
        checkpoints.clear()

    def examples() -> Iterator[Any]:
        random = np.random.default_rng(options.seed)
        order = (number for _ in itertools.count() for number in random.permutation(len(training)))
        for number in itertools.islice(order, first_example, None):
            slices, counts, target = _example(features, training[number], length)
            yield (slices, counts), target

    def batches(size: int) -> tf.data.Dataset:
        slices, counts, target = map(
            tf.TensorSpec.from_tensor, map(tf.constant, _example(features, training[0], length))
        )
        stream = tf.data.Dataset.from_generator(examples, output_signature=((slices, counts), target))
        return untuned(stream.batch(size, drop_remainder=True).repeat())

    def validate() -> dict[str, float]:
        predicted = predict_exams(network, features, [rows for rows, _ in validation]) if validation else []
        return {"val_rsna_loss": rsna_loss([truth for _, truth in validation], predicted)} if validation else {}

    first_example, alone = progress.step * _BATCH, cast(Backend, Alone(backend))
    plain = TrainOptions(epochs=options.epochs)
    monitor = Monitor(plain, alone, model, folders, progress, [], schedule, _BATCH, validate, None, "exams")
    if monitor.steps_left:
        take_steps(monitor, batches)
    return network, progress
