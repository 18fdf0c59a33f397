"""Supplies examples through `tf.data`: records that stream from their shards, or patches that are cut from volumes."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from scanshard.feeding.batches import Feed, training_examples, untuned
from scanshard.feeding.decoding import Tensors
from scanshard.feeding.patches import Patches
from scanshard.feeding.preprocessing import Preprocessing
from scanshard.feeding.presentation import present
from scanshard.feeding.readers import Example
from scanshard.feeding.stored import Stored
from scanshard.feeding.volumes import VolumePreprocessing
from scanshard.shards.dataset import Dataset
from scanshard.shards.volumes import stored_cases
from scanshard.support.errors import some_of
from scanshard.support.messages import log

_HELD_OUT_PATCHES = 24  # at least, so that a few validation cases still give a steady curve


@dataclass(frozen=True)
class Drawing:
    """How one host draws its training examples."""

    host: int
    hosts: int
    seed: int
    per_epoch: int
    first: int  # the number of the example to begin with
    copies: Sequence[float] | None  # how often an example of each class is drawn
    augments: bool
    moves: bool  # whether a label survives a zoom and a shift
    may_keep: bool  # in memory, if the examples are few


@dataclass(frozen=True)
class Supply:
    """The records of some splits."""

    dataset: Dataset
    splits: Sequence[str]
    preprocessing: Preprocessing
    stored: Stored

    def training(self, how: Drawing) -> tf.data.Dataset:
        """This host's endless `(inputs, target)` pairs."""
        shards = self.dataset.shards(self.splits)
        are_few = len(shards) < how.hosts  # then every host reads them all, and keeps its share of the records
        own, share = (shards, (how.host, how.hosts)) if are_few else (shards[how.host :: how.hosts], (0, 1))
        if how.hosts > 1:
            log.info("Host %d reads its shards: %s.", how.host, some_of([shard.path for shard in own]))
        feed = Feed(self.dataset, own, self.preprocessing, self.stored, how.may_keep, share)
        variation = self.preprocessing.variation(self.dataset.schema, how.moves) if how.augments else None
        return training_examples(
            feed, per_epoch=how.per_epoch, first=how.first, seed=how.seed, copies=how.copies, variation=variation
        )

    def validation(self, own: slice) -> tuple[tf.data.Dataset | None, int]:
        """A host's `own` share of the examples, and how often each id comes in it."""
        shards = self.dataset.shards(self.splits)[own]
        return Feed(self.dataset, shards, self.preprocessing, self.stored).in_order() if shards else None, 1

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

    def training(self, how: Drawing) -> tf.data.Dataset:
        patches = self._patches(slice(None), seed=how.seed, varies=how.augments, scales=how.moves, copies=how.copies)
        return self._made(tf.data.Dataset.counter(how.first), patches.example)

    def validation(self, own: slice) -> tuple[tf.data.Dataset | None, int]:
        """The patches are the same in every epoch."""
        count = self.preprocessing.count(self.dataset, self.splits)
        repeats = 1 if self.preprocessing.is_whole else math.ceil(_HELD_OUT_PATCHES / count)
        if not range(count)[own]:
            return None, repeats
        patches, key = self._patches(own), self.dataset.schema.target.feature
        ids = [case.id for case in patches.cases for _ in range(repeats)]

        def make(number: int) -> Any:
            return patches.of_case(number // repeats, np.random.default_rng(number), on_structure=True)

        made = self._made(tf.data.Dataset.range(len(ids)), make)
        pairs = tf.data.Dataset.zip(tf.data.Dataset.from_tensor_slices(ids), made)
        return pairs.map(lambda id, pair: {"id": id, "inputs": pair[0], key: pair[1]}), repeats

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
        return Patches(cases[own], self.preprocessing, truth[own], **how)

    def _made(self, numbers: tf.data.Dataset, make: Callable[[int], Any]) -> tf.data.Dataset:
        shape = self.preprocessing.shape
        specs = tf.TensorSpec(shape, tf.float32), tf.TensorSpec(*self.dataset.schema.target.array_for(shape))

        def arrays(number: Any) -> list[Any]:
            pairs = zip(make(int(number)), specs, strict=True)
            return [np.asarray(own, spec.dtype.as_numpy_dtype) for own, spec in pairs]

        def example(number: tf.Tensor) -> tuple[Any, tf.Tensor]:
            found = tf.numpy_function(arrays, [number], [spec.dtype for spec in specs], stateful=False)
            seen, truth = (tf.ensure_shape(own, spec.shape) for own, spec in zip(found, specs, strict=True))
            return {"seen": seen}, truth

        return untuned(numbers.map(example, tf.data.AUTOTUNE))
