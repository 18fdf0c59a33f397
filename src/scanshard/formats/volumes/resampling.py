"""Carries a volume from one grid to another: images smoothly, and masks label by label.

Nearly always the two grids' axes are parallel. Each axis is then resampled by itself, which is many times quicker.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from scanshard.formats.volumes.grid import SAME_PLACE, Box, Floats, Grid, filled_box

_VOXELS_AT_ONCE = 2**22
_TIE_BREAK = 1e-3  # of a voxel. Halfway between two labels, one side wins, and so no structure grows or shrinks.


@dataclass(frozen=True)
class _Axis:
    """How one of the target's axes runs along one of the source's."""

    source: int
    positions: Floats  # of the target's voxels, in the source's
    length: int  # of the source

    @property
    def coinciding(self) -> slice | None:
        """The source's voxels, if the target's lie just on them."""
        whole = np.rint(self.positions).astype(int)
        step = int(whole[1] - whole[0]) if len(whole) > 1 else 1
        is_inside = whole.min() >= 0 and whole.max() < self.length
        is_even = abs(step) == 1 and (np.diff(whole) == step).all()
        if not (is_inside and is_even and np.abs(whole - self.positions).max() < SAME_PLACE / 2):
            return None
        return slice(whole[0], whole[-1] + step if whole[-1] + step >= 0 else None, step)

    def weights(self, reach: float = 1.0, shift: float = 0.0, clamp: bool = True) -> Any:
        """A sparse matrix of linear interpolation. With a longer reach it averages, so that shrinking cannot alias."""
        from scipy.sparse import csr_array

        exact = np.rint(self.positions) if self.coinciding else self.positions + shift
        positions = exact.clip(0, self.length - 1)[:, None]
        taps = np.floor(positions - reach).astype(int) + np.arange(1, int(2 * reach) + 2)
        shares = np.maximum(1 - np.abs(taps - positions) / reach, 0) * ((taps >= 0) & (taps < self.length))
        shares /= shares.sum(axis=1, keepdims=True)
        if not clamp:
            shares[np.abs(exact - positions[:, 0]) > 0.5] = 0
        used = shares > 1e-6
        entries = shares[used].astype(np.float32), taps[used], np.append(0, np.cumsum(used.sum(axis=1)))
        return csr_array(entries, shape=(len(taps), self.length))


def _matrix(source: Grid, target: Grid) -> Floats:
    """From the target's indices to the source's."""
    return np.asarray(np.linalg.solve(source.affine, target.affine)[:3], np.float64)


def _parallel_axes(source: Grid, target: Grid) -> list[_Axis] | None:
    matrix = _matrix(source, target)
    along = np.abs(matrix[:, :3]).argmax(axis=0)
    drift = matrix[:, :3] * np.subtract(target.shape, 1)
    drift[along, range(3)] = 0
    if len(set(along)) < 3 or np.abs(drift).sum(axis=1).max() > SAME_PLACE:
        return None
    return [
        _Axis(int(own), matrix[own, 3] + matrix[own, axis] * np.arange(target.shape[axis]), source.shape[own])
        for axis, own in enumerate(along)
    ]


def needed_box(source: Grid, target: Grid) -> Box:
    """The part of the source from which the target's values come. It is never empty."""
    corners, axes = source.indices(target.corners(0)), _parallel_axes(source, target) or ()
    reach = np.maximum(np.abs(_matrix(source, target)[:, :3]).max(axis=1), 1)
    for axis in axes:
        if axis.coinciding and reach[axis.source] < 1.01:
            reach[axis.source] = -0.5
    starts = np.floor(corners.min(axis=0) - reach).clip(0, np.subtract(source.shape, 1))
    stops = np.clip(np.ceil(corners.max(axis=0) + reach) + 1, starts + 1, source.shape)
    return tuple(slice(int(start), int(stop)) for start, stop in zip(starts, stops, strict=True))


def resample_image(values: NDArray[Any], source: Grid, target: Grid) -> NDArray[Any]:
    """Returns float32, unless the voxels are only reordered. Past the source's edge, its last voxel is repeated."""

    def along(axes: list[_Axis], own: NDArray[Any], out: NDArray[Any]) -> None:
        scales = np.abs(_matrix(source, target)[:, :3]).max(axis=0)
        _apply([axis.weights(max(round(scale, 3), 1)) for axis, scale in zip(axes, scales, strict=True)], own, out)

    return _resampled(values, source, target, along, np.dtype(np.float32), order=1, mode="nearest")


def resample_labels(labels: NDArray[Any], source: Grid, target: Grid, *, clamp: bool = True) -> NDArray[Any]:
    """Gives each voxel the label that has the most weight there.

    Past the source's edge, the last voxel is repeated with `clamp`, and the label is 0 without it.
    """

    def along(axes: list[_Axis], own: NDArray[Any], out: NDArray[Any]) -> None:
        _heaviest([axis.weights(shift=_TIE_BREAK, clamp=clamp) for axis in axes], own, out)

    mode = "nearest" if clamp else "grid-constant"
    return _resampled(labels, source, target, along, labels.dtype, order=0, mode=mode)


def _resampled(
    values: NDArray[Any], source: Grid, target: Grid, along: Callable[..., None], dtype: np.dtype[Any], **oblique: Any
) -> NDArray[Any]:
    """Fills a few of the target's slices at a time: by `along` if the axes are parallel, and else by SciPy."""
    axes = _parallel_axes(source, target) or []
    if len(same := [part for axis in axes if (part := axis.coinciding)]) == 3:
        return values.transpose([axis.source for axis in axes])[tuple(same)]
    found, depth = np.zeros(target.shape, dtype), max(_VOXELS_AT_ONCE // (target.shape[1] * target.shape[2]), 1)
    for start in range(0, target.shape[0], depth):
        box = needed_box(source, slab := target.slab(start, start + depth))
        own, grid, out = values[box], source.crop(box), found[start : start + depth]
        if not (own[len(own) // 2].any() or own.any()):  # one slice nearly always tells
            continue
        if parallel := _parallel_axes(grid, slab):
            along(parallel, own.transpose([axis.source for axis in parallel]), out)
        else:
            from scipy.ndimage import affine_transform

            out[:] = affine_transform(np.asarray(own, dtype), _matrix(grid, slab), output_shape=slab.shape, **oblique)
    return found


def _apply(weights: list[Any], values: NDArray[Any], out: NDArray[np.float32]) -> NDArray[np.float32]:
    through, down, across = weights
    values = values if abs(values.strides[2]) == values.itemsize else np.ascontiguousarray(values)
    plane_at = lru_cache(int(np.diff(through.indptr).max()) + 1)(lambda at: values[at].astype(np.float32))
    for at, result in enumerate(out):  # a plane stays in the cache
        taps, plane = slice(*through.indptr[at : at + 2]), np.zeros(values.shape[1:], np.float32)
        for source, share in zip(through.indices[taps], through.data[taps], strict=True):
            plane += plane_at(source) * share
        result[:] = (across @ (down @ plane).T).T
    return out


def _reached(weights: list[Any], box: Box) -> tuple[list[Any], Box] | None:
    """Returns the weights from a box of the source, and the box of the target that they affect."""
    parts = [matrix[:, own] for matrix, own in zip(weights, box, strict=True)]
    used = [np.flatnonzero(np.diff(part.indptr)) for part in parts]
    if not all(map(len, used)):
        return None
    reached = tuple(slice(int(rows[0]), int(rows[-1]) + 1) for rows in used)
    return [part[rows] for part, rows in zip(parts, reached, strict=True)], reached


def _heaviest(weights: list[Any], labels: NDArray[Any], out: NDArray[Any]) -> None:
    from scipy.ndimage import find_objects

    filled = filled_box(labels)
    if not filled or not (cropped := _reached(weights, filled)):
        return
    weights, labels, out = cropped[0], labels[filled], out[cropped[1]]
    most, total = np.zeros(out.shape, np.float32), np.zeros(out.shape, np.float32)
    for label, box in enumerate(find_objects(labels), start=1):
        if box and (own := _reached(weights, box)):
            share = _apply(own[0], labels[box] == label, np.empty_like(most[own[1]]))
            out[own[1]][share > most[own[1]]] = label
            np.maximum(most[own[1]], share, out=most[own[1]])
            total[own[1]] += share
    out[most + total < 1] = 0  # the background has what the labels leave
