"""What a dataset's records are like, as its index tells."""

from dataclasses import dataclass
from typing import Self

import pyarrow as pa
import pyarrow.compute as pc

from scanshard.fields.base import Target
from scanshard.shards.dataset import Dataset

PICTURE = "picture"
_SMALL_TYPES = {"uint8", "int8", "uint16", "int16"}


@dataclass(frozen=True)
class Stored:
    """The encodings, types and shapes that a dataset's records have, so that a decoder needs only their steps."""

    forms: frozenset[tuple[str, str]]  # each an encoding and a type
    shapes: frozenset[tuple[int, int, int]] | None  # None if any may come
    curves: bool = False
    target: Target | None = None  # None for raw input, whose labels are not decoded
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
        forms = [("jpeg", "uint8"), *(("raw", dtype) for dtype in _SMALL_TYPES | wide)]
        return cls(frozenset(forms), None, curves=True)

    @property
    def only_shape(self) -> tuple[int, int, int] | None:
        return next(iter(self.shapes)) if self.shapes and len(self.shapes) == 1 else None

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
