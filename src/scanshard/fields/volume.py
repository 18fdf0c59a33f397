"""A 3-D image, which a dataset holds as one or more slabs of slices."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Literal

import numpy as np
from numpy.typing import NDArray

from scanshard.fields.base import Features, InputField, Parsed
from scanshard.fields.image import Image
from scanshard.formats.volumes.grid import Grid
from scanshard.support.errors import ScanshardError, some_of

QUANTILES = np.linspace(0, 1, 41) ** 2 * (3 - 2 * np.linspace(0, 1, 41))  # closer together at both ends

_SAMPLED_VOXELS = 2**16


def channel_titles(channels: Sequence[str], described: Sequence[str]) -> tuple[str, ...]:
    """Returns the names by which channels are compared.

    These come from the files' names, or from `described` if the files are only numbered.
    """
    return tuple(map(str.casefold, described if channels[0].isdecimal() else channels))


class Volume(InputField):
    """Depth x height x width x channels, running towards the patient's head, back and left.

    A case's first slab has the case's id, and stands for it wherever cases are counted.
    """

    type: Literal["volume"] = "volume"
    channels: tuple[str, ...]  # their names
    modalities: tuple[str, ...]  # of each channel, as far as they are known
    spacing: tuple[float, float, float] | None = None  # millimetres along each axis; None if each case keeps its own

    part_columns: ClassVar[tuple[str, ...]] = ("first_slice",)

    @property
    def needs_scipy(self) -> bool:
        return True

    def leading(self, index: Any) -> Any:
        return index.filter(index["first_slice"].to_numpy() == 0)

    def is_whole(self, rows: Sequence[Mapping[str, Any]]) -> bool:
        return bool(sum(row["depth"] for row in rows) == rows[0]["case_depth"])

    @staticmethod
    def encode(
        values: NDArray[Any], mask: NDArray[Any] | None, case: str, first_slice: int, grid: Grid, source: Grid
    ) -> tuple[Features, dict[str, Any]]:
        """Returns a slab's features and its columns in the index. `grid` and `source` are the whole case's."""
        layout: Features = {
            "encoding": "raw",
            "dtype": values.dtype.name,
            **dict(zip(("depth", "height", "width", "channels"), values.shape, strict=True)),
            "case": case,
            "first_slice": first_slice,
            "case_depth": grid.shape[0],
            "affine": grid.affine.ravel().tolist(),
            "source_shape": list(source.shape),
            "source_affine": source.affine.ravel().tolist(),
        }
        voxels = values.reshape(-1, values.shape[3])
        sample = _sampled(voxels).astype(np.float64)
        inside = sample if mask is None else voxels[_sampled(np.flatnonzero(mask.ravel() != 0))]
        # Training normalises by these, so that it need not read every case before it starts.
        columns = {
            "mean": sample.mean(axis=0).tolist(),
            "variance": sample.var(axis=0).tolist(),
            "lowest": sample.min(axis=0).tolist(),
            "quantiles": np.quantile(inside, QUANTILES, axis=0).ravel().tolist() if len(inside) else None,
        }
        is_blank = not np.ptp(sample, axis=0).any() and bool((voxels == voxels[0]).all())
        columns |= {"blank": is_blank and len(values) == grid.shape[0]} | ({"digest": None} if is_blank else {})
        return {"image": Image.raw_bytes(values), **layout}, {**layout, **columns}

    @property
    def titles(self) -> tuple[str, ...]:
        """The names that tell the channels apart, from the files or from `dataset.json`. Empty if there are none."""
        names = channel_titles(self.channels, self.modalities)
        return names if names[1:] and len(set(names)) == len(names) else ()

    def require_like(self, given: InputField, model: str, source: str) -> None:
        """Compares the channels by name. If either volume's are only numbered, only their counts are compared."""
        super().require_like(given, model, source)
        assert isinstance(given, Volume)
        is_named = self.titles and given.titles
        if self.titles != given.titles if is_named else len(self.channels) != len(given.channels):
            raise ScanshardError(
                f"{model} takes the channels {some_of(self.titles or self.channels, 8)}, and {source} has "
                f"{some_of(given.titles or given.channels, 8)}. Name each case's files as in the training data."
            )

    def decode(self, record: Parsed) -> NDArray[Any]:
        """Returns the stored values of one slab."""
        return Image().decode(record)


def _sampled(rows: NDArray[Any]) -> NDArray[Any]:
    """Takes evenly spaced rows. The step shares no factor with the volume's sides, so it reaches every column."""
    step = len(rows) // _SAMPLED_VOXELS + 1
    while math.gcd(step, len(rows)) > 1:
        step += 1
    return rows[::step]
