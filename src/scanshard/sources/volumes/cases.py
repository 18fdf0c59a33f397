"""Joins scans into cases, and gives each case the masks that belong to it."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from scanshard.formats.volumes.grid import Grid
from scanshard.formats.volumes.rtstruct import OFF_THE_SLICE
from scanshard.sources.base import Reject
from scanshard.sources.masks.classes import Structure
from scanshard.sources.masks.pairing import Pairing
from scanshard.sources.volumes.scans import DicomContents, Scan
from scanshard.support.errors import some_of

_UNUSED = "it is the mask of an image that is not converted"


@dataclass
class DrawingFile:
    """One file of masks: a label image, an RTSTRUCT or a SEG."""

    path: str
    form: str
    structures: list[tuple[Any, Structure, float]]  # each with its key in the file, and its size in cubic millimetres
    by_index: bool = False  # whether it has no geometry of its own, and takes the image's


@dataclass
class Case:
    """One example: a scan or several that are its channels, with what is drawn on them."""

    scans: list[Scan]
    channel_names: tuple[str, ...] = ()  # if there are several scans
    drawings: list[DrawingFile] = field(default_factory=list)
    problem: str = ""  # why it cannot be used

    @property
    def id(self) -> str:
        return self.scans[0].id

    @property
    def grid(self) -> Grid:
        return self.scans[0].grid

    @property
    def channels(self) -> tuple[str, ...]:
        count = sum(scan.channels for scan in self.scans)
        return self.channel_names if len(self.channel_names) == count else tuple(f"{at:04d}" for at in range(count))

    @property
    def structures(self) -> list[Structure]:
        return [structure for drawing in self.drawings for _, structure, size in drawing.structures if size]


def gather(
    scans: Mapping[str, Scan],
    pairing: Pairing,
    labels: Mapping[str, Mapping[str, Any] | Reject],
    known_channels: Sequence[str],
) -> tuple[list[Case], dict[str, list[str]], list[Reject]]:
    """Returns the cases, the label images of each by its id, and the rejects. `labels` are those images' probes."""
    cases, masks_of, rejects = dict[str, Case](), defaultdict[str, list[str]](list), []
    for images, masks in pairing.masks_of.items():
        own = [scans[image] for image in images if image in scans]
        probed = next((each for each in map(labels.get, masks) if isinstance(each, Mapping)), None)
        are_rivals = any(scan.header for scan in own) or len(set(pairing.channel_names(images))) < len(images)
        if own[1:] and are_rivals and probed:  # several series in a case's folder, or one image in two formats
            own = [scan for scan in own if scan.grid.has_the_voxels_of(Grid.of(*probed["grid"]))] or own
        if not own or (own[1:] and are_rivals):
            cause = f"it fits several images ({some_of(images, 3)}); keep one, or choose with --where"
            rejects += [Reject(mask, *(("rejected", cause) if own else ("skipped", _UNUSED))) for mask in masks]
            continue
        case = cases.setdefault(own[0].id, _case(own, pairing))
        if len(own) < len(images) and not are_rivals:
            case.problem = f"one of its channels cannot be read ({some_of([*set(images) - scans.keys()])}); repair that"
        masks_of[case.id] += masks
    taken = {scan.id for case in cases.values() for scan in case.scans}
    left = [id for id in scans if id not in taken]
    votes = Counter(case.channel_names for case in cases.values())
    usual = known_channels or max(votes, key=votes.__getitem__, default=())
    for images in pairing.as_channels([id for id in left if not scans[id].header], usual):
        cases[images[0]] = _case([scans[image] for image in images], pairing)
    cases |= {id: Case([scans[id]]) for id in left if scans[id].header}
    return sorted(cases.values(), key=lambda case: case.id), masks_of, rejects


def _case(scans: list[Scan], pairing: Pairing) -> Case:
    if not scans[1:]:
        return Case(scans)
    names = pairing.channel_names([scan.id for scan in scans])
    named = sorted(zip(names, scans, strict=True), key=lambda each: each[0])
    case = Case([scan for _, scan in named], tuple(name for name, _ in named))
    middle = case.grid.corners().mean(axis=0)
    if apart := [scan.id for scan in scans if not scan.grid.contains(middle)]:
        case.problem = f"its channel {apart[0]} lies elsewhere in the patient; register the channels to each other"
    return case


def misfit(case: Case, path: str, probed: Mapping[str, Any]) -> str:
    """Why a label image cannot be laid over its case. Returns nothing if it can."""
    image, mask = case.grid, Grid.of(*probed["grid"])
    if not (probed["placed"] and case.scans[0].is_placed):
        fits = mask.shape == image.shape and not case.scans[0].header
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


def attach_drawings(cases: Sequence[Case], dicom: DicomContents) -> Iterator[Reject]:
    """Gives each RTSTRUCT and SEG to the stack that it refers to, or else to the one on whose slices it lies."""
    of_series, of_frame = defaultdict(list), defaultdict(list)
    for case in (case for case in cases if case.scans[0].header):
        of_series[case.scans[0].header["series"]].append(case)
        of_frame[case.scans[0].header["frame"]].append(case)
    for path, drawn in dicom.drawings.items():
        fitting = [case for series in drawn["of_series"] for case in of_series.get(series, ())]
        if not fitting and dicom.unused_series.intersection(drawn["of_series"]):
            yield Reject(path, "skipped", _UNUSED)
            continue
        if not drawn["structures"]:
            yield Reject(path, "skipped", "it has no closed contour or segment")
            continue
        is_referred = bool(fitting)
        fitting = fitting or [case for frame in drawn["frames"] for case in of_frame.get(frame, ())]
        # Anonymisers sometimes give every patient the same UIDs.
        fitting = [case for case in fitting if is_referred or case.scans[0].header["patient"] == drawn.get("patient")]
        instances = np.array(drawn["instances"], "S")
        named = [case for case in fitting if np.isin(instances, case.scans[0].instances).any()]
        fitting = named or [case for case in fitting if is_referred or _lies_on(case.grid, drawn)]
        if fitting[1:]:
            fitting = _nearest([case for case in fitting if _lies_on(case.grid, drawn)] or fitting, path)
        if len(fitting) > 1:
            ids = some_of([case.id for case in fitting], 3)
            yield Reject(path, "rejected", f"it fits several stacks ({ids}); choose one with --where")
        elif not fitting:
            yield Reject(path, "skipped", "")
        else:
            step = fitting[0].grid.spacing[0]
            structures = [(key, Structure(name), area * step) for key, name, area in drawn["structures"]]
            fitting[0].drawings.append(DrawingFile(path, drawn["drawing"], structures))


def _lies_on(grid: Grid, drawn: Mapping[str, Any]) -> bool:
    depths = grid.indices(drawn["points"])[:, 0]
    inside = depths[(depths > -0.5) & (depths < grid.shape[0] - 0.5)]
    return bool(len(inside)) and bool(np.abs(inside - np.rint(inside)).max() < OFF_THE_SLICE)


def _nearest(cases: Sequence[Case], path: str) -> list[Case]:
    """Chooses among copies of one series the one whose path shares most folders with the drawing's."""
    if len({case.scans[0].origin for case in cases}) > 1:
        return list(cases)
    shared = [sum(a == b for a, b in zip(case.id.split("/"), path.split("/"), strict=False)) for case in cases]
    return [cases[shared.index(max(shared))]]
