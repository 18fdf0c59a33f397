"""Wraps the patches and whole cases that NumPy makes from volumes as `tf.data` datasets."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import tensorflow as tf

from scanshard.feeding.batches import untuned
from scanshard.feeding.patches import Patches
from scanshard.fields.base import Target
from scanshard.support.errors import ScanshardError


def _target_spec(patches: Patches, target: Target) -> tf.TensorSpec:
    if not patches.form.is_whole:
        return tf.TensorSpec((*patches.form.patch, 1), tf.uint8)
    return tf.TensorSpec(target.label_shape, tf.float32 if target.label_shape else tf.int32)


def _made(numbers: tf.data.Dataset, make: Callable[[int], Any], patches: Patches, target: Target) -> tf.data.Dataset:
    specs = tf.TensorSpec(patches.form.shape, tf.float32), _target_spec(patches, target)

    def arrays(number: Any) -> list[Any]:
        return [np.asarray(own, spec.dtype.as_numpy_dtype) for own, spec in zip(make(int(number)), specs, strict=True)]

    def example(number: tf.Tensor) -> tuple[Any, tf.Tensor]:
        found = tf.numpy_function(arrays, [number], [spec.dtype for spec in specs], stateful=False)
        seen, truth = (tf.ensure_shape(own, spec.shape) for own, spec in zip(found, specs, strict=True))
        return {"seen": seen}, truth

    return untuned(numbers.map(example, tf.data.AUTOTUNE))


def training_patches(patches: Patches, target: Target, first: int) -> tf.data.Dataset:
    """Endless `(inputs, target)` pairs, from number `first` on."""
    return _made(tf.data.Dataset.counter(first), patches.example, patches, target)


def held_out_patches(patches: Patches, target: Target, repeats: int) -> tf.data.Dataset:
    """Returns `repeats` validation patches of each case, with its id. They are the same in every epoch."""

    def make(number: int) -> Any:
        return patches.of_case(number // repeats, np.random.default_rng(number), on_structure=True)

    ids = [case.id for case in patches.cases for _ in range(repeats)]
    pairs = tf.data.Dataset.zip(
        tf.data.Dataset.from_tensor_slices(ids), _made(tf.data.Dataset.range(len(ids)), make, patches, target)
    )
    return pairs.map(lambda id, pair: {"id": id, "inputs": pair[0], "label": pair[1]})


def whole_cases(cases: Sequence[dict[str, Any]], shuffle: bool) -> tf.data.Dataset:
    """Returns the cases one by one, each at its own size."""
    first, sides = cases[0], (None,) * 3
    specs = {
        name: tf.TensorSpec((*sides, own.shape[3]) if np.ndim(own) == 4 else np.shape(own), tf.constant(own).dtype)
        for name, own in first.items()
    }

    def in_turn() -> Iterator[dict[str, Any]]:
        return map(cases.__getitem__, np.random.default_rng().permutation(len(cases)) if shuffle else range(len(cases)))

    stream = tf.data.Dataset.from_generator(in_turn, output_signature=specs)
    return untuned(stream.apply(tf.data.experimental.assert_cardinality(len(cases))))


@contextmanager
def naming_faults() -> Iterator[None]:
    """Raises our own error again where TensorFlow has wrapped it, since ours names the file and the remedy."""
    try:
        yield
    except tf.errors.UnknownError as error:
        for name in (ScanshardError.__name__, "StorageError", "MissingFileError"):
            if f"{name}: " in error.message:
                raise ScanshardError(error.message.partition(f"{name}: ")[2].partition("\n")[0]) from error
        raise
