"""Passes a dataset's true masks through prediction's own stitching and writing, in place of a model's."""

import json
import sys
import tempfile

import numpy as np

from scanshard.prediction.inputs import DatasetInput
from scanshard.prediction.parts import Parts
from scanshard.prediction.tile_maps import pack_tile
from scanshard.results.competitions.hubmap.exporter import write_masks
from scanshard.shards.dataset import Dataset
from scanshard.shards.receipts import Receipt

if __name__ == "__main__":
    dataset = Dataset.open(sys.argv[1])
    index = dataset.index()
    with tempfile.TemporaryDirectory() as out:
        parts, maps = Parts(out, "truth"), []
        for row in index.to_pylist():
            features, side = dataset.record(row), row["width"]
            mask, image = (
                np.frombuffer(features[name][0], np.uint8).reshape(side, side, -1) for name in ("mask", "image")
            )
            maps.append(pack_tile(mask[..., 0], image[::16, ::16], 32))
        parts.write("all", Receipt([], [], index), maps)
        print(json.dumps(write_masks(out, parts.collect(["all"])[0], parts, DatasetInput(dataset, ["train"])).metrics))
