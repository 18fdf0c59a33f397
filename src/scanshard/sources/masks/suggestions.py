"""Guesses, for `init`, that the labels of a folder of 2-D images are masks."""

from collections.abc import Collection

from scanshard.formats.tables import TABLE_NAME
from scanshard.sources.labelling.suggestions import Suggestion
from scanshard.sources.masks.pictures import mask_pictures
from scanshard.sources.masks.rle import find_rle_table
from scanshard.support.config.options import ConvertOptions

_STEPS, _BATCH = 1000, 4
_LEAST_EPOCHS, _MOST_EPOCHS = 15, 100


def suggest_masks(root: str, paths: Collection[str]) -> Suggestion | None:
    if pairing := mask_pictures(paths, ConvertOptions(), root):
        found, images = Suggestion({"task": "mask"}), len(pairing.masks_of)
    elif table := find_rle_table(root, list(filter(TABLE_NAME.search, paths))):
        found, images = Suggestion({"labels": table, "task": "mask"}), len(paths)
    else:
        return None
    epochs = min(max(_STEPS * _BATCH // images, _LEAST_EPOCHS), _MOST_EPOCHS)
    found.train = ["model: unet", "size: 256  # side of the input", f"batch_size: {_BATCH}", f"epochs: {epochs}"]
    return found
