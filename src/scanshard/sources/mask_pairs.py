"""Finds the files that are masks of other files, by their names."""

import re
from collections import defaultdict
from collections.abc import Iterable

_PICTURE = re.compile(r"(\.ome)?\.(tiff?|svs|ndpi|btf|tf8|png|jpe?g|bmp|gif|webp)$", re.IGNORECASE)
_MASK = r"masks?|labels?|seg(mentations?)?|gt|ground[_ -]?truths?|annotations?"
_MASK_SUFFIX = re.compile(rf"[_. -]({_MASK})$", re.IGNORECASE)
_MASK_FOLDER = re.compile(rf"(.*[_ -])?({_MASK})([_ -].*|Tr|Ts)?", re.IGNORECASE)


def mask_pairs(paths: Iterable[str]) -> dict[str, str]:
    """The mask of each picture that has one: beside it with a suffix, or under its name in a folder of masks.

    >>> mask_pairs(["a.tiff", "a_mask.png", "images/b.jpg", "masks/b.png", "mask/1.jpg", "no_mask/1.jpg", "c.tiff"])
    {'a.tiff': 'a_mask.png', 'images/b.jpg': 'masks/b.png'}
    """
    pictures: dict[tuple[str, ...], list[str]] = defaultdict(list)
    masks = []
    for path in filter(_PICTURE.search, paths):
        *folders, name = _PICTURE.sub("", path).split("/")
        bare = _MASK_SUFFIX.sub("", name)
        if depths := [depth for depth, folder in enumerate(folders) if _MASK_FOLDER.fullmatch(folder)]:
            masks.append((path, (*folders[: depths[-1]], "*", *folders[depths[-1] + 1 :], bare)))
        if bare != name:
            masks.append((path, (*folders, bare)))
        else:
            pictures[(*folders, name)].append(path)
        for depth, folder in enumerate(folders if bare == name and not depths else ()):
            if _is_folder_of_pictures(folder):
                pictures[(*folders[:depth], "*", *folders[depth + 1 :], name)].append(path)
    return {picture: mask for mask, key in masks for picture in pictures.get(key, ())}


def _is_folder_of_pictures(name: str) -> bool:
    return bool(re.search(r"im(a)?g|slide|scan|photo|raw|original|input|frame|wsi|tile|patch", name, re.IGNORECASE))
