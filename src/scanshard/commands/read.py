"""`read` and `load`: a dataset as NumPy values or as `tf.data`, for people who bring their own training code."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from scanshard.feeding.adapters import choose_preprocessing
from scanshard.feeding.examples import Examples
from scanshard.feeding.preprocessing import Choice
from scanshard.feeding.stored import Stored
from scanshard.shards.dataset import Dataset
from scanshard.support import storage
from scanshard.support.errors import ScanshardError
from scanshard.support.host import process_settings
from scanshard.support.quiet import import_tensorflow

if TYPE_CHECKING:
    import tensorflow as tf


@process_settings()
def read(
    dataset: storage.AnyPath,
    split: str | Sequence[str] = "train",
    size: int | None = None,
    window: str | Sequence[str] | None = None,
    raw: bool = False,
) -> Examples:
    """A split, or a list of them, as a sequence of dicts, with the values that `load` gives. It imports no TensorFlow.

    Each dict holds `id`, `label`, and `image` (float32 in 0..1, channels last) or `tokens`, and any `mask`.
    A volume's `image` is the whole case, normalised as for training.
    With `raw`, `image` is the stored values at their stored size, such as Hounsfield units, whatever the encoding.
    """
    data = Dataset.open(dataset)
    splits = data.splits_named(split)
    if raw and (size or window):
        raise ScanshardError("raw=True gives the stored values, so it takes no size or window. Leave those out.")
    return Examples(data, splits, None if raw else choose_preprocessing(data, Choice(size, window)))


@process_settings()
def load(
    dataset: storage.AnyPath,
    split: str | Sequence[str] = "train",
    *,
    size: int | None = None,
    window: str | Sequence[str] | None = None,
    shuffle: bool = False,
) -> "tf.data.Dataset":
    """One pass over a split or a list of them, unbatched and preprocessed just as `train` does it.

    Each element holds `id`, `label`, and `image` (float32 in 0..1) or `tokens`, and `mask` if it has one. A class is
    its index, or -1 if there is none. Several labels or numbers are a float vector, with NaN for unknown.

    With `shuffle`, each pass has a new order. tf.data's autotuner is off, since closing an
    iterator can wait minutes for it; `AUTOTUNE` then means every core.
    """
    data = Dataset.open(dataset)
    splits = data.splits_named(split)
    preprocessing = choose_preprocessing(data, Choice(size, window))
    import_tensorflow()
    return preprocessing.supply(data, splits, Stored.of(data)).one_pass(shuffle)
