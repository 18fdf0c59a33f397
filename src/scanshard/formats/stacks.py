"""Puts a series' slices in order. A series may hold several stacks and localisers, and these are kept apart."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

T = TypeVar("T")

_SAME_DIRECTION = 0.01  # between direction cosines: about half a degree
_SAME_PLACE_DECIMALS = 2  # of a millimetre
_SHORTEST_SWEEP = 3  # on average; numbers that turn back more often than this say nothing of the order


def order_stacks(slices: Sequence[Mapping[str, Any]]) -> list[list[int]]:
    """Stacks of positions in `slices`, the largest first, each running along its normal.

    A slice may have `position`, `orientation` and `instance_number`.

    >>> axial = {"orientation": [1, 0, 0, 0, 1, 0]}
    >>> order_stacks([axial | {"position": [0, 0, z]} for z in (2, 0, 1, 0, 1)])
    [[1, 2, 0], [3, 4]]
    """
    numbered = sorted(range(len(slices)), key=lambda row: slices[row].get("instance_number") or 0)
    placed = {row: own for row in numbered if (own := slices[row]).get("position") and own.get("orientation")}
    unplaced, direction = [row for row in numbered if row not in placed], direction_numbers(_SAME_DIRECTION)
    stacks = [unplaced] if unplaced else []
    for rows in grouped(placed, lambda row: direction(slices[row]["orientation"])):
        orientation = slices[rows[0]]["orientation"]
        normal = np.cross(orientation[:3], orientation[3:]).astype(float)
        normal *= np.sign(normal[np.abs(normal).argmax()])  # a mirrored series still runs the same way
        depth = {row: round(float(normal @ slices[row]["position"]), _SAME_PLACE_DECIMALS) for row in rows}
        is_numbered = len({slices[row].get("instance_number") for row in rows}) == len(rows)
        parts = (_sweeps(rows, depth) if is_numbered else None) or layers(rows, [depth[row] for row in rows])
        stacks += [sorted(part, key=depth.__getitem__) for part in parts]
    return sorted(stacks, key=len, reverse=True)


def _sweeps(rows: list[int], depth: dict[int, float]) -> list[list[int]] | None:
    """Divides the slices into the scanner's passes, at the places where the numbering turns back.

    Passes that do not overlap form one stack. Returns None if the numbers say nothing of the order.
    """
    sweeps = [[rows[0]]]
    for previous, row in itertools.pairwise(rows):
        step, so_far = depth[row] - depth[previous], depth[previous] - depth[sweeps[-1][0]]
        if step == 0 or step * so_far < 0:
            sweeps.append([])
        sweeps[-1].append(row)
    if len(sweeps) > 1 and (len(sweeps) > 4 or len(rows) < _SHORTEST_SWEEP * len(sweeps)):
        return None
    stacks: list[list[int]] = []
    for sweep in sorted(sweeps, key=lambda sweep: min(map(depth.__getitem__, sweep))):
        start = min(map(depth.__getitem__, sweep))
        below = next((stack for stack in stacks if max(map(depth.__getitem__, stack)) < start), None)
        if below is None:
            stacks.append(below := [])
        below += sweep
    return stacks


def grouped(slices: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    groups = defaultdict(list)
    for own in slices:
        groups[key(own)].append(own)
    return list(groups.values())


def layers(slices: Sequence[T], places: Sequence[float]) -> list[list[T]]:
    """The first slice at each place is in the first stack, the second in the second, and so on."""
    seen, stacks = Counter[float](), defaultdict(list)
    for own, place in zip(slices, places, strict=True):
        stacks[seen[place]].append(own)
        seen[place] += 1
    return list(stacks.values())


def direction_numbers(tolerance: float) -> Callable[[Sequence[float]], int]:
    """Returns a function that gives one number to all orientations whose cosines are within the tolerance."""
    known: list[Any] = []

    def number(orientation: Sequence[float]) -> int:
        for at, each in enumerate(known):
            if np.abs(each - orientation).max() < tolerance:
                return at
        known.append(np.array(orientation))
        return len(known) - 1

    return number
