"""Photos: a folder for each class, or a table of labels."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import xxhash

from scanshard.fields.image import Image
from scanshard.fields.schema import Schema
from scanshard.formats.photos import is_turned, open_photo, read_photo
from scanshard.sources.base import Catalog, Item, Probe, Record, Starter, image_record
from scanshard.sources.labelling.files import label_files, read_folders
from scanshard.sources.labelling.labelling import Labelling, label_unit, units_in
from scanshard.sources.labelling.suggestions import Suggestion, suggest_for_files
from scanshard.sources.labelling.table import require_table
from scanshard.sources.masks.pictures import add_mask, label_by_masks, mask_pictures, without_masks
from scanshard.sources.masks.suggestions import suggest_masks
from scanshard.support import storage
from scanshard.support.config.options import ConvertOptions
from scanshard.support.errors import RejectedInput, some_of
from scanshard.support.hashing import content_digest, pseudonym
from scanshard.support.messages import log
from scanshard.support.storage import FileInfo

_VALUES_OF_A_MASK = 4
_FOLDERS_TRIED = 6
_NUMBERED_FOLDER, _LEAST_FOLDERS = re.compile(r".*\d[^/]*/"), 5
_SIDE = re.compile(r"(?<![a-z])(left|right)", re.IGNORECASE)


def read_size(path: str) -> dict[str, Any]:
    content = storage.read_bytes(path)
    image = open_photo(content, path)
    found = {"bytes": len(content), "pixels": image.height * image.width, "content": xxhash.xxh3_128_hexdigest(content)}
    return found | ({"is_turned": True} if is_turned(image) else {})


def _group_by_numbered_folders(labels: Labelling) -> None:
    """Makes each numbered folder a group. Pictures with masks are often slices, with a folder for each scan."""
    folders = {path: match[0] for path in labels.label if (match := _NUMBERED_FOLDER.match(path))}
    if len(set(folders.values())) >= _LEAST_FOLDERS and not (labels.group or labels.folder):
        labels.folder = {path: pseudonym("folder", folder) for path, folder in folders.items()}


def _warn_of_drawn_classes(root: str, labels: Labelling) -> None:
    """Warns if a class folder seems to hold masks, which shows in their having only a few pixel values."""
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
            "Name their folder with --masks, or confirm them with --task class.",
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
        has_classes = len(set(read_folders(paths)[1].values())) > 1
        found = suggest_masks(root, paths) or suggest_for_files(root, {path: {} for path in paths}, has_classes)
        if not any(path.lower().endswith((".jpg", ".jpeg")) for path in paths):  # a JPEG is smallest as it is
            found.convert["encoding"] = "packed"
        return found

    def catalog(self, files: Sequence[FileInfo], probe: Probe) -> Catalog:
        options = self._options
        require_table(options)
        pairing = mask_pictures([file.path for file in files], options, self._root)
        photos, rejects = probe(read_size, without_masks(files, pairing))
        masked = label_by_masks(options, self._root, photos, photos, pairing, files, probe)
        labels = masked.labels if masked else label_files(options, self._root, photos, rejects)
        if masked:
            rejects += masked.rejects
            _group_by_numbered_folders(labels)
            if turned := [path for path in labels.label if photos[path].get("is_turned")]:
                log.warning(
                    "These photos are turned upright by their EXIF tags, and their masks are taken as drawn on the "
                    "upright picture: %s. Check that with `inspect --html`, and if they were not, remove the tags.",
                    some_of(turned, 3),
                )
        elif options.task is None and not options.labels and not options.hints:
            _warn_of_drawn_classes(self._root, labels)
        if options.hints and options.hints.unit_depth and not options.labels:
            labels.folder = _folders_above(photos, options.hints.unit_depth)
        split_of, items = labels.split_keeper(options), []
        for path, photo in photos.items():
            label, units = labels.label.get(path), labels.units_of(path)
            # Copies of one file stay together. A photo without a label is always predicted, so it is linked to none.
            copies = pseudonym("file", path) if label is None else pseudonym("content", photo["content"])
            group = labels.group.get(path) or labels.units["study"].get(path) or labels.folder.get(path)
            weight = photo["bytes"] * (options.size**2 / photo["pixels"] if options.size else 1) + 200
            links = (copies,) if group else ()
            items.append(Item(path, group or copies, label, split_of(path), weight=weight, links=links, details=units))
        items = list(masked.with_details(items)) if masked else items
        # In a mirror, a finding on the left would be on the right. Two classes of a mask may be sides by any name.
        has_sides = any(map(_SIDE.search, labels.target.names)) or (masked and labels.target.names[2:])
        image = Image(flips="none" if has_sides else "mirror")
        known = units_in(items)
        unit = "record" if masked else label_unit(items, known)
        schema = Schema(input=image, target=labels.target, label_unit=unit, units=dict(known))
        groups = "studies" if labels.units["study"] else "folders" if labels.folder else "identical files"
        reading = {"Groups": groups} | labels.reading
        rejects, facts = labels.with_rejects(rejects), dict(labels.facts)
        return Catalog(items, rejects, facts=facts, schema=schema, reading=reading, predicts_all=bool(masked))

    def read(self, item: Item) -> Iterator[Record]:
        content = storage.read_bytes(storage.join(self._root, item.path))
        photo = read_photo(content, item.path, self._options.size)
        record = image_record(item.path, photo.pixels, photo.jpeg)
        record.original = photo.pixels if photo.is_encoded_again else None
        record.columns |= {**item.details, "origin": xxhash.xxh3_128_hexdigest(content)}
        add_mask(record, self._root, photo.full_size.shape[:2])
        if photo.jpeg or self._options.size:  # the same pixels may come back without their notes, or as a PNG
            record.columns["plain_digest"] = content_digest(Image.raw_bytes(photo.full_size))
        yield record


def _folders_above(paths: Iterable[str], depth: int) -> dict[str, str]:
    """Groups new pictures by the folder `depth` levels above each, as the model's training data was grouped."""
    folders = {path: "/".join(path.split("/")[:-depth]) for path in paths}
    log.info(
        "As in training, each folder's pictures are pooled: %s.",
        some_of(sorted({each or "." for each in folders.values()})),
    )
    return {path: pseudonym("folder", folder) for path, folder in folders.items()}
