"""Labels image files from the table if there is one, and otherwise from the folders that they lie in."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from scanshard.config.options import ConvertOptions
from scanshard.fields.classes import Class
from scanshard.sources.base import Reject
from scanshard.sources.labelling.labelling import Labelling
from scanshard.sources.labelling.splits import split_called
from scanshard.sources.labelling.table import LabelTable, file_finders
from scanshard.support.console import counted, log
from scanshard.support.errors import some_of


def label_files(
    options: ConvertOptions,
    root: str,
    headers: Mapping[str, Mapping[str, Any]],
    rejects: Sequence[Reject],
    *,
    wanted: Collection[str] | None = None,
    are_classes: Callable[[Mapping[str, str]], bool] = lambda _: True,
) -> Labelling:
    """`headers` holds each readable file, of which only the `wanted` are converted.

    `are_classes` is given each file's folder, and says whether those folders are classes.
    """
    wanted = headers.keys() if wanted is None else wanted
    if options.task == "none" or not wanted:
        return Labelling()
    splits, folders = read_folders(wanted)
    if options.labels:
        table = LabelTable(options, root, headers, file_finders(root, headers))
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
    if splits and not options.split_column:
        found.split = splits
        found.reading["Splits"] = "the names of the folders"
    return found


def read_folders(paths: Collection[str]) -> tuple[dict[str, str], dict[str, str]]:
    """Returns each file's split, and the folder that may be its class, as far as it has them.

    >>> read_folders(["x/train/cat/1.jpg", "x/test/2.jpg"])
    ({'x/train/cat/1.jpg': 'train', 'x/test/2.jpg': 'test'}, {'x/train/cat/1.jpg': 'cat'})
    """
    names = {path: path.split("/")[:-1] for path in paths}
    depth = _depth_of_splits(list(names.values()))
    tops = {own[depth].lower() for own in names.values() if len(own) > depth}
    splits: dict[str, str] = {}
    folders: dict[str, str] = {}
    for path, own in names.items():
        below = own[depth:]
        split = split_called(below[0]) if below and f"in{below[0].lower()}" not in tops else None  # valid and invalid
        splits |= {path: split} if split else {}
        folders |= {path: below[bool(split)]} if len(below) > bool(split) else {}

    # Some downloads keep their unlabelled test files in a folder of any name, such as test/unknown.
    tested = {name for path, name in folders.items() if splits.get(path) == "test"}
    others = {name.casefold() for path, name in folders.items() if splits.get(path) != "test"}
    if not (others & {name.casefold() for name in tested}) and (others or len(tested) < 2):
        folders = {path: name for path, name in folders.items() if splits.get(path) != "test"}
    return splits, folders


def _depth_of_splits(paths: Sequence[list[str]]) -> int:
    """Split folders may lie below folders that all files share."""
    for depth in range(max(map(len, paths), default=0)):
        names = {own[depth] if len(own) > depth else "" for own in paths}
        if any(map(split_called, names)):
            return depth
        if len(names) > 1:
            break
    return 0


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
