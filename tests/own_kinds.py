"""Kinds of data as users write them."""

import json
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from scanshard import Catalog, ConvertOptions, Item, Schema, image_record


class Arrays:
    """Knows nothing of labels or sizes."""

    @dataclass(frozen=True, kw_only=True)
    class Options(ConvertOptions):
        gain: int = field(default=1, metadata={"help": "Multiplies each pixel."})

    def __init__(self, root, options):
        self.root, self.gain = Path(root), options.gain

    def catalog(self, files, probe):
        return Catalog([Item(file.path, file.path, split="test") for file in files if file.path.endswith(".npy")])

    def read(self, item):
        yield image_record(item.path, np.load(self.root / item.path) * self.gain)


class SelfMade:
    """Reads `--labels` and `--size` in its own way, declares a number, and has its own metric."""

    applies = ("labels", "size")

    def __init__(self, root, options):
        self.root, self.options = Path(root), options

    def catalog(self, files, probe):
        ages = json.loads(Path(self.options.labels).read_text())
        schema = Schema(target={"task": "regression", "names": ["age"]})
        return Catalog([Item(path, path, [age]) for path, age in ages.items()], schema=schema)

    def read(self, item):
        yield image_record(item.path, np.load(self.root / item.path)[: self.options.size])

    @staticmethod
    def score(truth, submission):
        return {"lines": len(Path(submission).read_text().splitlines())}


class WithSidecars:
    """Reads a second file beside each input, which its catalogue does not mention."""

    def __init__(self, root, options):
        self.root = Path(root)

    def catalog(self, files, probe):
        return Catalog([Item(file.path, file.path, split="test") for file in files if file.path.endswith(".bin")])

    def read(self, item):
        path = self.root / item.path
        offset = int(path.with_suffix(".offset").read_text())
        yield image_record(item.path, np.fromfile(path, np.uint8).reshape(4, 4) + offset)


class Ct(Arrays):
    def read(self, item):
        yield image_record(item.path, np.load(self.root / item.path).astype(np.int16), hounsfield=True)
