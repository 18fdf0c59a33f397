"""Chooses the size, channels or tokens of a model's input from the training data. The model stores the choice."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Literal, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from pydantic import BaseModel

from scanshard.feeding.volume_preprocessing import VolumePreprocessing, choose_volume_preprocessing
from scanshard.fields.base import Target
from scanshard.fields.image import Image
from scanshard.fields.label_map import LabelMap
from scanshard.fields.schema import Schema
from scanshard.fields.tokens import TOKENIZER, Tokens
from scanshard.fields.volume import Volume
from scanshard.formats.windows import Window, parse_windows
from scanshard.shards.dataset import Dataset
from scanshard.support.errors import ScanshardError
from scanshard.support.messages import log

PICTURE = "picture"
LUMINANCE = [[0.299], [0.587], [0.114]]

_GENERAL_WINDOWS = "soft-tissue,angio,lung"
_LARGEST_DEFAULT_SIDE = 1024
_MIXED_DEFAULT_SIDE = 512
_SMALL_TYPES = {"uint8", "int8", "uint16", "int16"}


class ImagePreprocessing(BaseModel):
    """The size and channels that every image is brought to."""

    input: Literal["image"] = "image"
    height: int
    width: int
    planes: int  # that reach the device: 1 for grey, 3 for colour, or a slice and its neighbours
    colour: bool
    windows: list[Window]  # for CT; other images carry their own
    channels: int  # that the network sees: each plane under each window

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


class TextPreprocessing(BaseModel):
    """The tokens that a text model takes."""

    input: Literal["text"] = "text"
    max_tokens: int
    vocabulary: int
    tokenizer_crc32c: int

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.max_tokens,)


class TransformerText(TextPreprocessing):
    """A pretrained transformer's tokens. A text that is cut short keeps its closing token."""

    padding: int  # is negative, since 0 is a real token in some vocabularies


Preprocessing = ImagePreprocessing | TransformerText | TextPreprocessing | VolumePreprocessing


@dataclass(frozen=True)
class Stored:
    """The encodings, types and shapes that a dataset's records have, so that a decoder needs only their steps."""

    forms: frozenset[tuple[str, str]]  # each an encoding and a type
    shapes: frozenset[tuple[int, int, int]] | None  # None if any may come
    curves: bool = False
    target: Target | None = None  # None if the labels are not wanted
    tokenizer: bytes | None = None  # the model's, if the stored tokens are of no use to it

    @classmethod
    def of(cls, dataset: Dataset) -> Self:
        index = dataset.index(["dtype", "height", "width", "channels", "encoding", "window_curve"])
        if "dtype" not in index.column_names:
            return cls(frozenset(), frozenset(), target=dataset.schema.target)
        forms = index.group_by(["dtype", "height", "width", "channels", "encoding"]).aggregate([]).to_pylist()
        return cls(
            frozenset((form["encoding"], form["dtype"]) for form in forms),
            frozenset((form["height"], form["width"], form["channels"]) for form in forms),
            curves="window_curve" in index.column_names and bool(pc.any(index["window_curve"]).as_py()),
            target=dataset.schema.target,
        )

    @classmethod
    def anything(cls) -> Self:
        """For raw input, whose forms are not known until it is read."""
        wide = {"uint32", "int32", "uint64", "int64", "float32", "float64"}
        return cls(
            frozenset([("jpeg", "uint8"), *(("raw", dtype) for dtype in _SMALL_TYPES | wide)]), None, curves=True
        )

    @property
    def masks(self) -> bool:
        return self.target is not None and self.target.feature == "mask"

    @property
    def label_maps(self) -> bool:
        """Whether a mask holds classes, which cannot be averaged when it is resized."""
        return isinstance(self.target, LabelMap)

    @property
    def only_shape(self) -> tuple[int, int, int] | None:
        return next(iter(self.shapes)) if self.shapes and len(self.shapes) == 1 else None

    def are_all(self, shape: tuple[int, int, int]) -> bool:
        return self.shapes == frozenset([shape])

    @property
    def device_dtype(self) -> str:
        """The type in which pixels go to the device. A small type that all records share is kept, to save bytes."""
        dtypes = {dtype for _, dtype in self.forms}
        return dtypes.pop() if len(dtypes) == 1 and dtypes <= _SMALL_TYPES and not self.curves else "float32"


def modalities_in(rows: pa.Table) -> list[str]:
    """The modalities of some images in an index. Those that are not DICOM are all called `PICTURE`."""
    names = [name for name in ("modality", "hounsfield") if name in rows.column_names]
    forms = rows.group_by(names).aggregate([]).to_pylist() if names else [{}]
    return sorted({form.get("modality") or ("CT" if form.get("hounsfield") else PICTURE) for form in forms})


def preprocessing_for_anything(schema: Schema, side: int, window: str | None) -> Preprocessing:
    """For raw input that no model was trained on, whose forms are not known until it is read."""
    field = schema.input
    if isinstance(field, Tokens):
        return TextPreprocessing(max_tokens=field.length, vocabulary=0, tokenizer_crc32c=0)
    assert isinstance(field, Image)
    windows, planes = (
        parse_windows(window or field.window or _GENERAL_WINDOWS),
        field.slide.channels if field.slide else 3,
    )
    if len(windows) not in (1, 3):
        raise ScanshardError("A backbone takes grey or colour. Give 1 or 3 windows.")
    windows = [] if field.slide else windows
    return ImagePreprocessing(
        height=side, width=side, planes=planes, colour=planes == 3, windows=windows, channels=planes
    )


def choose_preprocessing(
    dataset: Dataset,
    splits: Sequence[str],
    size: int | None,
    window: str | Sequence[str] | None,
    *,
    patch: str | None = None,
    normalize: str | None = None,
    accelerator: str = "cpu",
) -> Preprocessing:
    manifest, field = dataset.manifest, dataset.schema.input
    if isinstance(field, Volume):
        if size or window:
            raise ScanshardError(
                f"--size and --window are for 2-D images, and {dataset.folder} holds volumes. "
                "Use --patch and --normalize, or convert with --spacing."
            )
        return choose_volume_preprocessing(dataset, splits, patch, normalize, accelerator)
    if patch or normalize:
        raise ScanshardError(f"--patch and --normalize are for volumes, and {dataset.folder} has none. Leave them out.")
    if size is not None and not (isinstance(size, Integral) and int(size) > 0):
        raise ScanshardError(f"The size {size!r} is not one side of a square. Give a whole number, such as 224.")
    if isinstance(field, Tokens):
        if size or window:
            raise ScanshardError(
                f"--size and --window are for images, and {dataset.folder} holds text. Leave them out."
            )
        return TextPreprocessing(
            max_tokens=field.length,
            vocabulary=manifest.facts["vocabulary"],
            tokenizer_crc32c=manifest.attachments[TOKENIZER].crc32c,
        )
    index = dataset.index(["height", "width", "channels", "hounsfield"], splits)
    if not isinstance(field, Image) or "height" not in index.column_names:
        raise ScanshardError(
            f"The records of {dataset.folder} hold no images or tokens that Scanshard knows. "
            "Read them with tf.data.TFRecordDataset and your own parser."
        )
    if "hounsfield" not in index.column_names:
        index = index.append_column("hounsfield", pc.less(index["height"], 0))
    forms = index.group_by(["height", "width", "channels", "hounsfield"]).aggregate([]).to_pylist()
    ct_planes = max((form["channels"] for form in forms if form["hounsfield"]), default=0)
    windows = parse_windows(window or field.window or _GENERAL_WINDOWS)
    if not ct_planes:
        if window:
            log.warning("--window is for CT, and %s has none. Each image's own window is used.", dataset.folder)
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
    return ImagePreprocessing(
        height=height,
        width=width,
        planes=planes,
        colour=colour,
        windows=windows,
        channels=3 if colour else planes * max(len(windows), 1),
    )
