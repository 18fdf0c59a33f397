"""Gives a user's own kind the options that the built-in kinds have."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from scanshard.fields.image import Image
from scanshard.fields.schema import Schema
from scanshard.formats.resize import resize_area
from scanshard.sources.base import Catalog, Item, Probe, Record, SettlesAfterSplit, Source, UsesAttachments
from scanshard.sources.items import Items
from scanshard.sources.labelling.files import label_files
from scanshard.sources.labelling.labelling import label_unit, units_in
from scanshard.support.config.options import ConvertOptions
from scanshard.support.errors import ScanshardError
from scanshard.support.storage import FileInfo

_UNITS = "scanshard units"  # a key among an item's details


class CustomSource:
    """Applies `--labels` and `--size` around a user's source, unless that source reads the option itself."""

    def __init__(self, own_class: type[Source], root: str, options: ConvertOptions) -> None:
        self._root, self._options = root, options
        self._read_options: set[str] = set()
        is_watched = options.labels or options.size or options.classes
        self._own = own_class(root, _watched(options, self._read_options) if is_watched else options)

    def catalog(self, files: Sequence[FileInfo], probe: Probe) -> Catalog:
        catalog = self._own.catalog(files, probe)
        catalog.items = catalog.items or list(catalog.columns)
        if self._options.classes and "classes" not in self._read_options:
            raise ScanshardError(
                "--classes chooses among the classes of masks, and this kind does not use it. Leave it out. "
                "To put a table's classes in order, number them."
            )
        if not self._options.labels or "labels" in self._read_options or not catalog.items:
            return catalog
        paths: dict[str, dict[str, Any]] = {item.path: {} for item in catalog.items}
        found = label_files(self._options, self._root, paths, catalog.rejects)
        split_of = found.split_keeper(self._options)
        for item in catalog.items:
            item.label, item.split = found.label.get(item.path), split_of(item.path)
            if (group := found.group.get(item.path) or found.folder.get(item.path)) and group != item.group:
                item.links, item.group = (*item.links, item.group), group
        labelled = [dataclasses.replace(item, details=found.units_of(item.path)) for item in catalog.items]
        for item, known in zip(catalog.items, labelled, strict=True):
            item.details = {**item.details, _UNITS: known.details}
        schema, units = catalog.schema or Schema(target=found.target), units_in(labelled)
        catalog.schema = schema.replace(
            target=found.target, units={**schema.units, **units}, label_unit=label_unit(labelled, units)
        )
        catalog.rejects = found.with_rejects(catalog.rejects)
        catalog.facts |= found.facts
        catalog.reading |= found.reading
        return catalog

    def settle(self, catalog: Catalog) -> None:
        if isinstance(self._own, SettlesAfterSplit):
            catalog.items, catalog.columns = list(catalog.columns), Items()
            self._own.settle(catalog)
            catalog.compact()

    def use(self, attachments: Mapping[str, bytes]) -> None:
        if isinstance(self._own, UsesAttachments):
            self._own.use(attachments)

    def read(self, item: Item) -> Iterator[Record]:
        for record in self._own.read(item):
            if _UNITS in item.details:  # the table's label replaces the source's own
                record.label, record.columns = None, record.columns | item.details[_UNITS]
            if self._options.size and "size" not in self._read_options:
                _resize(record, self._options.size)
            yield record


def _watched(options: ConvertOptions, read: set[str]) -> ConvertOptions:
    """Returns a copy of the options that adds the name of each option that is read to `read`.

    The first release left `--labels` and `--size` to the source, so some users' kinds apply them by themselves.
    """

    def note(self: object, name: str) -> Any:
        read.add(name)
        return object.__getattribute__(self, name)

    watching = type(type(options).__name__, (type(options),), {"__getattribute__": note})
    return watching(**vars(options))


def _resize(record: Record, size: int) -> None:
    if "encoding" not in record.features or "mask" in record.features:
        raise ScanshardError(
            f"--size resizes images without masks, and the record '{record.id}' is none. Leave it out."
        )
    features, columns = Image.encode(resize_area(Image.pixels_in(record.features), size, size))
    record.features |= features
    record.columns |= columns
    record.original = None
