"""Finds the cases in a source's files, with their masks, and accounts for every file that is part of none."""

import math
import posixpath
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from scanshard.fields.label_map import BACKGROUND
from scanshard.fields.volume import channel_titles
from scanshard.formats.tables import TABLE_NAME
from scanshard.formats.volumes.files import VOLUME_SUFFIX
from scanshard.formats.volumes.grid import Grid
from scanshard.sources.base import Probe, Reject
from scanshard.sources.dicom_series import nothing_fits
from scanshard.sources.masks.classes import Structure
from scanshard.sources.masks.pairing import Pairing, pair
from scanshard.sources.masks.unpaired import warn_of_orphans
from scanshard.sources.volumes.cases import Case, DrawingFile, attach_drawings, gather, misfit
from scanshard.sources.volumes.layouts import (
    DESCRIPTION,
    Description,
    description_for,
    read_descriptions,
    require_plain_labels,
)
from scanshard.sources.volumes.probing import probe_dicom, probe_label_image, probe_volume
from scanshard.sources.volumes.scans import Scan, sort_dicom
from scanshard.sources.volumes.stray_masks import refuse_stray_masks
from scanshard.support.config.options import ConvertOptions, Hints
from scanshard.support.errors import some_of
from scanshard.support.messages import log
from scanshard.support.spool import Spool
from scanshard.support.storage.files import Files

_OTHER_FORMATS = re.compile(r"\.(mh[ad]|nhdr|hdr|mg[hz]|mnc)$", re.IGNORECASE)
_OF_AN_INSTANCE = re.compile(r"/instances/\w+_instance-\d+_annotation-\d+\.nii")  # as KiTS keeps them
_MASKS_A_TASK = 8  # each is read whole


@dataclass
class FoundCases:
    """The cases of a source."""

    cases: list[Case]
    rejects: list[Reject]
    pairing: Pairing
    series: list[dict[str, Any]] = field(default_factory=list)
    channels: tuple[str, ...] = ()  # as the files name them
    titles: tuple[str, ...] = ()  # as `dataset.json` does


def find_cases(root: str, files: Files, probe: Probe, options: ConvertOptions, *, with_masks: bool) -> FoundCases:
    spool, descriptions = Spool(), read_descriptions(root, files.paths)
    volumes, foreign = (list(filter(form.search, files.paths)) for form in (VOLUME_SUFFIX, _OTHER_FORMATS))
    described = [path for path in files.paths if posixpath.basename(path) == DESCRIPTION]
    tables = list(filter(TABLE_NAME.search, files.paths))
    others = files.without(files.rows_of([*volumes, *foreign, *described, *tables]))
    instances = set(filter(_OF_AN_INSTANCE.search, volumes))
    volumes = [path for path in volumes if path not in instances]
    dicom = sort_dicom(probe.each(probe_dicom, others, where=options.where), files, spool)
    if options.where and dicom.series and not any(row["kept"] for row in dicom.series):
        raise nothing_fits(root, options.where, dicom.series)
    scans = {scan.id: scan for scan in dicom.scans}
    pairing = pair(volumes, root, options.masks, suffix=VOLUME_SUFFIX, series=scans.keys())
    probed, rejects = probe(probe_volume, files.only([*set(volumes) - set(pairing.masks)]))
    scans |= {path: Scan.of_file(path, each, files, spool) for path, each in probed.items()}
    rejects += [
        *dicom.rejects,
        *(Reject(path, "rejected", "its format is not read; save it as NIfTI") for path in foreign),
        *(Reject(path, "skipped", "a table, not a scan") for path in tables),
        *(
            Reject(path, "skipped", "it is one of the outlines that its case's mask was made from")
            for path in instances
        ),
        *(Reject(path, "skipped", "it names the labels and channels, and is no scan") for path in described),
    ]
    if unplaced := [scan.id for scan in scans.values() if not scan.is_placed]:
        log.warning("These do not say which way the patient lies, so left may be right: %s.", some_of(unplaced))
    if torn := [path for path, each in probed.items() if each["qform_conflicts"]]:
        log.warning("The sform is used, and some viewers will use the qform, which mirrors it, in: %s.", some_of(torn))

    if not (pairing.masks or options.hints):
        refuse_stray_masks(scans.values(), files, probe)
    paired = [mask for masks in pairing.masks_of.values() for mask in masks] if with_masks else []
    labels = dict(probe.each(probe_label_image, files.only(paired), _MASKS_A_TASK))
    hints = options.hints or Hints()
    cases, masks_of, unpaired = gather(scans, pairing, labels, [*hints.channels, *hints.channel_titles])
    if with_masks:
        require_plain_labels(descriptions.values(), options)
        _attach_label_images(cases, masks_of, labels, pairing, descriptions)
        unattached = list(attach_drawings(cases, dicom))
        orphans = [*pairing.orphans, *(each.path for each in unattached if not each.reason)]
        rejects += [*unpaired, *(each for each in unattached if each.reason), *warn_of_orphans(orphans)]
    else:
        rejects += [
            Reject(path, "skipped", "it is a mask, and the task is another")
            for path in (*pairing.masks, *dicom.drawings)
        ]
    found = FoundCases(cases, rejects, pairing, dicom.series)
    for case in cases if hints.channel_titles else ():
        _order_as_in_model(case, description_for(case.id, descriptions).channels, hints)
    _keep_alike(found, options)
    titles = description_for(found.cases[0].id, descriptions).channels if found.cases else ()
    found.titles = hints.channel_titles or (titles if len(titles) == len(found.channels) else ())
    return found


def _attach_label_images(
    cases: Sequence[Case],
    masks_of: Mapping[str, list[str]],
    labels: Mapping[str, Any],
    pairing: Pairing,
    descriptions: Mapping[str, Description],
) -> None:
    for case in cases:
        for path in masks_of.get(case.id, ()):
            if isinstance(own := labels[path], Reject):
                case.problem = case.problem or f"its mask {path} cannot be used: {own.reason}"
            else:
                case.problem = case.problem or misfit(case, path, own)
    usable = {case.id: masks_of[case.id] for case in cases if case.id in masks_of and not case.problem}
    values = {
        path: {(layer, value): _value_name(labels[path], layer, value) for layer, value, *_ in labels[path]["values"]}
        for paths in usable.values()
        for path in paths
    }
    named = pairing.structures(usable, {path: list(own.values()) for path, own in values.items()})
    for case in cases:
        for path in usable.get(case.id, ()):
            own, listed = labels[path], description_for(path, descriptions).labels
            by_index = not (own["placed"] and case.scans[0].is_placed)
            size, structures = (case.grid if by_index else Grid.of(*own["grid"])).voxel_ml * 1000, []
            for layer, value, count, name in own["values"]:
                name = name or BACKGROUND * (layer == 0 and _is_one_hot(own))
                structure = named[path][values[path][layer, value]]
                title = name or listed.get(structure.value, structure.name)
                structures.append((f"{layer}/{value}", Structure(title, "" if name else structure.value), count * size))
            case.drawings.append(DrawingFile(path, "label image", structures, by_index))


def _is_one_hot(probed: Mapping[str, Any]) -> bool:
    """Whether a mask's layers together fill the grid, and the first holds most of it.

    The first is then the background.
    """
    counts = [count for _, _, count, _ in probed["values"]]
    return probed["layers"] > 1 and 2 * counts[0] > sum(counts) == math.prod(Grid.of(*probed["grid"]).shape)


def _value_name(probed: Mapping[str, Any], layer: int, value: int) -> str:
    """Names one value of a mask. In a mask of several layers, each layer is a structure."""
    return str(value) if probed["layers"] == 1 else f"layer {layer}" + f" {value}" * (value not in (1, 255))


def _order_as_in_model(case: Case, described: Sequence[str], hints: Hints) -> None:
    """Puts a case's channels in the model's order, or notes that it has other channels.

    `described` are the titles that `dataset.json` gives to numbered channels.
    """
    titles, wanted = channel_titles(case.channels, described), hints.channel_titles
    if len(case.scans) == len(titles) and sorted(titles) == sorted(wanted):
        case.scans, case.channel_names = [case.scans[titles.index(title)] for title in wanted], hints.channels
    elif titles not in ((), wanted):
        problem = f"it has other channels than the model ({some_of(titles)}, and not {some_of(wanted)})"
        case.problem = case.problem or f"{problem}; name and order them as in the training data"


def _keep_alike(found: FoundCases, options: ConvertOptions) -> None:
    """Sets aside the cases that have a problem or other channels. A model needs the same channels in every case."""
    usable = [case for case in found.cases if not case.problem]
    votes = Counter(case.channels for case in [case for case in usable if case.drawings] or usable)
    found.channels = options.hints.channels if options.hints else max(votes, key=votes.__getitem__, default=())
    kept, has_masks = [], any(case.drawings for case in usable)
    for case in found.cases:
        is_numbered = len(case.scans) == 1 and len(case.channels) == len(found.channels)
        if case.problem:
            found.rejects.append(Reject(case.id, "rejected", case.problem))
        elif case.channels == found.channels or is_numbered:
            kept.append(case)
        else:
            own, usual = some_of(case.channels), some_of(found.channels)
            reason = f"it has other channels than expected ({own}, and not {usual})"
            is_extra = has_masks and not case.drawings and not options.hints
            found.rejects.append(
                Reject(case.id, "skipped" if is_extra else "rejected", f"{reason}; complete or remove it")
            )
    found.cases = kept
