"""Joins the scans that a row names into one volume, and keeps the volumes whose channels are alike."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from scanshard.fields.volume import channel_titles
from scanshard.formats.volumes.grid import Grid
from scanshard.sources.base import Reject
from scanshard.sources.rows import Case
from scanshard.sources.volumes.scans import Scan
from scanshard.support.config.options import Hints
from scanshard.support.errors import some_of


@dataclass
class Combined:
    """One example: a scan, or several that are its channels."""

    id: str
    case: Case
    scans: list[Scan]
    channel_names: tuple[str, ...] = ()  # if there are several scans
    problem: str = ""  # why it cannot be used

    @classmethod
    def of(cls, path: str, case: Case, scans: Mapping[str, Scan]) -> "Combined":
        images = list(case.channels.values()) or [path]
        found = cls(path, case, [scans[image] for image in images if image in scans], tuple(case.channels))
        middle = found.grid.corners().mean(axis=0)
        if unread := [image for image in images if image not in scans]:
            found.problem = f"one of its channels cannot be read ({some_of(unread)}); repair that"
        elif apart := [scan.id for scan in found.scans[1:] if not scan.grid.contains(middle)]:
            found.problem = f"its channel {apart[0]} lies elsewhere in the patient; register the channels to each other"
        return found

    @property
    def grid(self) -> Grid:
        return self.scans[0].grid

    @property
    def channels(self) -> tuple[str, ...]:
        count = sum(scan.channels for scan in self.scans)
        return self.channel_names if len(self.channel_names) == count else tuple(f"{at:04d}" for at in range(count))


def order_as_in_model(volume: Combined, described: Sequence[str], hints: Hints) -> None:
    """Puts a case's channels in the model's order, or notes that it has other channels.

    `described` are the titles that `dataset.json` gives to numbered channels.
    """
    titles, wanted = channel_titles(volume.channels, described), hints.channel_titles
    if len(volume.scans) == len(titles) and sorted(titles) == sorted(wanted):
        volume.scans, volume.channel_names = [volume.scans[titles.index(title)] for title in wanted], hints.channels
    elif titles not in ((), wanted):
        problem = f"it has other channels than the model ({some_of(titles)}, and not {some_of(wanted)})"
        volume.problem = volume.problem or f"{problem}; name and order them as in the training data"


def keep_alike(
    volumes: Sequence[Combined], hints: Hints | None
) -> tuple[list[Combined], tuple[str, ...], list[Reject]]:
    """Returns the volumes that have the usual channels and no problem, those channels, and the rejects."""
    usable = [volume for volume in volumes if not volume.problem]
    masked = [volume for volume in usable if volume.case.masks is not None]
    votes = Counter(volume.channels for volume in masked or usable)
    channels = hints.channels if hints else max(votes, key=votes.__getitem__, default=())
    kept, rejects = [], [Reject(volume.id, "rejected", volume.problem) for volume in volumes if volume.problem]
    for volume in usable:
        if volume.channels == channels or (len(volume.scans) == 1 and len(volume.channels) == len(channels)):
            kept.append(volume)
        else:
            reason = f"it has other channels than expected ({some_of(volume.channels)}, and not {some_of(channels)})"
            is_extra = masked and volume.case.masks is None and not hints
            rejects.append(Reject(volume.id, "skipped" if is_extra else "rejected", f"{reason}; complete or remove it"))
    return kept, channels, rejects
