"""The adapter of volumes. It chooses the patch, the spacing and the scaling of intensities from the data."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NoReturn, Self, cast

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pydantic import BaseModel

from scanshard.feeding.preprocessing import Choice, Files, Preprocessing, Traits
from scanshard.feeding.readers import Chunk, Example, Reader
from scanshard.feeding.stored import Stored
from scanshard.feeding.targets import target_adapter
from scanshard.fields.base import Target
from scanshard.fields.mask import PerPixel
from scanshard.fields.schema import Schema
from scanshard.fields.volume import QUANTILES, Volume
from scanshard.formats.drawing import volume_view
from scanshard.formats.volumes.grid import Grid, spelled_sides
from scanshard.formats.volumes.resampling import resample_image
from scanshard.shards.dataset import Dataset
from scanshard.shards.volumes import Row, StoredCase, stored_cases, stored_grid
from scanshard.support.config.options import TrainOptions
from scanshard.support.config.validation import sides_in
from scanshard.support.errors import ScanshardError
from scanshard.support.messages import counted

if TYPE_CHECKING:
    from scanshard.feeding.supply import Supply

_KEPT_SHARE = 0.005, 0.995  # of the foreground's values, when the dataset sets the scale
_AIR = -4000, -800  # Hounsfield units, with the padding around a CT's field of view
_FAT = -25  # even a CT that is cut close around an organ has darker voxels than this
VOLUMES_A_CHUNK = 8

_VOXELS = {"cpu": 2**17, "other": 128**3}  # in a patch
_LARGEST_SIDE = 1024
_WIDTHS = {"cpu": 12, "other": 32}  # a 3-D network's filters at full size
_PATCHES_AN_EPOCH = {"cpu": (2, 100, 280), "other": (100, 2000, 20_000)}  # for each case, at least, and at most
_DELICATE_RATE = 1e-3  # for a 3-D network that is wide, or has only one label to learn from in each example
_SHOWN = 8


class Scale(BaseModel):
    """How one channel is normalised: it is clipped to a range, and then standardised by a mean and a deviation."""

    low: float
    high: float
    mean: float
    deviation: float
    is_ct: bool = False


def scale_of_case(case: StoredCase, channel: int) -> Scale:
    means, variances = (np.array([row[name][channel] for row in case.rows]) for name in ("mean", "variance"))
    depths = [row["depth"] for row in case.rows]
    mean = np.average(means, weights=depths)
    deviation = math.sqrt(np.average(variances + (means - mean) ** 2, weights=depths))
    return Scale(low=-math.inf, high=math.inf, mean=mean, deviation=deviation or 1)


def scale_of_dataset(field: Volume, cases: Sequence[StoredCase], channel: int) -> Scale:
    """Computes a scale from the voxels inside the masks. Each case counts the same, whatever its size."""
    values, weights = [], []
    for case in cases:
        rows = [row for row in case.rows if row["quantiles"]]
        sizes = [row.get("mask_pixels") or row["depth"] for row in rows]
        for row, size in zip(rows, sizes, strict=True):
            own = np.reshape(row["quantiles"], (len(QUANTILES), -1))[:, channel]
            values.append((own[1:] + own[:-1]) / 2)
            weights.append(np.diff(QUANTILES) * size / sum(sizes))
    if not values:
        raise ScanshardError("Every training mask is empty, so there is nothing to learn. Check the masks.")
    pooled, shares = np.concatenate(values), np.concatenate(weights)
    low, high = np.quantile(pooled, _KEPT_SHARE, weights=shares, method="inverted_cdf")
    mean = np.average(pooled.clip(low, high), weights=shares)
    deviation = math.sqrt(np.average((pooled.clip(low, high) - mean) ** 2, weights=shares)) or 1
    # The margin keeps a structure of one density from merging with all that is darker or brighter.
    has_units = is_ct(field, cases, channel)
    return Scale(low=low - deviation, high=high + deviation, mean=mean, deviation=deviation, is_ct=has_units)


def is_ct(field: Volume, cases: Sequence[StoredCase], channel: int) -> bool:
    """A NIfTI file does not name its modality, but only CT has air at about -1,000."""
    if modality := field.modalities[channel]:
        return modality.upper() == "CT"
    lowest = [min(row["lowest"][channel] for row in case.rows) for case in cases]
    return bool(np.mean([_AIR[0] <= each <= _AIR[1] for each in lowest]) > 0.8)


class VolumePreprocessing(Preprocessing):
    """How a volume becomes a 3-D model's input. All sides are in the order of its stored axes: Z, Y, X."""

    input: Literal["volume"] = "volume"
    patch: tuple[int, int, int]
    spacing: tuple[float, float, float]
    keeps_spacing: bool = False  # whether each case is taken at its own spacing, of which `spacing` is the median
    is_whole: bool = False  # whether the patch holds a whole case, as a label from a table needs
    scales: list[Scale | None]  # for each channel; None scales each case by its own values

    examples_are: ClassVar[str] = "patches"
    batch_size: ClassVar[int] = 1  # a window with many classes takes gigabytes
    shown_as: ClassVar[Literal["wide"]] = "wide"

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.patch, len(self.scales)

    def normalised(self, values: NDArray[Any], case: StoredCase) -> NDArray[np.float32]:
        """Returns any part of the case, normalised. The channels of `values` are last."""
        found = values.astype(np.float32)
        for channel, scale in enumerate(self.scales):
            own, scale = found[..., channel], scale or scale_of_case(case, channel)
            np.clip(own, scale.low, scale.high, out=own)
            own -= scale.mean
            own /= scale.deviation
        return found

    def whole_view(self, case: StoredCase) -> NDArray[np.float32]:
        """Returns the whole case, centred in one patch. A case that is too large is shrunk to fit."""
        extent = case.grid.spacing * case.grid.shape
        shrink = max((extent / self.spacing / self.patch).max(), 1)
        grid = case.grid.upright(np.multiply(self.spacing, shrink).tolist())
        found, starts = np.zeros(self.shape, np.float32), np.subtract(self.patch, grid.shape) // 2
        box = tuple(slice(start, start + side) for start, side in zip(starts, grid.shape, strict=True))
        found[box] = self.normalised(resampled(case.whole().values, case.grid, grid), case)
        return found

    @classmethod
    def choose(cls, dataset: Dataset, splits: Sequence[str], choice: Choice) -> Self:
        if choice.size or choice.window:
            raise ScanshardError(
                f"--size and --window are for 2-D images, and {dataset.folder} holds volumes. "
                "Use --patch and --normalize, or convert with --spacing."
            )
        field, is_whole = cast(Volume, dataset.schema.input), not isinstance(dataset.schema.target, PerPixel)
        cases = stored_cases(dataset, splits)
        # Every fold has the same patch, so that their models can be averaged.
        known = [name for name in dataset.manifest.splits if name != "test"] or splits
        grids = list(map(stored_grid, dataset.examples(["case_depth", "height", "width", "affine"], known).to_pylist()))
        spacing = np.array(field.spacing or np.median([grid.spacing for grid in grids], axis=0))
        voxels = _VOXELS.get(choice.accelerator, _VOXELS["other"])
        extent = np.max([grid.spacing * grid.shape for grid in grids], axis=0)
        if choice.patch:
            sides = _given_patch(choice.patch)
        elif is_whole:
            sides = fitted_patch((extent / spacing).tolist(), spacing.tolist(), voxels)
        else:
            sides = fitted_patch(np.median([grid.shape for grid in grids], axis=0).tolist(), spacing.tolist(), voxels)
        normalize, channels = choice.normalize, range(len(field.channels))
        by_dataset = [normalize == "dataset" if normalize else is_ct(field, cases, at) for at in channels]
        return cls(
            patch=sides,
            spacing=tuple((extent / sides if is_whole else spacing).round(6).tolist()),
            keeps_spacing=field.spacing is None and not is_whole,
            is_whole=is_whole,
            scales=[scale_of_dataset(field, cases, at) if own else None for at, own in enumerate(by_dataset)],
        )

    @classmethod
    def reader(cls, dataset: Dataset, splits: Sequence[str], chosen: Self | None) -> Reader:
        return _CaseReader(stored_cases(dataset, splits), dataset.schema.target, chosen)

    @classmethod
    def chunks(cls, dataset: Dataset, split: str, index: pa.Table) -> Iterator[Chunk]:
        """A case's slabs lie in several shards, so a chunk is a few cases."""
        cases, rows = stored_cases(dataset, [split]), dataset.schema.input.leading(index)
        for start in range(0, len(cases), VOLUMES_A_CHUNK):
            own = slice(start, start + VOLUMES_A_CHUNK)
            yield Chunk(f"{split}-{start:05d}", split, len(cases[own]), cases[own].__iter__, rows[own])

    @classmethod
    def files(cls, dataset: Dataset, splits: Sequence[str]) -> Iterator[tuple[Row, Files]]:
        from scanshard.formats.volumes.files import as_nifti

        for case in stored_cases(dataset, splits):
            whole = case.whole()
            arrays = {"image": whole.values} | ({} if whole.mask is None else {"mask": whole.mask})
            yield case.rows[0], {name: (".nii.gz", as_nifti(own, case.grid)) for name, own in arrays.items()}

    def arrays(self, case: StoredCase, stored: Stored) -> dict[str, NDArray[Any]]:
        return {"seen": self.whole_view(case)}

    def supply(self, dataset: Dataset, splits: Sequence[str], stored: Stored) -> "Supply":
        from scanshard.feeding.supply import VolumeSupply

        return VolumeSupply(dataset, splits, self, stored)

    def spec_values(self, accelerator: str) -> dict[str, Any]:
        return {"spacing": self.spacing, "width": _WIDTHS.get(accelerator, _WIDTHS["other"])}

    def check_training(self, options: TrainOptions, *, is_remote: bool) -> None:
        if is_remote:
            raise ScanshardError("Patches are cut on the TPU's own host. Run the command on the TPU VM, without --tpu.")
        super().check_training(options, is_remote=is_remote)

    def carried_to(self, dataset: Dataset, splits: Sequence[str], choice: Choice, model: str) -> Self:
        """The network decides the patch. The spacing and the range of intensities are the new data's own."""
        if choice.patch and _given_patch(choice.patch) != self.patch:
            raise ScanshardError(f"{model} was made with another patch. Leave out --patch.")
        return self.choose(dataset, splits, replace(choice, patch=",".join(map(str, reversed(self.patch)))))

    def epoch_length(self, examples: int, accelerator: str) -> int:
        """Patches never run out, so their number is chosen so that ten epochs are enough."""
        each, least, most = _PATCHES_AN_EPOCH.get(accelerator, _PATCHES_AN_EPOCH["other"])
        return max(examples, least) if self.is_whole else min(max(each * examples, least), most)

    def highest_rate(self, accelerator: str) -> float:
        return _DELICATE_RATE if accelerator != "cpu" or self.is_whole else math.inf

    def describe(self, examples: int) -> str:
        patch = " x ".join(map(str, reversed(self.patch)))
        scales = " and ".join(sorted({"the dataset" if scale else "the case" for scale in self.scales}))
        size = f"{patch} voxels of {spelled_sides(self.spacing)}, normalised by {scales}"
        return f"{counted(examples, 'case')}, {'whole' if self.is_whole else 'in patches'} ({size})"

    def facts(self, schema: Schema) -> dict[str, str]:
        field, patch = cast(Volume, schema.input), " x ".join(map(str, reversed(self.patch)))
        scales = (
            f"mean {own.mean:.4g}, deviation {own.deviation:.4g}" if own else "its own values" for own in self.scales
        )
        return {
            "Channels": ", ".join(field.titles) or str(len(field.channels)),
            "Resampled to": "no other spacing" if self.keeps_spacing else spelled_sides(self.spacing),
            "Seen": f"{'whole, in' if self.is_whole else 'in windows of'} {patch} voxels",
            "Normalised by": "; ".join(scales),
        }

    def traits(self, row: Row, schema: Schema) -> Traits:
        """NIfTI names no modality, so its values must tell. A case that is normalised by itself may have any size."""
        found: dict[str, Any] = {}
        for at, scale in enumerate(self.scales if "lowest" in row else ()):
            of, lowest = f" of channel {at + 1}" if self.scales[1:] else "", row["lowest"][at]
            is_ct = _AIR[0] <= lowest <= _AIR[1] or (at == 0 and row.get("modality") == "CT")
            found[f"units{of}"] = "Hounsfield units" if is_ct else "other units" if lowest > _FAT else None
            if scale and not is_ct and "mean" in row:
                found[f"typical value{of}"] = math.sqrt(row["mean"][at] ** 2 + row["variance"][at])
        return found

    def views(self, dataset: Dataset, rows: Sequence[Row]) -> Iterator[bytes]:
        cases = {case.id: case for case in stored_cases(dataset, list(dataset.manifest.splits))}
        for case in (cases[row["id"]] for row in rows[:_SHOWN]):
            whole = case.whole()
            yield volume_view(whole.values[..., 0], case.grid.spacing, whole.mask, None)

    def describe_views(self) -> str:
        return "From the shards: axial, coronal and sagittal planes."


@dataclass(frozen=True)
class _CaseReader:
    """Reads one volume as an example."""

    cases: Sequence[StoredCase]
    target: Target
    preprocessing: VolumePreprocessing | None

    def __len__(self) -> int:
        return len(self.cases)

    def __call__(self, row: int) -> Example:
        case = self.cases[row]
        whole, label = case.whole(), self.target.stacked([case.rows[0]["label"]])[0]
        return {
            "id": case.id.encode(),
            "label": label.astype(self.target.label_dtype),
            "image": self.preprocessing.normalised(whole.values, case) if self.preprocessing else whole.values,
        } | target_adapter(self.target).of_volume(case, whole.mask)

    def streamed(self) -> NoReturn:
        raise ScanshardError("A volume is large enough to be read by itself. Index these examples instead.")


def resampled(values: NDArray[Any], source: Grid, target: Grid) -> NDArray[Any]:
    channels = [resample_image(each, source, target) for each in np.moveaxis(values, 3, 0)]
    return np.stack(channels, axis=3) if channels[1:] else channels[0][..., None]


def fitted_patch(shape: Sequence[float], spacing: Sequence[float], voxels: int) -> tuple[int, int, int]:
    """Returns a patch of at most `voxels`, by shortening the side that is longest in millimetres.

    Each side is rounded so that the network can halve it several times.

    >>> fitted_patch([35, 50, 35], [1, 1, 1], 2**17), fitted_patch([40, 512, 512], [5, 0.7, 0.7], 128**3)
    ((32, 48, 32), (32, 256, 256))
    """

    def rounded(side: float) -> int:
        unit = 32 if side >= 128 else 16 if side >= 64 else 8 if side >= 16 else 4
        return max(round(side / unit), 1) * unit

    sides = np.array(shape, float)
    while math.prod(map(rounded, sides)) > voxels:
        sides[(sides * spacing).argmax()] *= 0.98
    z, y, x = map(rounded, sides)
    return z, y, x


def _given_patch(text: str) -> tuple[int, int, int]:
    z, y, x = sides = sides_in(text, "patch")
    if any(side % 1 or not 2 <= side <= _LARGEST_SIDE for side in sides):
        raise ScanshardError(f"--patch cannot be '{text}'. Give whole numbers of voxels, from 2 to {_LARGEST_SIDE}.")
    return int(z), int(y), int(x)
