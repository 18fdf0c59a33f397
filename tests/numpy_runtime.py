"""Predicts with a plain NumPy function in place of a model, in a process of its own. Prints what that has imported."""

import json
import sys

import numpy as np

from scanshard.prediction.ensemble import open_ensemble
from scanshard.prediction.inference import infer
from scanshard.prediction.inputs import DatasetInput
from scanshard.results.base import Request
from scanshard.results.competitions import exporter_for
from scanshard.results.writing import write_results
from scanshard.shards.dataset import Dataset
from scanshard.support.config.options import PredictOptions
from scanshard.training.chunk_store import Parts


class Brightness:
    """A runtime whose every model answers with the image's mean."""

    host, hosts, precision, pads = 0, 1, "float32", True

    def batch_size(self, for_each_replica):
        return 5

    def predictor(self, member, embed):
        def forward(batch):
            assert len(batch["pixels"]) == 5
            return {"output": batch["pixels"].mean(axis=(1, 2, 3))[:, None] / 255}

        return forward

    def logits(self, member):
        return lambda batch: {"logits": np.sum(batch["seen"], axis=(1, 2, 3))[:, None]}


if __name__ == "__main__":
    model, folder, out = sys.argv[1:]
    members, dataset, parts = open_ensemble(model), Dataset.open(folder), Parts(out, "key")
    input = DatasetInput(dataset, list(dataset.manifest.splits))
    infer(members, input, parts, Brightness())
    request = Request(members, input, PredictOptions(explain=True), out)
    write_results(request, exporter_for(input.kind, members[0].schema), parts, Brightness())
    print(json.dumps(sorted(sys.modules.keys() & {"tensorflow", "keras", "jax", "apache_beam", "kfp"})))
