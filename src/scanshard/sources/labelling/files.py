"""Labels image files from the table if there is one, and otherwise from the folders that they lie in."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from scanshard.fields.classes import Class
from scanshard.sources.base import Reject
from scanshard.sources.labelling.groups import patient_folders, person, warn_of_subfolders
from scanshard.sources.labelling.labelling import Labelling
from scanshard.sources.labelling.splits import split_called, split_in
from scanshard.sources.labelling.table import LabelTable, file_finders
from scanshard.support.config.options import ConvertOptions
from scanshard.support.errors import some_of
from scanshard.support.hashing import pseudonym
from scanshard.support.messages import counted, log

_SPLIT_WORD = r"train(ing)?|test(ing)?|val(id(ation)?)?|dev"


def label_files(
    options: ConvertOptions,
    root: str,
    headers: Mapping[str, Mapping[str, Any]],
    rejects: Sequence[Reject],
    *,
    wanted: Collection[str] | None = None,
    are_classes: Callable[[Mapping[str, str]], bool] = lambda _: True,
    has_patients: bool = False,
) -> Labelling:
    """Gives files their labels, groups and splits.

    `headers` holds each readable file, of which only the `wanted` are converted. `are_classes` is given each file's
    folder, and says whether those folders are classes. `has_patients` says that the files name their own patients. If
    they do not, the files in a folder that is named like a patient form a group.
    """
    wanted = headers if wanted is None else wanted
    if options.task == "none" or not wanted:
        return Labelling()
    splits, folders = read_folders(wanted)
    if options.labels:
        folders = {}  # they are not needed, and there may be millions
        table = LabelTable(options, root, headers, file_finders(root, headers))
        # Where train/ and test/ both count their files from 0, train.csv is about those in train/.
        split = split_in(options.labels.rpartition("/")[2])
        if table.join.hits < len(table.join.matches) and split in splits.values():
            own = {path: header for path, header in headers.items() if splits.get(path) == split}
            table = LabelTable(options, root, own, file_finders(root, own))
        if not has_patients:
            table.warn_of_unused_groups()
        found = table.labelling(wanted, [reject.path for reject in rejects])
        unlabelled = [path for path in wanted if path not in found.label and splits.get(path) != "test"]
        found.facts["unlabelled_files"] = len(unlabelled)
        if unlabelled:
            log.warning(
                "%s had no label in %s: %s.", counted(len(unlabelled), "file"), options.labels, some_of(unlabelled)
            )
    else:
        is_labelled = folders and (options.hints is None or options.hints.task == "class") and are_classes(folders)
        found = _by_folder(folders) if is_labelled else Labelling()
    has_folders = _add_layout(found, wanted, splits, options, has_patients)
    if found.label and not (has_patients or has_folders or options.labels or options.hints):
        warn_of_subfolders(folders)
    return found


def group_files(
    found: Labelling, table: LabelTable | None, wanted: Collection[str], options: ConvertOptions, *, has_patients: bool
) -> None:
    """Adds groups and splits to labels that are masks, from the table if there is one and from the folders."""
    if table:
        table.add_groups(found, wanted)
        if not has_patients:
            table.warn_of_unused_groups()
    _add_layout(found, wanted, read_folders(wanted)[0], options, has_patients)


def _add_layout(
    found: Labelling, wanted: Collection[str], splits: dict[str, str], options: ConvertOptions, has_patients: bool
) -> bool:
    """Takes groups and splits from the folders' names. Returns whether those named any patient."""
    named = {}
    if not has_patients and not found.group and (found.label or options.hints):
        named = patient_folders(wanted, splits, found.target.names)
        found.group = {path: pseudonym("folder", name) for path, name in named.items()}
        found.person = {path: person(name.partition(" ")[2]) for path, name in named.items()}
        found.reading |= {"Groups": "the folders that are named like patients"} if named else {}
    if splits and not options.split_column:
        found.split = splits
        found.reading["Splits"] = "the names of the folders"
    return bool(named)


def read_folders(paths: Collection[str]) -> tuple[dict[str, str], dict[str, str]]:
    """Returns each file's split, and the folder that may be its class, as far as it has them.

    >>> read_folders(["x/train/cat/1.jpg", "x/test/2.jpg"])
    ({'x/train/cat/1.jpg': 'train', 'x/test/2.jpg': 'test'}, {'x/train/cat/1.jpg': 'cat'})
    """
    names = {parent: parent.split("/")[:-1] for parent in set(map(_parent, paths))}
    depth, split_of = _split_folders(list(names.values()))
    start = depth if len({tuple(own[:depth]) for own in names.values()}) == 1 else 0  # or the classes come first
    splits: dict[str, str] = {}  # by parent, like the folders
    folders: dict[str, str] = {}
    for parent, own in names.items():
        split = split_of.get(own[depth]) if len(own) > depth else None
        splits |= {parent: split} if split else {}
        others = [name for at, name in enumerate(own) if at >= start and not (split and at == depth)]
        folders |= {parent: others[0]} if others else {}

    # Some downloads keep their unlabelled test files in a folder of any name, such as test/unknown.
    tested = {name for parent, name in folders.items() if splits.get(parent) == "test"}
    known = {name.casefold() for parent, name in folders.items() if splits.get(parent) != "test"}
    if not (known & {name.casefold() for name in tested}) and (known or len(tested) < 2):
        folders = {parent: name for parent, name in folders.items() if splits.get(parent) != "test"}
    return _by_path(paths, splits), _by_path(paths, folders)


def _parent(path: str) -> str:
    return path[: path.rfind("/") + 1]


def _by_path(paths: Collection[str], by_parent: Mapping[str, str]) -> dict[str, str]:
    return {path: value for path in paths if (value := by_parent.get(_parent(path)))} if by_parent else {}


def _split_folders(paths: Sequence[list[str]]) -> tuple[int, dict[str, str]]:
    """How deep the split folders lie, and the split of each. They may lie below shared folders, or below classes."""
    forks = 0
    for depth in range(max(map(len, paths), default=0)):
        names = {own[depth] if len(own) > depth else "" for own in paths}
        lower = {name.lower() for name in names}
        found = {name: split for name in names if (split := split_called(name)) and f"in{name.lower()}" not in lower}
        # Longer names are splits if they differ only in that word, as seg_train and seg_test do.
        longer = {name: split for name in names if (split := split_in(name))}
        if not found and len({re.sub(_SPLIT_WORD, "", name.lower()) for name in longer}) == 1 < len(longer):
            found = longer
        if found and (not forks or ("train" in found.values() and len(set(found.values())) > 1)):
            return depth, found
        if (forks := forks + (len(names) > 1)) > 1:
            break
    return 0, {}


def _by_folder(folders: Mapping[str, str]) -> Labelling:
    spelling: dict[str, str] = {}
    for name in sorted(set(folders.values())):
        spelling.setdefault(name.casefold(), name)  # train/Cat and val/cat are one class
    classes = list(spelling.values())
    if all(name.isdecimal() for name in classes):
        classes.sort(key=int)
    number = {name.casefold(): position for position, name in enumerate(classes)}
    found = Labelling(Class(names=classes), {path: number[name.casefold()] for path, name in folders.items()})
    found.reading["Labels"] = "the names of the folders; --task none leaves them out"
    return found
