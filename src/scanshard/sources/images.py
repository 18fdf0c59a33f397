"""Photos: a folder for each class, or a table of labels."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import xxhash

from scanshard import storage
from scanshard.config.options import ConvertOptions
from scanshard.imaging.photos import open_photo, read_photo
from scanshard.sources.base import Catalog, Item, Probe, Record, image_record
from scanshard.sources.given_splits import split_called, split_to_keep
from scanshard.sources.labels import Labels, join_labels, require_table
from scanshard.storage import FileInfo
from scanshard.support.hashing import pseudonym


def read_size(path: str) -> dict[str, Any]:
    content = storage.read_bytes(path)
    image = open_photo(content, path)
    return {"bytes": len(content), "pixels": image.height * image.width, "content": xxhash.xxh3_128_hexdigest(content)}


class ImagesSource:
    def __init__(self, root: str, options: ConvertOptions) -> None:
        self._root, self._options = root, options

    def catalog(self, files: Sequence[FileInfo], probe: Probe) -> Catalog:
        options = self._options
        require_table(options)
        photos, rejects = probe(read_size, files)
        given = {path: split_called(path.partition("/")[0]) for path in photos}
        labels, facts = _labels_from_folders(photos), {}
        if options.labels and photos:
            labels = join_labels(options, self._root, photos, rejects)
            facts = labels.report(options.labels, [path for path in photos if given[path] != "test"])
        catalog = Catalog([], labels.with_rejects(rejects), labels.classes, facts)
        all_given = set(given.values())
        for path, photo in photos.items():
            label = None if given[path] == "test" else labels.label.get(path)
            # Copies of one file stay together. A test photo is always predicted, so it is linked to none.
            copies = pseudonym("file", path) if label is None else pseudonym("content", photo["content"])
            catalog.items.append(
                Item(
                    path,
                    labels.group.get(path, copies),
                    label,
                    "test" if label is None else split_to_keep(given[path], all_given, options),
                    weight=photo["bytes"] * (options.size**2 / photo["pixels"] if options.size else 1) + 200,
                    links=(copies,) if path in labels.group else (),
                )
            )
        return catalog

    def read(self, item: Item) -> Iterator[Record]:
        photo = read_photo(storage.read_bytes(storage.join(self._root, item.path)), item.path, self._options.size)
        yield image_record(item.path, photo.pixels, photo.jpeg)


def _labels_from_folders(paths: Iterable[str]) -> Labels:
    """The class is the first folder, or the second under `train/` or `val/`."""
    names = {}
    for path in paths:
        folders = path.split("/")[:-1]
        given = split_called(folders[0]) if folders else None
        if given != "test" and len(folders) > bool(given):
            names[path] = folders[bool(given)]
    classes = sorted(set(names.values()))
    if all(name.isdecimal() for name in classes):
        classes.sort(key=int)
    number = {name: position for position, name in enumerate(classes)}
    return Labels(classes, {path: number[name] for path, name in names.items()})
