"""The adapters of the targets: how each is decoded at a model's size, and which classes `--balance` draws equally."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from scanshard.feeding.arrays import resized_by_area
from scanshard.fields.base import Parsed, Target
from scanshard.fields.label_map import LabelMap
from scanshard.fields.mask import Mask, stored_mask
from scanshard.formats.resize import resize_labels
from scanshard.shards.dataset import Dataset
from scanshard.shards.volumes import StoredCase

Size = tuple[int, ...]  # a height and a width


class LabelAdapter:
    """For a target that is the record's label, and nothing besides."""

    def arrays(self, record: Parsed, size: Size | None = None) -> dict[str, NDArray[Any]]:
        """What an example holds of the target besides its label. Without a `size`, that is as it is stored."""
        return {}

    def tensors(self, features: dict[str, Any], size: Size, *, is_sized: bool) -> dict[str, Any]:
        """As `arrays`, in TensorFlow."""
        return {}

    def of_volume(self, case: StoredCase, mask: NDArray[np.uint8] | None) -> dict[str, NDArray[Any]]:
        """As `arrays`, for a whole case."""
        return {}

    def class_of(self, label: Any) -> Any:
        """The class of a label's tensor."""
        return label

    def classes(self, dataset: Dataset) -> pa.ChunkedArray:
        """The class of each row of the index."""
        return dataset.index(["label"])["label"]

    def class_counts(self, dataset: Dataset, splits: Sequence[str]) -> list[int]:
        each = (dataset.manifest.splits[name].class_counts for name in splits)
        return [sum(counts) for counts in zip(*each, strict=True)]


class MaskAdapter(LabelAdapter):
    """A resized pixel is on if half of what it covers is."""

    def arrays(self, record: Parsed, size: Size | None = None) -> dict[str, NDArray[Any]]:
        mask = stored_mask(record)
        return {"mask": mask if size is None or size == mask.shape[:2] else self._resized(mask, size)}

    def tensors(self, features: dict[str, Any], size: Size, *, is_sized: bool) -> dict[str, Any]:
        import tensorflow as tf

        shape = [features["height"], features["width"], 1]
        mask = tf.cond(
            features["mask"] == b"",
            lambda: tf.zeros(shape, tf.uint8),
            lambda: tf.reshape(tf.io.decode_raw(features["mask"], tf.uint8), shape),
        )
        return {"mask": tf.ensure_shape(mask if is_sized else self._resized_tensor(tf, mask, shape, size), (*size, 1))}

    def of_volume(self, case: StoredCase, mask: NDArray[np.uint8] | None) -> dict[str, NDArray[Any]]:
        return {"mask": (np.zeros(case.grid.shape, np.uint8) if mask is None else mask)[..., None]}

    def _resized(self, mask: NDArray[np.uint8], size: Size) -> NDArray[np.uint8]:
        return (resized_by_area(mask, size) >= 0.5).astype(np.uint8)

    def _resized_tensor(self, tf: Any, mask: Any, shape: list[Any], size: Size) -> Any:
        return tf.cast(tf.image.resize(tf.ensure_shape(mask, [None] * 3), size, "area") >= 0.5, tf.uint8)


class LabelMapAdapter(MaskAdapter):
    """Classes cannot be averaged, so a resized pixel takes the one under its centre.

    For `--balance`, a record's class is 1 if it holds any structure, and else 0.
    """

    def class_of(self, label: Any) -> Any:
        import tensorflow as tf

        return tf.cast(tf.reduce_max(label[1:]), tf.int32)

    def classes(self, dataset: Dataset) -> pa.ChunkedArray:
        return pc.sign(dataset.index(["mask_pixels"])["mask_pixels"])

    def class_counts(self, dataset: Dataset, splits: Sequence[str]) -> list[int]:
        pixels = dataset.index(["mask_pixels"], splits)["mask_pixels"]
        filled = int(np.count_nonzero(pixels))
        return [len(pixels) - filled, filled]

    def _resized(self, mask: NDArray[np.uint8], size: Size) -> NDArray[np.uint8]:
        return resize_labels(mask, *size)

    def _resized_tensor(self, tf: Any, mask: Any, shape: list[Any], size: Size) -> Any:
        for axis, side in enumerate(size):
            mask = tf.gather(mask, (2 * tf.range(side, dtype=tf.int64) + 1) * shape[axis] // (2 * side), axis=axis)
        return mask


_ADAPTERS: dict[type, LabelAdapter] = {Mask: MaskAdapter(), LabelMap: LabelMapAdapter()}


def target_adapter(target: Target | None) -> LabelAdapter:
    return _ADAPTERS.get(type(target), LabelAdapter())
