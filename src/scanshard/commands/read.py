"""`read`: a dataset as NumPy values, for PyTorch, Grain or any loop of your own."""

from collections.abc import Sequence

from scanshard.feeding.adapters import choose_preprocessing
from scanshard.feeding.examples import Examples
from scanshard.feeding.preprocessing import Choice
from scanshard.shards.dataset import Dataset
from scanshard.support import storage
from scanshard.support.errors import ScanshardError
from scanshard.support.host import process_settings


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
