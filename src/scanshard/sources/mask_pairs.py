"""Finds the pictures that are masks of other pictures, by their names, for the kind `hubmap`.

The other kinds use `masks/pairing.py`, which accepts more layouts. `hubmap` keeps these narrower rules, so that the
same folder keeps giving the same dataset.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator

_PICTURE = re.compile(r"(\.ome)?\.(tiff?|svs|ndpi|btf|tf8|png|jpe?g|bmp|gif|webp)$", re.IGNORECASE)
_MASK = r"masks?|labels?|seg(mentations?)?|gt|ground[_ -]?truths?|annotations?"
_MASK_SUFFIX = re.compile(rf"[_. -]({_MASK})$", re.IGNORECASE)
_MASK_FOLDER = re.compile(rf"(.*[_ -])?({_MASK})([_ -].*|Tr|Ts)?", re.IGNORECASE)
_PICTURE_FOLDER = re.compile(r"im(a)?g|slide|scan|photo|raw|original|input|frame|wsi|tile|patch", re.IGNORECASE)

Key = tuple[str, ...]  # folders and a name, with * for the folder in which a picture and its mask differ


def mask_pairs(paths: Iterable[str], *, has_classes: bool = True) -> dict[str, str]:
    """Returns the mask of each picture that has one.

    A mask lies beside its picture with a suffix, or has its name and lies in a folder of masks. That folder is inside
    the picture's folder or beside it. With `has_classes`, a folder beside it counts only if the picture's folder has a
    name like `images`, since other folders may be classes.

    >>> mask_pairs(["a.tif", "a_mask.png", "images/b.jpg", "masks/b.png", "mask/1.jpg", "x/1.jpg", "c.tif", "gt/c.png"])
    {'a.tif': 'a_mask.png', 'images/b.jpg': 'masks/b.png', 'c.tif': 'gt/c.png'}
    """
    pictures: dict[Key, list[str]] = defaultdict(list)
    masks: list[tuple[str, Key]] = []
    for path in filter(_PICTURE.search, paths):
        *folders, name = _PICTURE.sub("", path).split("/")
        masks += [(path, key) for key in _keys_as_mask(folders, name)]
        if not _MASK_SUFFIX.search(name):
            pictures[(*folders, name)].append(path)
            for depth, folder in enumerate(folders):
                if not _MASK_FOLDER.fullmatch(folder) and (not has_classes or _PICTURE_FOLDER.search(folder)):
                    pictures[(*folders[:depth], "*", *folders[depth + 1 :], name)].append(path)
    return {picture: mask for mask, key in masks for picture in pictures.get(key, ())}


def is_named_like_a_mask(path: str) -> bool:
    *folders, name = _PICTURE.sub("", path).split("/")
    return bool(_PICTURE.search(path)) and any(_keys_as_mask(folders, name))


def _keys_as_mask(folders: list[str], name: str) -> Iterator[Key]:
    bare = _MASK_SUFFIX.sub("", name)
    if bare != name:
        yield (*folders, bare)
    for depth in [depth for depth, folder in enumerate(folders) if _MASK_FOLDER.fullmatch(folder)][-1:]:
        yield (*folders[:depth], "*", *folders[depth + 1 :], bare)
        yield (*folders[:depth], *folders[depth + 1 :], bare)
