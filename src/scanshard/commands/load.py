"""`load`: a dataset as `tf.data`, for people who bring their own training code."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from scanshard.feeding.examples import Examples
from scanshard.feeding.preprocessing import Stored, choose_preprocessing
from scanshard.fields.volume import Volume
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
    # Chosen over the whole dataset, so that all its splits have one shape.
    preprocessing = choose_preprocessing(data, list(data.manifest.splits), size, window)
    tf = import_tensorflow()
    if isinstance(data.schema.input, Volume):
        from scanshard.feeding.volume_batches import whole_cases

        return whole_cases(Examples(data, splits, preprocessing), shuffle)
    from scanshard.feeding.batches import Feed, untuned
    from scanshard.feeding.presentation import present

    feed = Feed(data, data.shards(splits), preprocessing, Stored.of(data), may_keep=False)

    def presented(example: dict[str, Any]) -> dict[str, Any]:
        name = "tokens" if "tokens" in example["inputs"] else "image"
        return {key: value for key, value in example.items() if key != "inputs"} | {
            name: present(example["inputs"], tf)
        }

    if shuffle:
        seeds = tf.data.Dataset.random(rerandomize_each_iteration=True).take(1)
        examples = seeds.flat_map(lambda seed: feed.shuffled(seed, None, 0, feed.records))
    else:
        examples = feed.in_order()
    counted = examples.apply(tf.data.experimental.assert_cardinality(feed.records))
    return untuned(counted.map(presented, tf.data.AUTOTUNE))
