"""Gives the cases that a guess has found either their masks or their labels, whatever their kind."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from scanshard.cases.finders import file_finders
from scanshard.cases.folders import with_folders
from scanshard.cases.label_table import LabelTable, label_cases
from scanshard.cases.table import CaseTable, Folder
from scanshard.sources.base import Reject
from scanshard.sources.masks.classes import wants_masks
from scanshard.sources.rows import Cases, Mask
from scanshard.support.config.options import ConvertOptions
from scanshard.support.errors import some_of
from scanshard.support.messages import counted, log

Instances = NDArray[np.bytes_] | None


def looks_for_masks(options: ConvertOptions) -> bool:
    """Whether the masks beside volumes or slides are read. They are by default, unless a table gives the labels."""
    if (wanted := wants_masks(options)) is not None:
        return wanted
    # A table may be there only for its groups or splits.
    return not options.labels or (not options.label_column and bool(options.group_column or options.split_column))


def add_labels(
    table: CaseTable, folder: Folder, are_classes: Callable[[Cases], bool], instances: Instances = None
) -> None:
    """Labels the cases from `--labels`, or else from their folders if `are_classes` takes those for classes."""
    options = folder.options
    if options.task != "none" and table.cases:
        with_folders(table, options, None if options.labels else are_classes)
        if options.labels:
            label_cases(table, folder, instances)


def add_masks(
    table: CaseTable,
    folder: Folder,
    masks_of: Mapping[str, Sequence[Mask]],
    instances: Instances = None,
    joined: LabelTable | None = None,
    remedy: str = "",
) -> None:
    """A table of `--labels` then gives patients and splits, and lists the cases of the study."""
    options, masks = folder.options, list(masks_of.values())
    codes = np.full(len(table.cases), -1, np.int32)
    codes[table.cases.paths.positions(list(masks_of))] = np.arange(len(masks))
    table.cases = table.cases.divided(codes, lambda case, at: case.but(masks=None if at < 0 else masks[at]))
    with_folders(table, options)
    if options.labels:
        finders = file_finders(folder.root, table.cases, instances)
        (joined or LabelTable(options, folder.root, table.cases.paths, finders, others=[])).fill(table, {})
        unlisted = table.cases.where(lambda case: case.is_labelled and not (case.place or options.hints)).paths
        table.leave_out([Reject(path, "skipped", "no row of --labels names it") for path in unlisted])
    bare = table.cases.where(lambda case: case.masks is None and case.is_expected).paths
    table.facts["unlabelled_files"] = len(bare)
    if bare and not (remedy and options.hints):
        log.warning("No mask was found for %s: %s.%s", counted(len(bare), "image"), some_of(bare), remedy)


def orphans(masks: Sequence[str]) -> list[Reject]:
    if masks:
        log.warning(
            "No image was found for %s: %s. Pair them in the table that `scanshard cases` writes.",
            *(counted(len(masks), "mask"), some_of(masks)),
        )
    return [Reject(path, "skipped", "it is a mask, and no image was found for it") for path in masks]


def unused(masks: Sequence[str]) -> list[Reject]:
    return [Reject(path, "skipped", "it is a mask, and the task is another") for path in masks]
