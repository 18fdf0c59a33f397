"""Sorts the slices of one DICOM series into evenly spaced stacks, or says why they do not form one."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from scanshard.formats.volumes.grid import Floats, Grid
from scanshard.formats.volumes.planes import Plane, steps_in

_SAME_DIRECTION = 2e-3  # between direction cosines
_SAME_DEPTH = 0.01  # millimetres
_MOST_ASTRAY = 0.2  # of a voxel, between a slice's own position and its place in the stack
_LEAST_IN_A_PASS = 4


class Slice(NamedTuple):
    """A plane, with the file that holds it."""

    path: str
    plane: Plane
    instance: str = ""


@dataclass(frozen=True)
class Stack:
    """Slices in the order of their positions. It has either a grid or a problem."""

    slices: Sequence[Slice]
    grid: Grid | None = None
    problem: str = ""


def stacks_of(slices: Sequence[Slice]) -> list[Stack]:
    """Divides the slices into stacks, in the order in which they were scanned. Every slice is in exactly one."""
    directions: list[Floats] = []

    def direction(own: Slice) -> int:
        for at, known in enumerate(directions):
            if np.abs(known - own.plane.orientation).max() < _SAME_DIRECTION:
                return at
        directions.append(np.array(own.plane.orientation))
        return len(directions) - 1

    ordered = sorted(slices, key=lambda own: (own.plane.number, own.path, own.plane.frame, own.plane.tile))
    alike = _grouped(ordered, lambda own: (direction(own), own.plane.contrast, *(f"{n:.3f}" for n in own.plane.size)))
    return [stack for group in alike for stack in _passes(group)]


def _grouped(slices: Sequence[Slice], key: Callable[[Slice], Hashable]) -> list[list[Slice]]:
    groups = defaultdict(list)
    for own in slices:
        groups[key(own)].append(own)
    return list(groups.values())


def _places(slices: Sequence[Slice]) -> list[int]:
    """Numbers the different depths in their order, and returns that of each slice."""
    normal = np.cross(slices[0].plane.orientation[:3], slices[0].plane.orientation[3:])
    depths = np.array([own.plane.position for own in slices]) @ normal
    ordered = np.sort(depths)
    return np.searchsorted(ordered[1:][np.diff(ordered) > _SAME_DEPTH], depths, side="right").tolist()


def _passes(slices: Sequence[Slice]) -> Iterator[Stack]:
    """Divides slices into the scanner's passes.

    It may pass over one place several times, with nothing in the headers to name each pass.
    """
    places = _places(slices)
    repeats = Counter(places)
    if len(repeats) == len(slices) and (whole := _stack(slices)).grid:
        yield whole
        return
    for key in (_folder, lambda own: own.plane.acquisition, lambda own: own.plane.trigger):
        groups = _grouped(slices, key)
        is_thick = min(map(len, groups)) >= min(_LEAST_IN_A_PASS, max(len(repeats), 2))
        is_few = len(repeats) < len(slices) or len(groups) <= 3  # many short runs with gaps are one scan
        if groups[1:] and is_thick and is_few:
            yield from (stack for group in groups for stack in _passes(group))
            return
    if len(repeats) == len(slices):
        yield whole
        return
    is_numbered = len({(own.plane.number, own.plane.frame, own.plane.tile) for own in slices}) == len(slices)
    if len(repeats) > 1 and not (is_numbered and len(set(repeats.values())) == 1):
        yield Stack(slices, None, "some of its slices lie in one place, and nothing tells their passes apart")
        return
    passes: dict[int, list[Slice]] = defaultdict(list)
    seen: Counter[int] = Counter()
    for own, place in zip(slices, places, strict=True):
        passes[seen[place]].append(own)
        seen[place] += 1
    yield from map(_stack, passes.values())


def _folder(own: Slice) -> str:
    return own.path.rpartition("/")[0]


def _stack(slices: Sequence[Slice]) -> Stack:
    slices = [own for _, own in sorted(zip(_places(slices), slices, strict=True), key=lambda pair: pair[0])]
    if len(slices) < 2:
        return Stack(slices, None, "a single slice, not a volume")
    first, positions = slices[0].plane, np.array([own.plane.position for own in slices])
    steps = np.vstack([(positions[-1] - positions[0]) / (len(slices) - 1), steps_in(first)])
    grid = Grid.from_steps([len(slices), *map(int, first.size[:2])], steps, positions[0])
    astray = np.abs(grid.indices(positions) - np.outer(range(len(slices)), [1, 0, 0])).max(axis=0)
    if astray.max() <= _MOST_ASTRAY:
        return Stack(slices, grid)
    if astray[0] <= _MOST_ASTRAY:
        return Stack(slices, None, "its slices do not lie along one line")
    gaps = np.linalg.norm(np.diff(positions, axis=0), axis=1)
    usual, odd = np.median(gaps), int(np.abs(gaps - np.median(gaps)).argmax())
    is_missing = gaps[odd] > 1.5 * gaps.min() and np.allclose(gaps / gaps.min(), np.rint(gaps / gaps.min()), atol=0.05)
    cause = "slices are missing or unevenly spaced" if is_missing else "its slices are unevenly spaced"
    return Stack(slices, None, f"{cause} ({gaps[odd]:.3g} mm after {slices[odd].path}, and mostly {usual:.3g} mm)")
