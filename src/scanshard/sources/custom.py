"""Stands between Scanshard and a user's own kind."""

from collections.abc import Iterator, Mapping, Sequence

from scanshard.fields.image import Image
from scanshard.formats.resize import resize_area
from scanshard.sources.base import Catalog, Item, Probe, Record, SettlesAfterSplit, Source, UsesAttachments
from scanshard.sources.items import each_item, items_of
from scanshard.support.config.options import ConvertOptions
from scanshard.support.errors import ScanshardError
from scanshard.support.storage import FileInfo


class CustomSource:
    """Applies `--size`, unless the kind says in `applies` that it does so itself."""

    def __init__(self, own: Source, options: ConvertOptions) -> None:
        self._own, self._options = own, options
        self.applies: Sequence[str] = getattr(own, "applies", ())

    def catalog(self, files: Sequence[FileInfo], probe: Probe) -> Catalog:
        return self._own.catalog(files, probe)

    def settle(self, catalog: Catalog) -> None:
        if isinstance(self._own, SettlesAfterSplit):
            catalog.items, catalog.columns = list(each_item(catalog.columns)), items_of(())
            self._own.settle(catalog)
            catalog.compact()

    def use(self, attachments: Mapping[str, bytes]) -> None:
        if isinstance(self._own, UsesAttachments):
            self._own.use(attachments)

    def read(self, item: Item) -> Iterator[Record]:
        for record in self._own.read(item):
            if self._options.labels and "labels" not in self.applies:  # the table's label replaces the source's own
                record.label = None
            if self._options.size and "size" not in self.applies:
                _resize(record, self._options.size)
            yield record


def _resize(record: Record, size: int) -> None:
    if "encoding" not in record.features or "mask" in record.features:
        raise ScanshardError(
            f"--size resizes images without masks, and the record '{record.id}' is none. Leave it out."
        )
    features, columns = Image.encode(resize_area(Image.pixels_in(record.features), size, size))
    record.features |= features
    record.columns |= columns
    record.original = None
