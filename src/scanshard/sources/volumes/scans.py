"""The images that a source holds: each NIfTI or NRRD file, and each stack of DICOM slices."""

import json
import posixpath
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from scanshard.formats.volumes.grid import Grid
from scanshard.formats.volumes.planes import Plane
from scanshard.formats.volumes.stacking import Slice, Stack, stacks_of
from scanshard.sources.base import Probe, Reject
from scanshard.sources.dicom_headers import count_series
from scanshard.sources.rows import UNCHOSEN, as_series
from scanshard.sources.volumes.probing import probe_dicom
from scanshard.support.errors import some_of
from scanshard.support.hashing import fingerprint, pseudonym
from scanshard.support.messages import log
from scanshard.support.spool import Spool, Spooled
from scanshard.support.storage.files import Files

_OF_A_SERIES = ("patient", "study", "series", "frame", "modality", "description", "chosen", "name")


@dataclass
class Scan:
    """One image. `recipe` is the JSON from which a worker reads it, which includes its files' sizes and times."""

    id: str
    grid: Grid
    recipe: Spooled
    origin: str  # the same for every copy of it
    channels: int = 1
    is_placed: bool = True
    header: Mapping[str, Any] = field(default_factory=dict)  # of DICOM
    instances: Any = ()  # an array of its files' pseudonyms

    @classmethod
    def of_file(cls, path: str, probed: Mapping[str, Any], files: Files, spool: Spool) -> "Scan":
        recipe = {"files": [files.named(path)], "grid": probed["grid"], "whole": probed["whole"]}
        grid = Grid.of(*probed["grid"])
        return cls(path, grid, spool.put(json.dumps(recipe)), probed["content"], probed["channels"], probed["placed"])


@dataclass
class DicomContents:
    """The scans, drawings and rejects that a source's DICOM files give."""

    scans: list[Scan] = field(default_factory=list)
    drawings: dict[str, dict[str, Any]] = field(default_factory=dict)  # structure sets and segmentations, by path
    rejects: list[Reject] = field(default_factory=list)
    unused_series: set[str] = field(default_factory=set)  # that are here, though perhaps in no scan
    series: list[dict[str, Any]] = field(default_factory=list)  # as `inspect` lists them


def sort_dicom(files: Files, probe: Probe, root: str, where: str | None, spool: Spool) -> DicomContents:
    found, members = DicomContents(), defaultdict(list)
    headers: dict[tuple[Any, ...], dict[str, Any]] = {}
    for path, outcome in probe.each(probe_dicom, files, where=where):
        if isinstance(outcome, Reject):
            found.rejects.append(outcome)
        elif "drawing" in outcome:
            found.drawings[path] = outcome
        else:
            outcome.setdefault("series", posixpath.dirname(path))  # an anonymiser may have removed it
            key = tuple(map(outcome.get, _OF_A_SERIES))
            headers.setdefault(key, dict(zip(_OF_A_SERIES, key, strict=True)))
            own = [path, *map(outcome.get, ("instance", "whole", "suv", "planes"))]
            members[key].append(spool.put(json.dumps(own)))  # millions of slices would not fit in memory
    found.series = count_series(((headers[key], len(own)) for key, own in members.items()), root, where)
    stacks: list[tuple[str, Scan | str]] = []
    for key, spooled in members.items():
        rows = [json.loads(str(each)) for each in spooled]
        found.unused_series.add(headers[key]["series"])
        if headers[key]["chosen"]:
            stacks += _scans_of(rows, headers[key], files, spool, found.rejects)
        else:
            found.rejects += [Reject(path, "skipped", UNCHOSEN) for path, *_ in rows]
    repeats, numbers = Counter(name for name, _ in stacks), Counter[str]()
    named = [(name, scan.header["series"]) for name, scan in stacks if isinstance(scan, Scan)]
    # A series that --where leaves out still shares its folder, for whoever reads the table without that rule.
    named += {(posixpath.dirname(each.path) or ".", "") for each in found.rejects if each.reason == UNCHOSEN}
    images = iter(as_series(named))
    for name, scan in stacks:
        id = f"{name}#{numbers[name]}" if repeats[name] > 1 else name
        numbers[name] += 1
        if isinstance(scan, Scan):
            scan.id, scan.header = id, {**scan.header, "image": next(images)}
            found.scans.append(scan)
        else:
            found.rejects.append(Reject(id, "rejected", f"{scan}; restore the series, or convert it to NIfTI"))
    if lacking := [scan.id for scan in found.scans if scan.header["unit"] == "as stored"]:
        log.warning(
            "These PET series keep their stored values, since their headers lack what SUV needs: %s.", some_of(lacking)
        )
    return found


def _scans_of(
    rows: Sequence[list[Any]], header: Mapping[str, Any], files: Files, spool: Spool, rejects: list[Reject]
) -> Iterator[tuple[str, Scan | str]]:
    """Yields each stack's name, with its scan or its problem."""
    slices, seen = [], dict[Any, str]()
    for path, instance, _, _, planes in rows:
        first = seen.setdefault((posixpath.dirname(path), instance or path, str(planes)), path)
        if first == path:
            slices += [Slice(path, Plane(*plane), instance or "") for plane in planes]
        else:
            rejects.append(Reject(path, "skipped", f"it is a copy ({first})"))
    values = {path: (is_whole, factor) for path, _, is_whole, factor, _ in rows}
    stacks = stacks_of(slices)
    used = {own.path for stack in stacks if stack.slices[1:] for own in stack.slices}
    for stack in stacks:
        paths = list(dict.fromkeys(own.path for own in stack.slices))
        if len(stack.slices) > 1:
            name = posixpath.commonpath(paths) or "."
            yield name, stack.problem or _scan(stack, paths, header, values, files, spool)
        elif paths[0] not in used:
            used.add(paths[0])
            rejects.append(Reject(paths[0], "skipped", stack.problem))


def _scan(
    stack: Stack,
    paths: Sequence[str],
    header: Mapping[str, Any],
    values: Mapping[str, tuple[bool, float | None]],
    files: Files,
    spool: Spool,
) -> Scan:
    assert stack.grid
    are_whole, factors = zip(*map(values.__getitem__, paths), strict=True)
    factor = 1.0 if None in factors else min(factors)
    unit = "" if header["modality"] != "PT" else "as stored" if None in factors else "SUV"
    recipe = {
        "slices": [[own.path, own.plane.frame, own.plane.tile] for own in stack.slices],
        "files": [files.named(path) for path in paths],
        "grid": stack.grid.as_plain(),
        "whole": all(are_whole) and factor == 1,
        "factor": factor,
    }
    instances, first = [own.instance for own in stack.slices], stack.slices[0]
    origin = origin_of_stack(header["series"], first.instance or first.path, first.plane.frame)
    return Scan(
        "",
        stack.grid,
        spool.put(json.dumps(recipe)),
        origin,
        1,
        True,
        {**header, "unit": unit},
        np.array(instances, "S"),
    )


def origin_of_stack(series: str, instance: str, frame: int) -> str:
    """Names a stack by its series' UID, and by the pseudonym and the frame of its first slice."""
    return fingerprint([pseudonym("series", series), instance, frame])
