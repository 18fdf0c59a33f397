"""Supplies examples through `tf.data`: records that stream from their shards, or arrays that NumPy makes."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from scanshard.feeding.arrays import present
from scanshard.feeding.augmentation import augment
from scanshard.feeding.decoding import Tensors
from scanshard.feeding.patches import Patches
from scanshard.feeding.preprocessing import Preprocessing
from scanshard.feeding.readers import Example
from scanshard.feeding.reading import Feed, untuned
from scanshard.feeding.stored import Stored
from scanshard.feeding.volumes import VolumePreprocessing
from scanshard.shards.dataset import Dataset
from scanshard.shards.volumes import stored_cases
from scanshard.support.errors import some_of
from scanshard.support.messages import log

_HELD_OUT_PATCHES = 24  # at least, so that a few validation cases still give a steady curve
_SEEDS_PER_RUN = 1_000_003  # keeps the seeds of different runs' epochs apart
RowNumbers = NDArray[np.int64]


@dataclass(frozen=True)
class Sampling:
    """How one host draws its training examples."""

    per_epoch: int
    first: int = 0  # the number of the example to begin with
    seed: int = 0
    host: int = 0
    hosts: int = 1
    copies: Sequence[float] | None = None  # how often an example of each class is drawn
    augments: bool = False
    moves: bool = True  # whether a label survives a zoom and a shift
    may_keep: bool = True  # in memory, if the examples are few
    stays_here: bool = True  # whether this process reads them, as against a remote TPU's workers


@dataclass(frozen=True)
class Supply:
    """The records of some splits."""

    dataset: Dataset
    splits: Sequence[str]
    preprocessing: Preprocessing
    stored: Stored

    def training(self, how: Sampling) -> tf.data.Dataset:
        """This host's endless `(inputs, target)` pairs. Each is decided by its number and the seed."""
        shards = self.dataset.shards(self.splits)
        are_few = len(shards) < how.hosts  # then every host reads them all, and keeps its share of the records
        own, share = (shards, (how.host, how.hosts)) if are_few else (shards[how.host :: how.hosts], (0, 1))
        if how.hosts > 1:
            log.info("Host %d reads its shards: %s.", how.host, some_of([shard.path for shard in own]))
        feed = Feed(self.dataset, own, self.preprocessing, self.stored, how.may_keep, share, how.stays_here)
        first_epoch, skipped = divmod(how.first, how.per_epoch)
        feed.in_order()  # fills the cache, if there is one, before it is needed inside a graph

        def epoch_examples(epoch: tf.Tensor) -> tf.data.Dataset:
            start = tf.where(epoch == first_epoch, tf.constant(skipped, tf.int64), 0)
            return feed.shuffled(how.seed * _SEEDS_PER_RUN + epoch + 1, how.copies, start, how.per_epoch)

        def finish(number: tf.Tensor, example: Tensors) -> tuple[Tensors, Any]:
            if how.augments and self.preprocessing.is_augmented:
                seed = tf.stack([tf.constant(how.seed, tf.int64), number])
                example = augment(example, seed, self.dataset.schema, how.moves)
            return example["inputs"], example[self.dataset.schema.target.feature]

        examples = tf.data.Dataset.counter(first_epoch).flat_map(epoch_examples)
        return untuned(examples.enumerate(how.first).map(finish, tf.data.AUTOTUNE))

    def validation(self, own: slice, *, stays_here: bool = True) -> tuple[tf.data.Dataset | None, int]:
        """A host's `own` share of the examples, and how often each id comes in it."""
        shards = self.dataset.shards(self.splits)[own]
        feed = shards and Feed(self.dataset, shards, self.preprocessing, self.stored, stays_here=stays_here)
        return feed.in_order() if feed else None, 1

    def one_pass(self, shuffle: bool) -> tf.data.Dataset:
        """The examples as `scanshard.load` gives them."""
        feed = Feed(self.dataset, self.dataset.shards(self.splits), self.preprocessing, self.stored, may_keep=False)

        def presented(example: Tensors) -> Tensors:
            others = {name: value for name, value in example.items() if name != "inputs"}
            return others | {self.dataset.schema.input.name: present(example["inputs"], tf)}

        if shuffle:
            seeds = tf.data.Dataset.random(rerandomize_each_iteration=True).take(1)
            examples = seeds.flat_map(lambda seed: feed.shuffled(seed, None, 0, feed.records))
        else:
            examples = feed.in_order()
        counted = examples.apply(tf.data.experimental.assert_cardinality(feed.records))
        return untuned(counted.map(presented, tf.data.AUTOTUNE))


@dataclass(frozen=True)
class VolumeSupply(Supply):
    """The patches and whole cases that NumPy makes from volumes."""

    preprocessing: VolumePreprocessing

    def training(self, how: Sampling) -> tf.data.Dataset:
        patches = self._patches(
            slice(None),
            seed=how.seed,
            varies=how.augments,
            scales=how.moves,
            copies=how.copies,
            per_epoch=how.per_epoch,
        )
        return from_numpy(patches.example, how.first, in_parallel=True)

    def validation(self, own: slice, *, stays_here: bool = True) -> tuple[tf.data.Dataset | None, int]:
        """The patches are the same in every epoch."""
        count = len(self.dataset.examples(["id"], self.splits))
        repeats = 1 if self.preprocessing.is_whole else math.ceil(_HELD_OUT_PATCHES / count)
        if not range(count)[own]:
            return None, repeats
        patches, target = self._patches(own), self.dataset.schema.target
        ids = [case.id for case in patches.cases for _ in range(repeats)]

        def make(number: int) -> Any:
            return patches.of_case(number // repeats, np.random.default_rng(number), on_structure=True)

        made = from_numpy(make, 0, len(ids), in_parallel=True)
        pairs = tf.data.Dataset.zip(tf.data.Dataset.from_tensor_slices(ids), made)
        return pairs.map(lambda id, pair: {"id": id, "inputs": pair[0], target.feature: pair[1]}), repeats

    def one_pass(self, shuffle: bool) -> tf.data.Dataset:
        """Each case is whole, at its own size."""
        read, sides = self.preprocessing.reader(self.dataset, self.splits, self.preprocessing), (None,) * 3
        specs = {
            name: tf.TensorSpec((*sides, own.shape[3]) if np.shape(own)[3:] else np.shape(own), tf.constant(own).dtype)
            for name, own in read(0).items()
        }

        def in_turn() -> Iterator[Example]:
            return map(read, np.random.default_rng().permutation(len(read)) if shuffle else range(len(read)))

        stream = tf.data.Dataset.from_generator(in_turn, output_signature=specs)
        return untuned(stream.apply(tf.data.experimental.assert_cardinality(len(read))))

    def _patches(self, own: slice, **how: Any) -> Patches:
        cases, truth = stored_cases(self.dataset, self.splits), self.dataset.truth(self.splits)
        labels = truth[own].astype(self.dataset.schema.target.label_dtype)
        return Patches(cases[own], self.preprocessing, labels, **how)


def row_drawer(count: int, size: int, seed: int, weights: NDArray[Any] | None = None) -> Callable[[int], RowNumbers]:
    """Returns a function from a step to the rows of its batch.

    Each pass holds every row once, or draws the rows in proportion to `weights`.
    """

    @lru_cache(maxsize=2)
    def one_pass(number: int) -> RowNumbers:
        random = np.random.default_rng([seed, number])
        return random.permutation(count) if weights is None else random.choice(count, count, p=weights / weights.sum())

    def rows_at(step: int) -> RowNumbers:
        return np.array([one_pass(at // count)[at % count] for at in range(step * size, (step + 1) * size)])

    return rows_at


def from_numpy(
    make: Callable[[int], Any], first: int, count: int = -1, *, free_axis: int | None = None, in_parallel: bool = False
) -> tf.data.Dataset:
    """The `(inputs, target)` of each number from `first` on, by default without end.

    `make` gives what the network sees, whose length may vary along `free_axis`, and the target.
    """
    example = make(first)
    parts = tf.nest.flatten(example)

    # `from_generator` would complain on the console whenever Python freed it before its iterator.
    def made(number: tf.Tensor) -> Any:
        types = [tf.as_dtype(each.dtype) for each in parts]
        found = tf.numpy_function(lambda at: tf.nest.flatten(make(int(at))), [number], types, stateful=not in_parallel)
        for tensor, own in zip(found, parts, strict=True):
            is_input = own is not parts[-1]
            tensor.set_shape([None if is_input and axis == free_axis else side for axis, side in enumerate(own.shape)])
        seen, target = tf.nest.pack_sequence_as(example, found)
        return {"seen": seen}, target

    return untuned(tf.data.Dataset.counter(first).take(count).map(made, tf.data.AUTOTUNE if in_parallel else None))


class WaitClock:
    """Adds up the time that a stream's consumer spends waiting for its next batch."""

    def __init__(self) -> None:
        with tf.device("CPU:0"):
            self._seconds = tf.Variable(0.0, dtype=tf.float64, trainable=False)

    def watch(self, batches: tf.data.Dataset) -> tf.data.Dataset:
        def arrived(asked_at: tf.Tensor, batch: Any) -> Any:
            with tf.control_dependencies([self._seconds.assign_add(tf.timestamp() - asked_at)]):
                return tf.nest.map_structure(tf.identity, batch)

        # zip asks its first input, the clock, just before it blocks on its second.
        clock = tf.data.Dataset.counter().map(lambda _: tf.timestamp())
        options = tf.data.Options()
        options.experimental_optimization.inject_prefetch = False
        options.experimental_optimization.map_parallelization = False
        return tf.data.Dataset.zip(clock, batches).map(arrived).with_options(options)

    def seconds(self) -> float:
        return float(self._seconds.numpy())
