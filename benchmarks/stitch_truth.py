"""Passes a dataset's true masks through prediction's own stitching and writing, in place of a model's."""

import json
import sys
import tempfile

import numpy as np

from scanshard.prediction.decoders import small_picture
from scanshard.prediction.inputs import DatasetInput
from scanshard.results.base import Predicted
from scanshard.results.competitions.hubmap import HubmapExporter
from scanshard.shards.dataset import Dataset
from scanshard.support.config.options import PredictOptions
from scanshard.training.chunk_store import Parts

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
            picture = np.frombuffer(small_picture(image, np.float32([0, 255]), 32), np.uint8)
            maps.append(parts.packed({"predicted": mask[None, ..., 0] * 255, "picture": picture}))
        parts.write("all", index, [], maps)
        input = DatasetInput(dataset, ["train"])
        predicted = Predicted([], input, PredictOptions(), out, *parts.collect(["all"]), parts, None)
        print(json.dumps(HubmapExporter().write(predicted).metrics))
