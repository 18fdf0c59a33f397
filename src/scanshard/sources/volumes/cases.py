"""Joins the scans and the masks that a row names into one volume, and checks that they fit each other."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from scanshard.fields.label_map import BACKGROUND
from scanshard.fields.volume import channel_titles
from scanshard.formats.volumes.grid import Grid
from scanshard.sources.base import Reject
from scanshard.sources.masks.classes import Classes, Structure, structures_in
from scanshard.sources.rows import Case, Mask
from scanshard.sources.volumes.descriptions import Description, description_for
from scanshard.sources.volumes.scans import Scan
from scanshard.support.config.options import Hints
from scanshard.support.errors import some_of
from scanshard.support.messages import counted, log

_LABEL_IMAGE = "label image"


@dataclass
class VolumeCase:
    """One example: a scan, or several that are its channels."""

    id: str
    case: Case
    scans: list[Scan]
    channel_names: tuple[str, ...] = ()  # if there are several scans
    problem: str = ""  # why it cannot be used

    @classmethod
    def of(cls, path: str, case: Case, scans: Mapping[str, Scan]) -> "VolumeCase":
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


def order_as_in_model(volume: VolumeCase, described: Sequence[str], hints: Hints) -> None:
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
    volumes: Sequence[VolumeCase], hints: Hints | None
) -> tuple[list[VolumeCase], tuple[str, ...], list[Reject]]:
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


@dataclass
class DrawingFile:
    """One file of masks: a label image, an RTSTRUCT or a SEG."""

    path: str
    form: str
    structures: list[tuple[Any, Structure, float]]  # each with its key in the file, and its size in cubic millimetres
    by_index: bool = False  # whether it has no geometry of its own, and takes the image's


def drawings_of(
    volumes: Sequence[VolumeCase], probes: Mapping[str, Any], descriptions: Mapping[str, Description]
) -> dict[str, list[DrawingFile]]:
    """The files that are drawn on each volume. One whose mask does not fit it is given a `problem`."""
    for volume in volumes:
        for mask in volume.case.masks or ():
            volume.problem = volume.problem or _misfit(volume.scans[0], mask.source, probes[mask.source])
    usable = [volume for volume in volumes if volume.case.masks is not None and not volume.problem]
    images = {mask for volume in usable for mask in volume.case.masks or () if "values" in probes[mask.source]}
    named = structures_in({mask: _value_names(probes[mask.source]) for mask in images})

    def drawing(scan: Scan, mask: Mask) -> DrawingFile:
        own, structures = probes[mask.source], []
        if mask not in named:
            structures = [(key, Structure(name), area * scan.grid.spacing[0]) for key, name, area in own["structures"]]
            return DrawingFile(mask.source, own["drawing"], structures)
        listed, by_index = description_for(mask.source, descriptions).labels, not (own["placed"] and scan.is_placed)
        size = (scan.grid if by_index else Grid.of(*own["grid"])).voxel_ml * 1000
        for layer, value, count, name in own["values"]:
            name = name or (BACKGROUND if layer == 0 and _is_one_hot(own) else "")
            structure = named[mask][layer, value]
            title = name or listed.get(structure.value, structure.name)
            structures.append((f"{layer}/{value}", Structure(title, "" if name else structure.value), count * size))
        return DrawingFile(mask.source, _LABEL_IMAGE, structures, by_index)

    return {volume.id: [drawing(volume.scans[0], mask) for mask in volume.case.masks or ()] for volume in usable}


def structures_of(drawings: Sequence[DrawingFile]) -> list[Structure]:
    return [structure for drawing in drawings for _, structure, size in drawing.structures if size]


def labelled(drawn: Mapping[str, list[DrawingFile]], classes: Classes) -> dict[str, list[DrawingFile]]:
    """Leaves out the volumes whose files say nothing of any class."""
    kept, names, lacking, doubled = {}, classes.target.names, list[str](), []
    for id, drawings in drawn.items():
        listed = {classes.index_of.get(each, 0) for own in drawings for _, each, _ in own.structures} - {0}
        # A label image says of every class whether it is there. A structure set says nothing of what it does not list.
        is_partial = drawings and all(own.form != _LABEL_IMAGE for own in drawings)
        if is_partial and not listed:
            continue
        if is_partial and (absent := set(range(1, len(names))) - listed):
            lacking.append(f"{id} has no {names[min(absent)]}")
        repeats = Counter(each for own in drawings for each in {each for _, each, _ in own.structures})
        if any(count > 1 and each in classes.index_of for each, count in repeats.items()):
            doubled.append(id)
        kept[id] = drawings
    if bare := sorted(drawn.keys() - kept.keys()):
        log.warning("No mask was found for %s: %s.", counted(len(bare), "image"), some_of(bare))
    if lacking:
        log.warning(
            "A structure that was not drawn is learnt as background, and one is missing in %s: %s. "
            "If it has other names there, merge them, as in --classes 'tumour=GTV*'.",
            *(counted(len(lacking), "case"), some_of(lacking, 3)),
        )
    if doubled:
        log.warning("Several files outline one structure of %s, and are merged. Keep one to choose.", some_of(doubled))
    return kept


def describe_forms(drawn: Mapping[str, list[DrawingFile]]) -> str:
    forms = Counter(own.form for drawings in drawn.values() for own in drawings)
    return " and ".join(counted(count, f"{form} file" if form.isupper() else form) for form, count in forms.items())


def _misfit(scan: Scan, path: str, probed: Mapping[str, Any] | Reject) -> str:
    """Why a mask cannot be laid over its scan. Returns nothing if it can."""
    if isinstance(probed, Reject) or not probed.keys() & {"values", "drawing"}:
        return f"its mask {path} cannot be used: {probed.reason if isinstance(probed, Reject) else 'it is an image'}"
    if "drawing" in probed:
        is_its_own = scan.header.get("series") in probed["of_series"] or any(map(scan.grid.contains, probed["points"]))
        return "" if is_its_own else f"its mask {path} lies outside it; check that they belong together"
    image, mask = scan.grid, Grid.of(*probed["grid"])
    if not (probed["placed"] and scan.is_placed):
        fits = mask.shape == image.shape and not scan.header
        return "" if fits else f"its mask {path} has no position, or the image has none; copy the image's header to it"
    if mask.has_the_voxels_of(image):
        return ""
    if sorted(mask.shape) == sorted(image.shape):
        return (
            f"its mask {path} has its size, but another position or spacing, so one of the headers is wrong; "
            "copy the image's header to the mask"
        )
    if not image.contains(probed["middle"] or mask.corners().mean(axis=0)):
        return f"its mask {path} lies outside it; check that they belong together"
    return ""


def _is_one_hot(probed: Mapping[str, Any]) -> bool:
    """Whether a mask's layers together fill the grid, and the first holds most of it.

    The first is then the background.
    """
    counts = [count for _, _, count, _ in probed["values"]]
    return probed["layers"] > 1 and 2 * counts[0] > sum(counts) == math.prod(Grid.of(*probed["grid"]).shape)


def _value_names(probed: Mapping[str, Any]) -> dict[tuple[int, int], str]:
    """Names each value in each layer of a mask. In a mask of several layers, each layer is a structure."""
    keys = [(layer, value) for layer, value, _, _ in probed["values"]]
    if probed["layers"] == 1:
        return {(layer, value): str(value) for layer, value in keys}
    return {(at, value): f"layer {at}" if value in (1, 255) else f"layer {at} {value}" for at, value in keys}
