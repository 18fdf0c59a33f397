"""A kind of data, a model and a task of your own. docs/extending.md goes through them."""

import io
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from scanshard import (
    Catalog,
    ConvertOptions,
    FileInfo,
    Item,
    ModelSpec,
    Probe,
    Record,
    Reject,
    RejectedInput,
    image_record,
)


class NumpyArrays:
    """Images saved as CLASS/PATIENT/NAME.npy. `--labels` and `--size` work without any code here."""

    @dataclass(frozen=True, kw_only=True)
    class Options(ConvertOptions):
        transpose: bool = field(default=False, metadata={"help": "The arrays are width x height."})

    def __init__(self, root: str, options: Options) -> None:
        self.root, self.transpose = Path(root), options.transpose

    def catalog(self, files: Sequence[FileInfo], probe: Probe) -> Catalog:
        arrays = [file for file in files if file.path.endswith(".npy")]
        catalog = Catalog(classes=sorted({file.path.split("/")[0] for file in arrays}))
        catalog.rejects = [Reject(file.path, "skipped", "not an array") for file in set(files) - set(arrays)]
        for file in arrays:
            name, patient, _ = file.path.split("/")
            catalog.items.append(Item(file.path, patient, catalog.classes.index(name), weight=file.size))
        return catalog

    def read(self, item: Item) -> Iterator[Record]:
        try:
            pixels = np.load(io.BytesIO((self.root / item.path).read_bytes()))
        except (EOFError, ValueError) as error:
            raise RejectedInput("it is damaged; save it again") from error
        yield image_record(item.path, pixels.swapaxes(0, 1) if self.transpose else pixels)


def linear(spec: ModelSpec) -> Any:
    import keras  # here, so that conversion does not load it

    return keras.Sequential([keras.Input(spec.input_shape), keras.layers.Flatten(), keras.layers.Dense(spec.outputs)])


class Grades:
    """For classes that are ordered grades, where a near miss is better than a far one."""

    def losses(self, target: Any, outputs: Any, usual: Any) -> Any:
        from keras import ops

        grades = ops.arange(outputs.shape[1], dtype="float32")
        distances = ops.abs(grades - ops.cast(ops.reshape(target, (-1, 1)), "float32"))
        return usual + ops.sum(outputs * distances, axis=1)

    def metrics(self, truth: Any, outputs: Any) -> dict[str, float]:
        chosen = outputs.argmax(axis=1)
        by_chance = np.mean(truth**2) - 2 * truth.mean() * chosen.mean() + np.mean(chosen**2)
        return {"quadratic_kappa": 1 - np.mean((truth - chosen) ** 2) / by_chance if by_chance else np.nan}
