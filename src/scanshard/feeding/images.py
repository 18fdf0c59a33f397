"""The adapter of 2-D images."""

import io
import statistics
from collections.abc import Iterator, Sequence
from numbers import Integral
from operator import itemgetter
from typing import Any, ClassVar, Literal, Self, cast

import imagecodecs
import numpy as np
import pyarrow.compute as pc
from numpy.typing import NDArray

from scanshard.feeding.arrays import image_arrays, windowed
from scanshard.feeding.preprocessing import Choice, Files, Preprocessing, Traits
from scanshard.feeding.stored import Stored
from scanshard.feeding.targets import target_adapter
from scanshard.fields.base import Parsed
from scanshard.fields.image import Image
from scanshard.fields.mask import stored_mask
from scanshard.fields.schema import Schema
from scanshard.formats.windows import Window, parse_windows
from scanshard.shards.dataset import Dataset
from scanshard.shards.volumes import Row, StoredCase
from scanshard.support import storage
from scanshard.support.config.options import TrainOptions
from scanshard.support.errors import ScanshardError
from scanshard.support.messages import counted, log
from scanshard.support.threads import map_ahead, usable_cores

_GENERAL_WINDOWS = "soft-tissue,angio,lung"
_LARGEST_DEFAULT_SIDE = 1024
_MIXED_DEFAULT_SIDE = 512
_COLOURS: dict[bool | None, str] = {True: "coloured", False: "grey"}


class ImagePreprocessing(Preprocessing):
    """The size and channels that every image is brought to."""

    input: Literal["image"] = "image"
    height: int
    width: int
    planes: int  # that reach the device: 1 for grey, 3 for colour, or a slice and its neighbours
    colour: bool
    windows: list[Window]  # for CT; other images carry their own
    channels: int  # that the network sees: each plane under each window

    is_made_by_workers: ClassVar[bool] = True

    @property
    def shape(self) -> tuple[int, ...]:
        return self.height, self.width, self.channels

    @property
    def shown_channel(self) -> int:
        """The channel that holds the labelled slice under the first window."""
        return 0 if self.colour else self.planes // 2 * (self.channels // self.planes)

    @property
    def ct_window(self) -> NDArray[np.float32]:
        """The lowest and the highest value that each channel shows of a CT."""
        ends = [(level - width / 2, level + width / 2) for level, width in self.windows] or [(0, 1)]
        return np.resize(np.array(ends, np.float32), (self.channels, 2))

    @classmethod
    def choose(cls, dataset: Dataset, splits: Sequence[str], choice: Choice) -> Self:
        choice.refuse_volume_options(dataset.folder)
        field, window = cast(Image, dataset.schema.input), choice.window
        size = choice.usual_side if choice.size is None else choice.size
        if size is not None and not (isinstance(size, Integral) and int(size) > 0):
            raise ScanshardError(f"The size {size!r} is not one side of a square. Give a whole number, such as 224.")
        index = dataset.index(["height", "width", "channels", "hounsfield"], splits)
        if "height" not in index.column_names:
            return super().choose(dataset, splits, choice)
        if "hounsfield" not in index.column_names:
            index = index.append_column("hounsfield", pc.less(index["height"], 0))
        forms = index.group_by(["height", "width", "channels", "hounsfield"]).aggregate([]).to_pylist()
        ct_planes = max((form["channels"] for form in forms if form["hounsfield"]), default=0)
        windows = parse_windows(window or field.window or _GENERAL_WINDOWS)
        if not ct_planes:
            if window:
                raise ScanshardError(f"--window is for CT, and {dataset.folder} has none. Leave it out.")
            windows = []
        colour = not field.neighbors and any(form["channels"] == 3 and not form["hounsfield"] for form in forms)
        if colour and len(windows) not in (0, 1, 3):
            raise ScanshardError(
                f"{dataset.folder} mixes CT with colour images, which have 3 channels. Give 1 or 3 windows."
            )

        sides = {(form["height"], form["width"]) for form in forms}
        height, width = (size, size) if size else max(sides)
        if not size and (len(sides) > 1 or max(height, width) > _LARGEST_DEFAULT_SIDE):
            height = width = min(int(statistics.median_low(index["height"].to_pylist())), _MIXED_DEFAULT_SIDE)
            log.info("Images are resized to %d x %d. Choose another side with --size.", height, width)
        planes = 3 if colour else max(form["channels"] for form in forms)
        channels = 3 if colour else planes * max(len(windows), 1)
        return cls(height=height, width=width, planes=planes, colour=colour, windows=windows, channels=channels)

    @classmethod
    def for_anything(cls, schema: Schema, side: int, window: str | None) -> Self:
        field = cast(Image, schema.input)
        windows = parse_windows(window or field.window or _GENERAL_WINDOWS)
        if len(windows) not in (1, 3):
            raise ScanshardError("A backbone takes grey or colour. Give 1 or 3 windows.")
        planes, windows = (field.slide.channels, []) if field.slide else (3, windows)
        return cls(height=side, width=side, planes=planes, colour=planes == 3, windows=windows, channels=planes)

    @classmethod
    def files(cls, dataset: Dataset, splits: Sequence[str]) -> Iterator[tuple[Row, Files]]:
        def files_of(row: Row) -> tuple[Row, Files]:
            record = dataset.record(row)
            mask = {"mask": _as_file(stored_mask(record))} if "mask" in record else {}
            return row, {"image": _as_file(Image().decode(record))} | mask

        rows = dataset.index(["id", "split", "shard", "offset", "length"], splits).to_pylist()
        ahead = max(2 * usable_cores(), storage.requests_ahead(dataset.folder))
        return map_ahead(files_of, rows, ahead, itemgetter("length"))

    def tensors(self, record: Any, stored: Stored) -> dict[str, Any]:
        from scanshard.feeding.decoding import image_tensors

        return image_tensors(record, self, stored)

    def arrays(self, case: StoredCase, stored: Stored) -> dict[str, NDArray[Any]]:
        prepared = (arrays for form, arrays in case.prepared if form == self)
        return next(prepared, None) or image_arrays(case.record(case.rows[0]), self, stored)

    def example(self, record: Parsed, stored: Stored) -> dict[str, NDArray[Any]]:
        image = windowed(**image_arrays(record, self, stored))
        return {"image": image} | target_adapter(stored.target).arrays(record, self.shape[:2])

    def check_training(self, options: TrainOptions, *, is_remote: bool) -> None:
        pass

    def has_one_embedding(self, options: TrainOptions) -> bool:
        """Other channels than grey or colour pass a layer that learns."""
        return self.channels in (1, 3) and not (options.mixup or options.augment)

    def adopted_size(self, options: TrainOptions | Choice, folder: str) -> int | None:
        has_other_windows = options.window and self.windows and parse_windows(options.window) != self.windows
        if options.size not in (None, self.height) or has_other_windows:
            raise ScanshardError(f"{folder} was made with another size or window. Leave those out.")
        return self.height

    def carried_to(self, dataset: Dataset, splits: Sequence[str], choice: Choice, model: str) -> Self:
        own = self.choose(dataset, splits, Choice(self.height))
        if (own.colour and not self.colour) or (own.windows and not self.windows):
            lacks = "CT windows" if own.windows else "colour"
            raise ScanshardError(
                f"{model} has no {lacks}, and would lose much of {dataset.folder}. Leave out --weights."
            )
        return super().carried_to(dataset, splits, choice, model)

    def facts(self, schema: Schema) -> dict[str, str]:
        found = {}
        if slide := schema.slide:
            scale = f"{slide.mpp:g} microns a pixel" if slide.mpp else f"1/{slide.downscale} of the slide's scale"
            found["Cut into"] = f"tiles of {slide.tile} pixels, at {scale}"
        found["Resized to"] = f"{self.width} x {self.height} pixels, in {counted(self.channels, 'channel')} from 0 to 1"
        windows = "; ".join("level {:g}, width {:g}".format(*window) for window in self.windows)
        return found | ({"CT windows": windows} if windows else {})

    def traits(self, row: Row, schema: Schema) -> Traits:
        found: dict[str, Any] = {"units": "Hounsfield units" if row.get("hounsfield") else "other than Hounsfield's"}
        if slide := schema.slide:
            found["background"], found["brightest value"] = "dark" if slide.is_dark else "bright", slide.top
            found["channels"] = ", ".join(slide.channel_names).casefold() or None
        elif row.get("downscale"):
            found["--downscale"] = str(row["downscale"])
        elif not row.get("blank"):
            found["colour"] = "grey" if row.get("channels") == 1 else _COLOURS.get(row.get("colour"))
        return found

    def pictures(self, dataset: Dataset, rows: Sequence[Row]) -> Iterator[tuple[NDArray[np.uint8], Any]]:
        """Yields an RGB picture of each, with its mask or None. CT shows its first window, of the middle slice."""
        stored = Stored.of(dataset)
        for row in rows:
            example = self.example(dataset.record(row), stored)
            seen = np.rint(example["image"] * 255).astype(np.uint8)
            if not self.colour or row.get("hounsfield"):
                seen = seen[..., [self.shown_channel] * 3]
            yield seen, None if row.get("mask_pixels") is None else example["mask"][..., 0]

    def views(self, dataset: Dataset, rows: Sequence[Row]) -> Iterator[bytes]:
        for row, (picture, mask) in zip(rows, self.pictures(dataset, rows), strict=True):
            yield dataset.schema.target.drawn(picture, mask, row["width"] / row["height"])

    def describe_views(self) -> str:
        note = "From the shards, preprocessed as training does by default."
        return note + " CT is shown at level {:g} and width {:g}.".format(*self.windows[0]) if self.windows else note


def _as_file(pixels: NDArray[Any]) -> tuple[str, bytes]:
    """Both formats keep every value, and PNG is used where it can hold them."""
    plain = np.ascontiguousarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
    if pixels.shape[2] in (1, 3) and pixels.dtype in (np.uint8, np.uint16):
        return ".png", bytes(imagecodecs.png_encode(plain, 1))
    import tifffile

    content = io.BytesIO()
    packing = {"compression": "zlib", "compressionargs": {"level": 1}, "maxworkers": 1}
    tifffile.imwrite(content, plain, photometric="minisblack", planarconfig="contig", **cast(Any, packing))
    return ".tiff", content.getvalue()
