"""Puts a series' slices in order. A series may hold several stacks and localisers, and these are kept apart."""

import itertools
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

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
    planes: list[tuple[Any, list[int]]] = []
    unplaced = []
    for row in numbered:
        if not (slices[row].get("position") and slices[row].get("orientation")):
            unplaced.append(row)
            continue
        orientation = np.array(slices[row]["orientation"])
        plane = next((rows for known, rows in planes if np.abs(known - orientation).max() < _SAME_DIRECTION), None)
        if plane is None:
            planes.append((orientation, plane := []))
        plane.append(row)

    stacks = [unplaced] if unplaced else []
    for orientation, rows in planes:
        normal = np.cross(orientation[:3], orientation[3:])
        normal *= np.sign(normal[np.abs(normal).argmax()])  # a mirrored series still runs the same way
        depth = {row: round(float(normal @ slices[row]["position"]), _SAME_PLACE_DECIMALS) for row in rows}
        is_numbered = len({slices[row].get("instance_number") for row in rows}) == len(rows)
        parts = (_sweeps(rows, depth) if is_numbered else None) or _layers(rows, depth)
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


def _layers(rows: list[int], depth: dict[int, float]) -> list[list[int]]:
    """The first slice at each place is in the first stack, the second in the second, and so on."""
    seen: Counter[float] = Counter()
    stacks: dict[int, list[int]] = {}
    for row in rows:
        stacks.setdefault(seen[depth[row]], []).append(row)
        seen[depth[row]] += 1
    return list(stacks.values())
