"""Takes the splits of existing TFRecord files from their names."""

from scanshard.cases.given_splits import split_in, split_to_keep
from scanshard.cases.label_suggestions import Suggestion
from scanshard.cases.table import Folder
from scanshard.sources.base import OPAQUE, Catalog, Source
from scanshard.support.config.options import ConvertOptions
from scanshard.support.errors import ScanshardError
from scanshard.support.storage.files import Files


def catalog(source: Source, folder: Folder) -> Catalog:
    found, options = source.catalog(folder.files, folder.probe), folder.options
    is_opaque, given = found.facts["layout"] == OPAQUE, {path: split_in(path) for path in folder.files.paths}
    if is_opaque and options.validation not in (0, ConvertOptions.validation):
        raise ScanshardError("--validation cannot apply to records whose layout is unknown. Leave it out.")
    all_given = {given[item.path] for item in found.items}
    for item in found.items:
        if is_opaque:  # what belongs together is unknown, so no split is invented
            item.split = given[item.path] or "train"
        else:
            item.split = item.split or split_to_keep(given[item.path], all_given, options)
    found.compact()
    return found


def suggest(kind: str, root: str, files: Files) -> Suggestion:
    return Suggestion(has_splits=True)
