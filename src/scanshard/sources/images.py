"""Photos: a folder for each class, or a table of labels."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import xxhash

from scanshard import storage
from scanshard.config.options import ConvertOptions
from scanshard.fields.image import Image
from scanshard.fields.schema import Schema
from scanshard.imaging.photos import open_photo, read_photo
from scanshard.sources.base import Catalog, Item, Probe, Record, Starter, image_record
from scanshard.sources.labelling.files import label_files, read_folders
from scanshard.sources.labelling.labelling import Labelling, label_unit, units_in
from scanshard.sources.labelling.suggestions import Suggestion, suggest_for_files
from scanshard.sources.labelling.table import require_table
from scanshard.sources.mask_pairs import mask_pairs
from scanshard.storage import FileInfo
from scanshard.support.console import log
from scanshard.support.errors import RejectedInput, ScanshardError
from scanshard.support.hashing import content_digest, pseudonym

_PAIRED_AT_LEAST = 10  # one file in so many
_VALUES_OF_A_MASK = 4
_FOLDERS_TRIED = 6
_SIDE = re.compile(r"(?<![a-z])(left|right)", re.IGNORECASE)


def read_size(path: str) -> dict[str, Any]:
    content = storage.read_bytes(path)
    image = open_photo(content, path)
    return {"bytes": len(content), "pixels": image.height * image.width, "content": xxhash.xxh3_128_hexdigest(content)}


def _refuse_masks(root: str, paths: Collection[str]) -> None:
    """A model would learn to tell the pictures from their masks, and score perfectly."""
    pairs = mask_pairs(paths)
    if len(pairs) * _PAIRED_AT_LEAST > len(paths):
        picture, mask = next(iter(pairs.items()))
        raise ScanshardError(
            f"{root} holds pictures with their masks, such as {picture} and {mask}, and `convert images` would take "
            "the masks for pictures. To segment them, save the pictures as TIFF and use `convert hubmap`. "
            "To classify them, move the masks away, or add --task class if they are meant as pictures."
        )


def _warn_of_drawn_classes(root: str, labels: Labelling) -> None:
    """Masks whose names match no picture's still give themselves away: they have only a few values."""
    samples: dict[Any, list[str]] = defaultdict(list)
    for path, label in labels.label.items():
        samples[label].append(path)

    def is_drawn(path: str) -> bool:
        with suppress(RejectedInput):
            pixels = read_photo(storage.read_bytes(storage.join(root, path)), path, None).pixels
            return 1 < len(np.unique(pixels[::2, ::2])) <= _VALUES_OF_A_MASK
        return False

    drawn = [paths[0] for paths in samples.values() if len(samples) <= _FOLDERS_TRIED and all(map(is_drawn, paths[:3]))]
    if 0 < len(drawn) < len(samples):
        log.warning(
            "The class of %s looks like masks, and a model would only learn to tell those from pictures. "
            "Move them away, or confirm them with --task class.",
            drawn[0],
        )


class ImagesSource:
    """A record for each photo."""

    starter = Starter(train=["model: cnn  # or a pretrained backbone, such as efficientnet", "size: 64", "epochs: 30"])

    def __init__(self, root: str, options: ConvertOptions) -> None:
        self._root, self._options = root, options

    @staticmethod
    def suggest(root: str, files: Sequence[FileInfo]) -> Suggestion:
        paths = [file.path for file in files]
        _refuse_masks(root, paths)
        has_classes = len(set(read_folders(paths)[1].values())) > 1
        found = suggest_for_files(root, {path: {} for path in paths}, has_classes)
        if not any(path.lower().endswith((".jpg", ".jpeg")) for path in paths):  # a JPEG is smallest as it is
            found.convert["encoding"] = "packed"
        return found

    def catalog(self, files: Sequence[FileInfo], probe: Probe) -> Catalog:
        options = self._options
        require_table(options)
        photos, rejects = probe(read_size, files)
        if options.task is None and not options.labels and not options.hints:
            _refuse_masks(self._root, photos)
        labels = label_files(options, self._root, photos, rejects)
        if options.task is None and not options.labels and not options.hints:
            _warn_of_drawn_classes(self._root, labels)
        split_of, items = labels.split_keeper(options), []
        for path, photo in photos.items():
            label, units = labels.label.get(path), labels.units_of(path)
            # Copies of one file stay together. A photo without a label is always predicted, so it is linked to none.
            copies = pseudonym("file", path) if label is None else pseudonym("content", photo["content"])
            group = labels.group.get(path) or labels.units["study"].get(path) or labels.folder.get(path)
            weight = photo["bytes"] * (options.size**2 / photo["pixels"] if options.size else 1) + 200
            links = (copies,) if group else ()
            items.append(Item(path, group or copies, label, split_of(path), weight=weight, links=links, details=units))
        # In a mirror, a finding on the left would be on the right.
        image = Image(flips="none" if any(map(_SIDE.search, labels.target.names)) else "mirror")
        known = units_in(items)
        schema = Schema(input=image, target=labels.target, label_unit=label_unit(items, known), units=dict(known))
        groups = "studies" if labels.units["study"] else "folders" if labels.folder else "identical files"
        reading = {"Groups": groups} | labels.reading
        return Catalog(items, labels.with_rejects(rejects), facts=dict(labels.facts), schema=schema, reading=reading)

    def read(self, item: Item) -> Iterator[Record]:
        content = storage.read_bytes(storage.join(self._root, item.path))
        photo = read_photo(content, item.path, self._options.size)
        record = image_record(item.path, photo.pixels, photo.jpeg)
        record.original = photo.pixels if photo.is_encoded_again else None
        record.columns |= {**item.details, "origin": xxhash.xxh3_128_hexdigest(content)}
        if photo.jpeg or self._options.size:  # the same pixels may come back without their notes, or as a PNG
            record.columns["plain_digest"] = content_digest(Image.raw_bytes(photo.full_size))
        yield record
