"""Gives a user's own kind the labels, groups and splits that the built-in kinds have."""

from scanshard.cases.given_splits import read_splits
from scanshard.cases.groups import group_cases
from scanshard.cases.label_suggestions import Suggestion, suggest_labels
from scanshard.cases.labelling import add_labels
from scanshard.cases.labels import read_target
from scanshard.cases.patients import named_patients
from scanshard.cases.table import CaseTable, Folder
from scanshard.fields.schema import Schema
from scanshard.sources.base import Catalog
from scanshard.sources.custom import CustomSource
from scanshard.sources.rows import Case, label_unit, units_in
from scanshard.support import storage
from scanshard.support.columns import ByPath, Names
from scanshard.support.errors import ScanshardError
from scanshard.support.storage.files import Files


def catalog(source: CustomSource, folder: Folder) -> Catalog:
    options = folder.options
    if options.cases:
        raise ScanshardError("--cases is for the built-in kinds. Give your own kind a table with --labels.")
    if options.classes and "classes" not in source.applies:
        raise ScanshardError(
            "--classes chooses among the classes of masks, and this kind does not use it. Leave it out. "
            "To put a table's classes in order, number them."
        )
    found = source.catalog(list(map(storage.as_modified, folder.files)), folder.probe)
    paths = Names.of(sorted({item.path for item in found.items}))
    patients = dict(named_patients(paths))
    for item in found.items:
        item.links = (*item.links, *filter(None, [patients[item.path]]))
    if options.labels and "labels" not in source.applies and found.items:
        _label(found, paths, folder)
    found.compact()
    return found


def _label(found: Catalog, paths: Names, folder: Folder) -> None:
    table = CaseTable(ByPath.of((path, Case({"is_grouped": True})) for path in paths), found.rejects)
    add_labels(table, folder, bool)
    read_splits(table, folder.options)
    group_cases(table, folder.options, is_split=not folder.options.hints)
    target, cases = read_target(table, folder.options), dict(table.cases)
    for item in found.items:
        row = cases[item.path].item(has_patient=False)
        item.label, item.split, item.units = row.label, row.split, row.units
        item.links = (*item.links, item.group, row.group)
        item.group = row.group if "patient" in row.units else item.group
    found.compact()
    schema, items = found.schema or Schema(target=target), found.columns
    found.schema = schema.replace(target=target, units=schema.units | units_in(items), label_unit=label_unit(items))
    found.rejects, found.facts, found.reading = table.rejects, found.facts | table.facts, found.reading | table.reading


def suggest(kind: str, root: str, files: Files) -> Suggestion:
    return suggest_labels(root, files, lambda _: {}, lambda _: False, needs_labels=False)
