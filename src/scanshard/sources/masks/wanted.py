"""Tells from the options whether the labels are to be masks."""

from scanshard.support.config.options import ConvertOptions
from scanshard.support.errors import ScanshardError


def wants_masks(options: ConvertOptions) -> bool | None:
    """Returns None if the options leave it open, so that the data decides."""
    is_told = bool(options.masks or options.classes or options.rle or options.unannotated == "ignore")
    if options.task not in (None, "mask") and is_told:
        raise ScanshardError(
            f"--task {options.task} has no masks. Leave it out, or the options about masks, such as --classes."
        )
    if options.hints:
        return options.hints.task == "labelmap"
    return options.task == "mask" if options.task else is_told or None


def looks_for_masks(options: ConvertOptions) -> bool:
    """Whether the masks beside volumes or slides are read. They are by default, unless a table gives the labels."""
    if (wanted := wants_masks(options)) is not None:
        return wanted
    # A table may be there only for its groups or splits.
    return not options.labels or (not options.label_column and bool(options.group_column or options.split_column))
