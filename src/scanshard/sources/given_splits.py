"""Splits that the data brings along in its folder or file names."""

import re
from collections.abc import Collection

from scanshard.config.options import ConvertOptions

_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}


def split_called(name: str) -> str | None:
    return _WORDS.get(name.lower())


def split_in(path: str) -> str | None:
    """
    >>> split_in("val/00-462.tfrec"), split_in("toxic-train.csv"), split_in("contest.csv")
    ('validation', 'train', None)
    """
    return next(filter(None, map(split_called, re.findall("[A-Za-z]+", path))), None)


def split_to_keep(given: str | None, all_given: Collection[str | None], options: ConvertOptions) -> str | None:
    """The data's own validation set is kept, unless folds or no validation were asked for."""
    if given == "test":
        return given
    if "validation" in all_given and options.validation and not options.folds:
        return given or "train"
    return None
