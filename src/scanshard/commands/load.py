"""`load`: a dataset as `tf.data`, for people who bring their own training code."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from scanshard.feeding.adapters import choose_preprocessing
from scanshard.feeding.preprocessing import Choice
from scanshard.feeding.stored import Stored
from scanshard.shards.dataset import Dataset
from scanshard.support import storage
from scanshard.support.host import process_settings
from scanshard.support.quiet import import_tensorflow

if TYPE_CHECKING:
    import tensorflow as tf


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
