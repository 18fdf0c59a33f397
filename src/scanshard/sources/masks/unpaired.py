"""Reports the images that have no mask, and the masks that have no image."""

from collections.abc import Sequence

from scanshard.sources.base import Reject
from scanshard.sources.labelling.labelling import Labelling
from scanshard.support.errors import some_of
from scanshard.support.messages import counted, log


def warn_of_unmasked(paths: Sequence[str], labels: Labelling) -> None:
    if unmasked := [path for path in paths if labels.split.get(path) != "test"]:
        log.warning("No mask was found for %s: %s.", counted(len(unmasked), "image"), some_of(unmasked))
    labels.facts["unlabelled_files"] = len(unmasked)


def warn_of_orphans(masks: Sequence[str]) -> list[Reject]:
    if masks:
        log.warning(
            "No image was found for %s: %s. A mask needs its image's name.", counted(len(masks), "mask"), some_of(masks)
        )
    return [Reject(path, "skipped", "it is a mask, and no image was found for it") for path in masks]
