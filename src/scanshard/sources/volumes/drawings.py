"""Checks that the masks that a row names fit its volume, and names the structures in them."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from scanshard.fields.label_map import BACKGROUND
from scanshard.formats.volumes.grid import Grid
from scanshard.sources.base import Reject
from scanshard.sources.masks.classes import Classes, Structure, structures_in
from scanshard.sources.rows import Mask
from scanshard.sources.volumes.channels import Combined
from scanshard.sources.volumes.descriptions import Description, description_for
from scanshard.sources.volumes.scans import Scan
from scanshard.support.errors import some_of
from scanshard.support.messages import counted, log

_LABEL_IMAGE = "label image"


@dataclass
class DrawingFile:
    """One file of masks: a label image, an RTSTRUCT or a SEG."""

    path: str
    form: str
    structures: list[tuple[Any, Structure, float]]  # each with its key in the file, and its size in cubic millimetres
    by_index: bool = False  # whether it has no geometry of its own, and takes the image's


def drawings_of(
    volumes: Sequence[Combined], probes: Mapping[str, Any], descriptions: Mapping[str, Description]
) -> dict[str, list[DrawingFile]]:
    """The files that are drawn on each volume. One whose mask does not fit it is given a `problem`."""
    for volume in volumes:
        for mask in volume.case.masks or ():
            volume.problem = volume.problem or _misfit(volume.scans[0], mask.source, probes[mask.source])
    usable = [volume for volume in volumes if volume.case.masks is not None and not volume.problem]
    images = {mask for volume in usable for mask in volume.case.masks or () if "values" in probes[mask.source]}
    named = structures_in(
        {mask: [_value_name(probes[mask.source], *own[:2]) for own in probes[mask.source]["values"]] for mask in images}
    )

    def drawing(scan: Scan, mask: Mask) -> DrawingFile:
        own, structures = probes[mask.source], []
        if mask not in named:
            structures = [(key, Structure(name), area * scan.grid.spacing[0]) for key, name, area in own["structures"]]
            return DrawingFile(mask.source, own["drawing"], structures)
        listed, by_index = description_for(mask.source, descriptions).labels, not (own["placed"] and scan.is_placed)
        size = (scan.grid if by_index else Grid.of(*own["grid"])).voxel_ml * 1000
        for layer, value, count, name in own["values"]:
            name = name or (BACKGROUND if layer == 0 and _is_one_hot(own) else "")
            structure = named[mask][_value_name(own, layer, value)]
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


def _value_name(probed: Mapping[str, Any], layer: int, value: int) -> str:
    """Names one value of a mask. In a mask of several layers, each layer is a structure."""
    return str(value) if probed["layers"] == 1 else f"layer {layer}" + f" {value}" * (value not in (1, 255))
